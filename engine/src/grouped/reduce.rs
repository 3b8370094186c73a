//! Summing partials. The types let the post-reduce term be neither forgotten nor added twice:
//! only [`reduce`] turns partials into [`Rows`], and it consumes the term.

use std::ops::Range;

use super::Rows;
use crate::error::{Result, ensure, expect_size};

/// What some pieces of a layer contribute to its output. Not an answer until it is reduced.
#[derive(Clone, Debug, PartialEq)]
#[must_use = "a partial means nothing until it is reduced"]
pub struct Partial(pub(crate) Rows);

impl Partial {
    /// Takes back a partial that travelled as [`Partial::as_bytes`].
    pub fn from_bytes(width: usize, bytes: &[u8]) -> Result<Self> {
        expect_size(
            "the number of stray bytes in a partial",
            bytes.len() % size_of::<f32>(),
            0,
        )?;
        Rows::new(width, bytemuck::pod_collect_to_vec(bytes)).map(Self)
    }

    /// The raw values, for sending to whoever reduces.
    pub fn as_bytes(&self) -> &[u8] {
        bytemuck::cast_slice(self.0.values())
    }

    /// The partial of a rank that has nothing to add. Panics if `width` is 0.
    #[doc(hidden)]
    pub fn zeros(count: usize, width: usize) -> Self {
        Self(Rows::zeros(count, width))
    }

    /// The number of rows.
    #[doc(hidden)]
    pub fn count(&self) -> usize {
        self.0.count()
    }

    /// The number of values in a row.
    #[doc(hidden)]
    pub fn width(&self) -> usize {
        self.0.width()
    }

    /// A copy of some rows. Panics if they are out of range.
    #[doc(hidden)]
    pub fn slice(&self, rows: Range<usize>) -> Self {
        Self(self.0.slice(rows))
    }

    /// Replaces row `rows[i]` by row `i` of `with`.
    fn overwrite(&mut self, rows: &[usize], with: &Self) -> Result<()> {
        let (count, width) = (self.count(), self.width());
        expect_size("the width of a partial", with.width(), width)?;
        expect_size("the number of rows in a partial", with.count(), rows.len())?;
        ensure(
            rows.iter().all(|&row| row < count),
            format_args!("a partial has only {count} rows"),
        )?;
        for (&row, values) in rows.iter().zip(with.0.iter()) {
            self.0.values_mut()[row * width..][..width].copy_from_slice(values);
        }
        Ok(())
    }

    /// Spreads a partial of only some `rows` over all `count`; the others got nothing from it.
    #[doc(hidden)]
    pub fn scatter(self, rows: &[usize], count: usize) -> Result<Self> {
        let mut all = Self::zeros(count, self.width());
        all.overwrite(rows, &self).map(|()| all)
    }

    /// The partial of this one's pieces and `other`'s together.
    pub fn merge(mut self, other: &Self) -> Result<Self> {
        expect_size("the width of a partial", other.0.width(), self.0.width())?;
        expect_size(
            "the number of rows in a partial",
            other.0.count(),
            self.0.count(),
        )?;
        self.0
            .values_mut()
            .iter_mut()
            .zip(other.0.values())
            .for_each(|(sum, x)| *sum += x);
        Ok(self)
    }
}

/// The weighted sum of the down biases, which belongs to no piece.
#[derive(Debug)]
#[must_use = "the post-reduce term must be passed to `reduce`"]
pub struct PostReduce {
    pub(super) count: usize,
    pub(super) width: usize,
    /// `None` when the layer has no down bias.
    pub(super) term: Option<Rows>,
}

impl PostReduce {
    /// The term that adds `bias`, if there is one, to each of `count` rows.
    pub(crate) fn of_bias(count: usize, width: usize, bias: Option<&[f32]>) -> Result<Self> {
        let term = bias
            .map(|bias| Rows::new(width, bias.repeat(count)))
            .transpose()?;
        Ok(Self { count, width, term })
    }

    /// The terms of consecutive runs of rows. Panics unless `row_counts` add up to its rows.
    #[doc(hidden)]
    pub fn split(self, row_counts: &[usize]) -> Vec<Self> {
        assert_eq!(
            row_counts.iter().sum::<usize>(),
            self.count,
            "each row's term is added once"
        );
        let mut end = 0;
        let run = |&count: &usize| {
            end += count;
            Self {
                count,
                width: self.width,
                term: self.term.as_ref().map(|term| term.slice(end - count..end)),
            }
        };
        row_counts.iter().map(run).collect()
    }
}

/// Sums `partials` in the order given, then adds the post-reduce term once.
pub fn reduce(
    partials: impl IntoIterator<Item = Partial>,
    post_reduce: PostReduce,
) -> Result<Rows> {
    let PostReduce { count, width, term } = post_reduce;
    let mut terms = partials.into_iter().chain(term.map(Partial));
    let first = terms
        .next()
        .unwrap_or_else(|| Partial(Rows::zeros(count, width)));
    expect_size("the width of a partial", first.0.width(), width)?;
    expect_size("the number of rows in a partial", first.0.count(), count)?;
    Ok(terms.try_fold(first, |sum, partial| sum.merge(&partial))?.0)
}
