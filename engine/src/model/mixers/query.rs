//! Low-rank queries, which latent attention, compressed attention and indexers may have.

use serde::{Deserialize, Serialize};

use crate::{
    error::Result,
    footprint::{matrix_bytes, row_bytes},
    model::norm::Norm,
    weights::{Linear, shape_only},
};

/// The second of two matrices that give the queries.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct QueryUp {
    pub norm: Norm,
    #[serde(with = "shape_only")]
    pub linear: Linear,
}

impl QueryUp {
    /// Fails unless it gives `queries` values. Says how many it takes.
    pub(super) fn check(&self, queries: usize) -> Result<usize> {
        let rank = self.norm.gain.len();
        self.linear
            .check("the second query matrix", queries, rank)?;
        self.norm.check(rank).map(|()| rank)
    }

    pub(super) fn gpu_bytes(&self) -> usize {
        (matrix_bytes(self.linear.weight.shape()) + row_bytes(self.norm.gain.len())) as usize + 512
    }
}
