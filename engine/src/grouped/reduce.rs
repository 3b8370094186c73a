//! Summing partials. The types let the post-reduce term be neither forgotten nor added twice:
//! only [`reduce`] turns partials into [`Rows`], and it consumes the term.

use super::Rows;
use crate::error::{Result, expect_size};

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

    /// Spreads a partial of only some `rows` over all `count`; the others got nothing from it.
    #[doc(hidden)]
    pub fn scatter(self, rows: &[usize], count: usize) -> Result<Self> {
        expect_size(
            "the number of rows in a partial",
            self.0.count(),
            rows.len(),
        )?;
        let mut all = Rows::zeros(count, self.0.width());
        for (&row, values) in rows.iter().zip(self.0.iter()) {
            all.values_mut()[row * values.len()..][..values.len()].copy_from_slice(values);
        }
        Ok(Self(all))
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
