//! The second of two matrices that give a mixer's queries.

use super::copy::copy_heads;
use crate::{
    error::Result,
    gpu::{
        products::{Dense, Gain},
        runtime::{Gpu, Scratch, View, Work, padded},
    },
    model::Norm,
    weights::Linear,
};

pub(super) struct GpuQueryUp {
    norm: Gain,
    matrix: Dense,
}

impl GpuQueryUp {
    pub(super) fn load(gpu: &Gpu, norm: &Norm, linear: &Linear) -> Result<Self> {
        Ok(Self {
            norm: Gain::load(gpu, norm)?,
            matrix: Dense::load(gpu, &[linear])?,
        })
    }

    /// The queries, in [`Scratch::Heads`], from the columns of `projected` from `first` on.
    pub(super) fn apply(&self, work: &mut Work, projected: &View, first: usize) -> Result<View> {
        let (rows, rank) = (projected.count(), self.matrix.input_width);
        let input = work.rows(Scratch::LatentHeads, rows, rank)?;
        copy_heads(
            work,
            1,
            rank,
            projected.heads_from(first, rank),
            input.heads(padded(rank)),
        )?;
        let queries = work.rows(Scratch::Heads, rows, self.matrix.width)?;
        (self.matrix).apply(work, input.normed(&self.norm), queries.overwritten())?;
        Ok(queries)
    }
}
