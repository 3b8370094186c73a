//! DeepSeek-V4's attention: over a short window of tokens, and over summaries of all earlier ones.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{
    attention::AttentionShape,
    compressor::{Compressor, MAX_ENTRY_SIZE},
    indexer::Selection,
    kind::{Divisible, MixerKind, check_sizes, runs_per_block, scaled},
    kv_format::KvFormat,
    query::QueryUp,
    rope::Rotary,
};
use crate::{
    cost::{BatchShape, Demand},
    error::{Result, ensure, expect_size},
    footprint::{matrix_bytes, row_bytes},
    limits::MAX_HEADS,
    model::norm::Norm,
    weights::{Linear, shape_only},
};

/// The window lies in each sequence's state. Published models have 128.
pub(crate) const MAX_WINDOW: usize = 4096;

/// All heads share one key, which is also the value:
///
/// ```text
/// q   = rotary(q / rms(q))             for each head of query_up(query(x))
/// k   = rotary(key_norm(key(x)))
/// o   = attention of q over the last `window` k, the entries of `compressor`, and a sink
/// out = output(group_output(o turned back by rotary))     each group of heads apart
/// ```
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct CompressedAttention {
    pub norm: Norm,
    #[serde(with = "shape_only")]
    pub query: Linear,
    pub query_up: QueryUp,
    #[serde(with = "shape_only")]
    pub key: Linear,
    /// Its epsilon is that of the queries' norm too.
    pub key_norm: Norm,
    pub compressor: Option<Compressor>,
    /// If given, a row sees only the entries that the last indexer selected.
    pub selection: Option<Selection>,
    /// One matrix for each group, one below another.
    #[serde(with = "shape_only")]
    pub group_output: Linear,
    #[serde(with = "shape_only")]
    pub output: Linear,
    pub groups: usize,
    pub window: usize,
    /// For each head, a logit that joins the softmax and has no value.
    pub sinks: Vec<f32>,
    pub rotary: Rotary,
}

impl CompressedAttention {
    pub(crate) const NAME: &str = "compressed_attention";

    /// The sizes of heads and of a group's output are multiples of this, so no kernel pads them.
    pub(crate) const RUN: usize = 32;

    pub(crate) fn heads(&self) -> usize {
        self.sinks.len()
    }

    pub(crate) fn head_size(&self) -> usize {
        self.key_norm.gain.len()
    }

    /// The size of one group's output.
    pub(crate) fn group_size(&self) -> usize {
        self.group_output.weight.rows() / self.groups
    }

    pub(crate) fn scale(&self) -> f32 {
        (self.head_size() as f32).sqrt().recip()
    }

    pub(crate) fn shape(&self) -> AttentionShape {
        AttentionShape {
            heads: self.heads(),
            kv_heads: 1,
            group: self.heads(),
            skipped: 0,
            head_size: self.head_size(),
            window: None,
            latent: Some(self.head_size()),
            kv_format: KvFormat::F16,
        }
    }

    /// How many entries a row sees.
    pub(crate) fn entries(&self, position: usize) -> usize {
        let all = self.compressor.as_ref().map(|it| (position + 1) / it.ratio);
        let budget = self.selection.map_or(usize::MAX, |it| it.budget);
        all.unwrap_or(0).min(budget)
    }

    /// The keys before a step that its rows may see.
    pub(crate) fn window_bytes(&self) -> usize {
        (self.window - 1) * self.head_size() * size_of::<f32>()
    }
}

impl MixerKind for CompressedAttention {
    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn norm(&self) -> &Norm {
        &self.norm
    }

    fn projections(&self) -> Vec<&Linear> {
        let compressor = self.compressor.iter().flat_map(Compressor::projections);
        compressor.chain([&self.key, &self.query]).collect()
    }

