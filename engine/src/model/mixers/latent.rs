//! Multi-head latent attention: the cache has one short vector for each token, from which every
//! head's key and value follow.
//!
//! They are never computed. Each head's query is instead carried into the latent's space, attends
//! over the latents themselves, and its result is carried back.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{
    attention::{AttentionShape, cache_demand},
    indexer::Selection,
    kind::{Divisible, MixerKind, runs_per_block, scaled},
    kv_format::KvFormat,
    query::QueryUp,
    rope::Rope,
};
use crate::{
    cost::{BatchShape, Demand},
    error::{Result, ensure},
    footprint::{matrix_bytes, row_bytes},
    limits::{MAX_HEADS, PAGE_TOKENS},
    model::norm::Norm,
    weights::{Linear, Shape, shape_only},
};

/// Of a latent with its rotated part. Published models have 576.
const MAX_KEY_SIZE: usize = 640;
/// Of a head's query or value. Published models have up to 256.
const MAX_SIZE: usize = 512;
/// Kernels take whole runs of this many values.
const RUN: usize = 32;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct LatentAttention {
    pub norm: Norm,
    /// Gives the input of `query_up`, or without that the queries.
    #[serde(with = "shape_only")]
    pub query: Linear,
    pub query_up: Option<QueryUp>,
    /// Gives the latent, then the rotated part of the key, which all heads share.
    #[serde(with = "shape_only")]
    pub latent: Linear,
    pub latent_norm: Norm,
    /// For each head in turn, from its query's plain part to the latent's space.
    #[serde(with = "shape_only")]
    pub key_up: Linear,
    /// For each head in turn, from the latent's space to its value.
    #[serde(with = "shape_only")]
    pub value_up: Linear,
    #[serde(with = "shape_only")]
    pub output: Linear,
    pub heads: usize,
    /// A head's query has a plain part, and then one that this rotates whole, which may be empty.
    pub rope: Rope,
    /// Multiplies each dot product of a query and a key.
    pub scale: f32,
    /// If given, a query sees only the tokens that the last indexer selected.
    pub selection: Option<Selection>,
}

impl LatentAttention {
    pub(crate) const NAME: &str = "latent_attention";

    /// The size of the latent.
    pub(crate) fn rank(&self) -> usize {
        self.latent_norm.gain.len()
    }

    pub(crate) fn plain_size(&self) -> usize {
        self.key_up.weight.columns()
    }

    pub(crate) fn rope_size(&self) -> usize {
        2 * self.rope.frequencies.len()
    }

    pub(crate) fn query_size(&self) -> usize {
        self.plain_size() + self.rope_size()
    }

    pub(crate) fn value_size(&self) -> usize {
        self.value_up.weight.rows() / self.heads
    }

    /// The attention over latents. Its keys are a latent, the rotated part, and zeros.
    pub(crate) fn shape(&self) -> AttentionShape {
        AttentionShape {
            heads: self.heads,
            kv_heads: 1,
            group: self.heads,
            skipped: 0,
            head_size: (self.rank() + self.rope_size()).next_multiple_of(RUN),
            window: None,
            latent: Some(self.rank()),
            kv_format: KvFormat::F16,
        }
    }

    fn token_bytes(&self) -> usize {
        self.shape().head_size * size_of::<half::f16>()
    }

    fn check_sizes(&self) -> Result<()> {
        let heads = self.heads;
        ensure(
            (1..=MAX_HEADS).contains(&heads),
            format_args!("latent attention cannot have {heads} heads"),
        )?;
        let query = self.query_size();
        let value = self.value_size();
        let key = self.rank() + self.rope_size();
        ensure(
            self.rank() > 0 && key <= MAX_KEY_SIZE && query.max(value) <= MAX_SIZE,
            format_args!(
                "latent attention has latents of up to {MAX_KEY_SIZE} values with their rotated \
                 part, and heads of up to {MAX_SIZE}, not {key}, {query} and {value}"
            ),
        )
    }
}

impl MixerKind for LatentAttention {
    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn norm(&self) -> &Norm {
        &self.norm
    }

