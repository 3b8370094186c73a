//! The operands of a grouped operation: rows, and the experts that each goes to.

use std::{fmt, ops::Range};

use bytemuck::{Pod, Zeroable};

use super::recycler::Recycler;
use crate::error::{Error, Result, expect_size};

/// Rows of equal width, one after another.
#[derive(Clone)]
pub struct Rows {
    width: usize,
    values: Vec<f32>,
    /// Gets the values' memory in the end.
    pub(super) recycler: Option<Recycler>,
}

impl Drop for Rows {
    fn drop(&mut self) {
        if let Some(recycler) = &self.recycler {
            recycler.keep(std::mem::take(&mut self.values));
        }
    }
}

impl PartialEq for Rows {
    fn eq(&self, other: &Self) -> bool {
        self.width == other.width && self.values == other.values
    }
}

impl fmt::Debug for Rows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Rows").field("width", &self.width))
            .field("values", &self.values)
            .finish()
    }
}

impl Rows {
    /// Cuts `values` into rows of `width`.
    pub fn new(width: usize, values: Vec<f32>) -> Result<Self> {
        if width == 0 || !values.len().is_multiple_of(width) {
            let count = values.len();
            return Err(Error::Input(format!(
                "{count} values do not make rows of {width}"
            )));
        }
        Ok(Self::of(width, values))
    }

    fn of(width: usize, values: Vec<f32>) -> Self {
        Self {
            width,
            values,
            recycler: None,
        }
    }

    /// `count` rows of zeros. Panics if `width` is 0.
    pub fn zeros(count: usize, width: usize) -> Self {
        assert!(width > 0, "rows must have a width");
        Self::of(width, vec![0.0; count * width])
    }

    /// The number of rows.
    pub fn count(&self) -> usize {
        self.values.len() / self.width
    }

    /// The number of values in a row.
    pub fn width(&self) -> usize {
        self.width
    }

    /// Each row in turn.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[f32]> {
        self.values.chunks_exact(self.width)
    }

    /// All values, row after row.
    pub fn values(&self) -> &[f32] {
        &self.values
    }

    /// All values, row after row, to change in place.
    pub fn values_mut(&mut self) -> &mut [f32] {
        &mut self.values
    }

    /// A copy of some rows. Panics if one is out of range.
    #[doc(hidden)]
    pub fn select(&self, rows: &[usize]) -> Self {
        Self::of(self.width, select(&self.values, self.width, rows))
    }

    /// A copy of a run of rows. Panics if it is out of range.
    #[doc(hidden)]
    pub fn slice(&self, rows: Range<usize>) -> Self {
        let values = &self.values[rows.start * self.width..rows.end * self.width];
        Self::of(self.width, values.to_vec())
    }

    /// Gives up the values, row after row.
    pub fn into_values(mut self) -> Vec<f32> {
        std::mem::take(&mut self.values)
    }
}

/// One expert that a row goes to, and the weight of its answer.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Route {
    /// The expert's index in its layer.
    pub expert: u32,
    /// What the expert's output is multiplied by.
    pub weight: f32,
}

/// The same number of routes for each row. A row may name an expert more than once.
#[derive(Clone, Debug, PartialEq)]
pub struct Routes {
    per_row: usize,
    routes: Vec<Route>,
}

impl Routes {
    /// Gives each row the next `per_row` of `routes`.
    pub fn new(per_row: usize, routes: Vec<Route>) -> Result<Self> {
        if per_row == 0 || !routes.len().is_multiple_of(per_row) {
            let count = routes.len();
            return Err(Error::Input(format!(
                "{count} routes do not make rows of {per_row}"
            )));
        }
        Ok(Self { per_row, routes })
    }

    /// The routes of a dense layer: every row to expert 0, with weight 1.
    pub fn dense(rows: usize) -> Self {
        Self {
            per_row: 1,
            routes: vec![
                Route {
                    expert: 0,
                    weight: 1.0
                };
                rows
            ],
        }
    }

    /// The number of rows.
    pub fn count(&self) -> usize {
        self.routes.len() / self.per_row
    }

    /// The number of routes that each row has.
    pub fn per_row(&self) -> usize {
        self.per_row
    }

    /// Each row's routes in turn.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[Route]> {
        self.routes.chunks_exact(self.per_row)
    }

    /// All routes, row after row.
    pub fn all(&self) -> &[Route] {
        &self.routes
    }

    /// A copy of some rows' routes. Panics if one is out of range.
    #[doc(hidden)]
    pub fn select(&self, rows: &[usize]) -> Self {
        Self {
            per_row: self.per_row,
            routes: select(&self.routes, self.per_row, rows),
        }
    }

    /// Fails unless these are the routes of `rows`, which are `hidden` wide, among `experts`.
    pub(crate) fn check_with(&self, rows: &Rows, hidden: usize, experts: usize) -> Result<()> {
        expect_size("the width of the rows", rows.width(), hidden)?;
        expect_size("the number of rows with routes", self.count(), rows.count())?;
        self.check(experts)
    }

    /// Fails unless every route names one of `experts` experts.
    pub(crate) fn check(&self, experts: usize) -> Result<()> {
        match self
            .routes
            .iter()
            .find(|route| route.expert as usize >= experts)
        {
            None => Ok(()),
            Some(Route { expert, .. }) => Err(Error::Input(format!(
                "a route names expert {expert}, but the layer has only {experts}"
            ))),
        }
    }
}

fn select<T: Copy>(all: &[T], width: usize, rows: &[usize]) -> Vec<T> {
    rows.iter()
        .map(|row| &all[row * width..][..width])
        .collect::<Vec<_>>()
        .concat()
}