    fn inner_products(&self) -> Vec<&Linear> {
        vec![&self.query_up.linear, &self.group_output]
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
            &mut self.query_up.linear,
            &mut self.key,
            &mut self.group_output,
            &mut self.output,
        ];
        let compressor = self.compressor.iter_mut().flat_map(Compressor::linears_mut);
        always.into_iter().chain(compressor).collect()
    }

    fn check(&self, hidden: usize) -> Result<()> {
        let (heads, size, groups) = (self.heads(), self.head_size(), self.groups);
        let sizes = [
            ("heads", heads, MAX_HEADS),
            ("groups of heads", groups, heads),
            ("values in a head", size, MAX_ENTRY_SIZE),
            ("tokens in its window", self.window, MAX_WINDOW),
        ];
        check_sizes("compressed attention", &sizes)?;
        ensure(
            heads.is_multiple_of(groups)
                && size.is_multiple_of(Self::RUN)
                && self.group_size().is_multiple_of(Self::RUN),
            "compressed attention needs equal groups, and heads and outputs of a multiple of 32",
        )?;
        self.norm.check(hidden)?;
        self.key_norm.check(size)?;
        self.rotary.check(size)?;
        let rank = self.query_up.check(heads * size)?;
        let outputs = groups * self.group_size();
        self.query.check("the query matrix", rank, hidden)?;
        self.key.check("the key matrix", size, hidden)?;
        (self.group_output).check("the groups' matrices", outputs, heads / groups * size)?;
        self.output.check("the output matrix", hidden, outputs)?;
        if let Some(compressor) = &self.compressor {
            compressor.check(hidden)?;
            expect_size("the size of an entry", compressor.size(), size)?;
        }
        let ratio = self.compressor.as_ref().map(|it| it.ratio);
        ensure(
            self.selection.is_none_or(|it| Some(it.ratio) == ratio),
            "an indexer must select the entries that its attention has",
        )
    }

    fn page_bytes(&self) -> usize {
        self.compressor.as_ref().map_or(0, Compressor::page_bytes)
    }

    /// The compressor's, then the window's.
    fn state_bytes(&self) -> usize {
        self.compressor.as_ref().map_or(0, Compressor::state_bytes) + self.window_bytes()
    }

    fn demand(&self, shape: BatchShape) -> Demand {
        let keys = (shape.context.min(self.window) + self.entries(shape.context)) as f64;
        let attention = Demand {
            bytes: shape.sequences as f64 * keys * (2 * self.head_size()) as f64,
            operations: shape.rows as f64 * keys * (4 * self.heads() * self.head_size()) as f64,
        };
        attention + self.inner_demand(shape.rows)
    }

    fn gpu_constant_bytes(&self) -> usize {
        let compressor = self.compressor.as_ref();
        let own = matrix_bytes(self.group_output.weight.shape())
            + row_bytes(self.heads() + 3 * self.head_size());
        compressor.map_or(0, Compressor::gpu_constant_bytes)
            + self.query_up.gpu_bytes()
            + own as usize
    }

    /// Two arrays of heads, half as much again for a tiled product's input, the key, and the
    /// queries' input.
    fn gpu_scratch_bytes(&self, rows: u64, _context: usize) -> u64 {
        let heads = row_bytes(self.heads() * self.head_size());
        rows * (heads * 5 / 2 + row_bytes(self.head_size()) + row_bytes(self.query.weight.rows()))
    }
}

/// Every member computes and keeps the keys and the entries.
impl Divisible for CompressedAttention {
    fn units(&self) -> usize {
        let together = runs_per_block(&self.output, self.group_size());
        match self.groups.is_multiple_of(together) {
            true => self.groups / together,
            false => 1,
        }
    }

    fn cut(&self, units: Range<usize>) -> Self {
        let groups = scaled(&units, self.groups / self.units());
        let heads = scaled(&groups, self.heads() / self.groups);
        let outputs = scaled(&groups, self.group_size());
        let queries = scaled(&heads, self.head_size());
        Self {
            query_up: QueryUp {
                norm: self.query_up.norm.clone(),
                linear: self.query_up.linear.slice_rows(queries),
            },
            group_output: self.group_output.slice_rows(outputs.clone()),
            output: self.output.weight.slice_columns(outputs).into(),
            groups: groups.len(),
            sinks: self.sinks[heads].to_vec(),
            ..self.clone()
        }
    }
}