    fn projections(&self) -> Vec<&Linear> {
        vec![&self.query, &self.latent]
    }

    fn inner_products(&self) -> Vec<&Linear> {
        let query_up = self.query_up.iter().map(|it| &it.linear);
        query_up.chain([&self.key_up, &self.value_up]).collect()
    }

    fn output(&self) -> Option<&Linear> {
        Some(&self.output)
    }

    fn selection(&self) -> Option<Selection> {
        self.selection
    }

    fn linears_mut(&mut self) -> Vec<&mut Linear> {
        let always = [
            &mut self.query,
            &mut self.latent,
            &mut self.key_up,
            &mut self.value_up,
            &mut self.output,
        ];
        let query_up = self.query_up.iter_mut().map(|it| &mut it.linear);
        always.into_iter().chain(query_up).collect()
    }

    fn check(&self, hidden: usize) -> Result<()> {
        self.check_sizes()?;
        let (heads, rank) = (self.heads, self.rank());
        let (mut queries, values) = (heads * self.query_size(), heads * self.value_size());
        if let Some(up) = &self.query_up {
            queries = up.check(queries)?;
        }
        self.norm.check(hidden)?;
        self.latent_norm.check(rank)?;
        if self.rope_size() > 0 {
            self.rope.check(self.rope_size())?;
        }
        self.query.check("the query matrix", queries, hidden)?;
        self.latent
            .check("the latent's matrix", rank + self.rope_size(), hidden)?;
        self.key_up
            .check("the key matrix", heads * rank, self.plain_size())?;
        self.value_up.check("the value matrix", values, rank)?;
        self.output.check("the output matrix", hidden, values)?;
        ensure(self.scale.is_finite(), "attention's scale must be finite")
    }

    fn page_bytes(&self) -> usize {
        PAGE_TOKENS * self.token_bytes()
    }

    fn demand(&self, shape: BatchShape) -> Demand {
        let most = self.selection.map(Selection::budget_tokens);
        let operations = 2 * self.heads * (2 * self.rank() + self.rope_size());
        cache_demand(shape, most, self.token_bytes(), operations) + self.inner_demand(shape.rows)
    }

    /// The inner matrices with each head's rows padded, two gains, rope and the sinks.
    fn gpu_constant_bytes(&self) -> usize {
        let matrix = |linear: &Linear| {
            let shape = linear.weight.shape();
            let rows = self.heads * (shape.rows / self.heads).next_multiple_of(RUN);
            matrix_bytes(Shape { rows, ..shape }) + row_bytes(shape.columns) + 512
        };
        let matrices: u64 = self.inner_products().into_iter().map(matrix).sum();
        (matrices + row_bytes(self.heads + self.rope_size())) as usize
    }

    /// Three arrays of heads, half as much again for a tiled product's input, and the softmaxes.
    fn gpu_scratch_bytes(&self, rows: u64, context: usize) -> u64 {
        let widest = self
            .shape()
            .head_size
            .max(self.query_size())
            .max(self.value_size());
        let row =
            ((self.heads as u64 + 1) * row_bytes(widest)).max(row_bytes(self.query.weight.rows()));
        rows * row * 7 / 2 + self.shape().gpu_softmax_bytes(rows, context)
    }
}

impl Divisible for LatentAttention {
    fn units(&self) -> usize {
        self.heads / runs_per_block(&self.output, self.value_size())
    }

    /// Every member computes and keeps the latents.
    fn cut(&self, units: Range<usize>) -> Self {
        let heads = scaled(&units, self.heads / self.units());
        let values = scaled(&heads, self.value_size());
        let mut cut = Self {
            key_up: self.key_up.slice_rows(scaled(&heads, self.rank())),
            value_up: self.value_up.slice_rows(values.clone()),
            output: self.output.weight.slice_columns(values).into(),
            heads: heads.len(),
            ..self.clone()
        };
        let queries = cut
            .query_up
            .as_mut()
            .map_or(&mut cut.query, |it| &mut it.linear);
        *queries = queries.slice_rows(scaled(&heads, self.query_size()));
        cut
    }
}
