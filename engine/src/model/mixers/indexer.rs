//! The indexer, which selects the few earlier tokens that sparse attention reads.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{
    compressor::{Compressor, MAX_RATIO},
    kind::{Divisible, MixerKind, check_sizes},
    query::QueryUp,
};
use crate::{
    cost::{BatchShape, Demand},
    error::Result,
    footprint::{INDEX_SCORE_BYTES, row_bytes},
    model::norm::Norm,
    weights::{Linear, shape_only},
};

/// Entries that a row selects. Published models have up to 2,048.
pub(crate) const MAX_BUDGET: usize = 1 << 14;
/// Published models have up to 64.
pub(crate) const MAX_INDEX_HEADS: usize = 256;

/// What an indexer selects for each row: `budget` entries, each of `ratio` tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Selection {
    pub ratio: usize,
    pub budget: usize,
}

impl Selection {
    /// The entries that are complete once the token at `position` is there.
    pub(crate) fn entries(self, position: usize) -> usize {
        (position + 1) / self.ratio
    }

    /// Whether a row must choose. If not, it takes all entries, and its list is never read.
    pub(crate) fn is_sparse(self, position: usize) -> bool {
        position >= self.first_sparse()
    }

    /// The first position that must choose.
    pub(crate) fn first_sparse(self) -> usize {
        (self.budget + 1) * self.ratio - 1
    }

    /// The tokens that a row sees: those of its entries, and then all that are in no entry yet.
    pub(crate) fn tokens(self, position: usize) -> usize {
        self.entries(position).min(self.budget) * self.ratio + (position + 1) % self.ratio
    }

    pub(super) fn budget_tokens(self) -> usize {
        self.budget * self.ratio
    }

    pub(in crate::model) fn check(self) -> Result<()> {
        let sizes = [
            ("tokens in an entry", self.ratio, MAX_RATIO),
            ("entries", self.budget, MAX_BUDGET),
        ];
        check_sizes("a selection", &sizes)
    }
}

/// Selects for each row the `budget` entries `k` of `keys` with the highest
///
/// ```text
/// sum over the heads of head_weights(x) * max(0, q . k)     q = rotary(query_norm(queries(x)))
/// ```
///
/// Of equals the earlier wins. It has no output: its selection holds for the mixers after it, until
/// the next indexer. Every member of a group computes it whole.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Indexer {
    pub norm: Norm,
    /// Its rotary turns the queries too.
    pub keys: Compressor,
    /// Gives the input of `query_up`, or without that the queries.
    #[serde(with = "shape_only")]
    pub query: Linear,
    pub query_up: Option<QueryUp>,
    /// Over one head.
    pub query_norm: Option<Norm>,
    /// Without it, every head has the weight 1.
    #[serde(with = "shape_only::optional")]
    pub head_weights: Option<Linear>,
    pub heads: usize,
    pub budget: usize,
}

impl Indexer {
    pub(crate) const NAME: &str = "indexer";

    pub(crate) fn selects(&self) -> Selection {
        Selection {
            ratio: self.keys.ratio,
            budget: self.budget,
        }
    }
}

impl MixerKind for Indexer {
    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn norm(&self) -> &Norm {
        &self.norm
    }

    fn projections(&self) -> Vec<&Linear> {
        let mut all = self.keys.projections();
        all.push(&self.query);
        all.extend(&self.head_weights);
        all
    }

    fn inner_products(&self) -> Vec<&Linear> {
        self.query_up.iter().map(|it| &it.linear).collect()
    }

    fn output(&self) -> Option<&Linear> {
        None
    }

    fn linears_mut(&mut self) -> Vec<&mut Linear> {
        let mut all = self.keys.linears_mut();
        all.push(&mut self.query);
        all.extend(&mut self.head_weights);
        all.extend(self.query_up.iter_mut().map(|it| &mut it.linear));
        all
    }

    fn check(&self, hidden: usize) -> Result<()> {
        check_sizes("an indexer", &[("heads", self.heads, MAX_INDEX_HEADS)])?;
        self.norm.check(hidden)?;
        self.keys.check(hidden)?;
        self.selects().check()?;
        let size = self.keys.size();
        let queries = match &self.query_up {
            Some(up) => up.check(self.heads * size)?,
            None => self.heads * size,
        };
        self.query.check("an indexer's queries", queries, hidden)?;
        self.query_norm.iter().try_for_each(|it| it.check(size))?;
        (self.head_weights.iter())
            .try_for_each(|it| it.check("an indexer's weights", self.heads, hidden))
    }

    fn page_bytes(&self) -> usize {
        self.keys.page_bytes()
    }

    fn state_bytes(&self) -> usize {
        self.keys.state_bytes()
    }

    fn demand(&self, shape: BatchShape) -> Demand {
        let entries = shape.context / self.keys.ratio;
        if entries <= self.budget {
            return Demand::default();
        }
        let scoring = Demand {
            bytes: shape.sequences as f64 * entries as f64 * self.keys.entry_bytes() as f64,
            operations: shape.rows as f64
                * entries as f64
                * (2 * self.heads * self.keys.size()) as f64,
        };
        scoring + self.inner_demand(shape.rows)
    }

    fn gpu_constant_bytes(&self) -> usize {
        let query_up = self.query_up.as_ref().map_or(0, QueryUp::gpu_bytes);
        let query_norm = row_bytes(2 * self.keys.size()) as usize;
        self.keys.gpu_constant_bytes() + query_up + query_norm
    }

    /// The queries before and after their rotation, their input, and the scores of some rows.
    fn gpu_scratch_bytes(&self, rows: u64, context: usize) -> u64 {
        let queries = self.heads as u64 * row_bytes(self.keys.size());
        let scores = row_bytes(context / self.keys.ratio);
        rows * (2 * queries + 2 * row_bytes(self.query.weight.rows()))
            + (rows * scores).min(scores.max(INDEX_SCORE_BYTES as u64))
    }
}

impl Divisible for Indexer {
    fn units(&self) -> usize {
        1
    }

    fn cut(&self, _: Range<usize>) -> Self {
        self.clone()
    }
}
