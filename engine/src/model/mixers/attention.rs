//! Causal grouped-query attention.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{
    indexer::Selection,
    kind::{Divisible, MixerKind, runs_per_block, scaled},
    kv_format::KvFormat,
    rope::Rope,
};
use crate::{
    cost::{BatchShape, Demand},
    error::{Result, ensure, expect_size},
    limits::{MAX_HEADS, PAGE_TOKENS},
    model::norm::Norm,
    weights::{Linear, shape_only},
};

/// A GPU's workgroup holds a few heads in its own memory.
pub(crate) const MAX_HEAD_SIZE: usize = 512;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Attention {
    pub norm: Norm,
    #[serde(with = "shape_only")]
    pub query: Linear,
    #[serde(with = "shape_only")]
    pub key: Linear,
    #[serde(with = "shape_only")]
    pub value: Linear,
    #[serde(with = "shape_only")]
    pub output: Linear,
    /// The sigmoid of its outputs multiplies those of the heads.
    #[serde(with = "shape_only::optional")]
    pub gate: Option<Linear>,
    pub heads: usize,
    pub kv_heads: usize,
    /// How many query heads share a KV head in the whole model.
    pub group: usize,
    /// How many query heads of the first KV head lie on other ranks. It is 0 in a whole mixer.
    pub skipped: usize,
    /// Even, and at most [`MAX_HEAD_SIZE`].
    pub head_size: usize,
    /// Multiplies each dot product of a query and a key.
    pub scale: f32,
    /// For the queries and the keys, before rope. Each normalises runs as long as its gain: one
    /// head (Qwen3) or all heads together (OLMoE).
    pub query_key_norms: Option<[Norm; 2]>,
    /// The epsilon of a norm without a gain on each head's value.
    pub value_norm: Option<f32>,
    pub rope: Option<Rope>,
    /// A query sees only this many positions, its own included.
    pub window: Option<usize>,
    /// If given, a query sees only the tokens that the last indexer selected.
    pub selection: Option<Selection>,
    /// Per head, a logit that joins the softmax and has no value.
    pub sinks: Option<Vec<f32>>,
    pub kv_format: KvFormat,
}

/// What the kernels that attend over a paged cache need to know. See [`Attention`] for the fields.
#[derive(Clone, Copy)]
pub(crate) struct AttentionShape {
    pub heads: usize,
    pub kv_heads: usize,
    pub group: usize,
    pub skipped: usize,
    pub head_size: usize,
    pub window: Option<usize>,
    /// If the cache has only keys: how many values at the start of each also serve as its value.
    pub latent: Option<usize>,
    pub kv_format: KvFormat,
}

impl AttentionShape {
    /// The KV head that a query head reads.
    pub(crate) fn kv_head_of(self, head: usize) -> usize {
        (self.skipped + head) / self.group
    }

    /// The query heads that read a KV head.
    pub(crate) fn heads_of(self, kv_head: usize) -> Range<usize> {
        let start = |kv_head: usize| (kv_head * self.group).saturating_sub(self.skipped);
        start(kv_head)..start(kv_head + 1).min(self.heads)
    }

    /// The unfinished softmaxes. A context is split only until 2,048 workgroups have some of it,
    /// but a cache of several buffers needs one for each query.
    pub(super) fn gpu_softmax_bytes(self, rows: u64, context: usize) -> u64 {
        let queries = rows * self.heads as u64;
        let parts = queries
            .saturating_mul(context.div_ceil(128) as u64)
            .min(2048);
        parts.max(queries) * ((self.head_size.next_multiple_of(16) + 2) * size_of::<f32>()) as u64
    }

    pub(crate) fn value_size(self) -> usize {
        self.latent.unwrap_or(self.head_size)
    }
}

/// What it takes to attend over a cache of `token_bytes` for each token. A row sees at `most` so
/// many tokens, and spends `token_operations` on each.
pub(super) fn cache_demand(
    shape: BatchShape,
    most: Option<usize>,
    token_bytes: usize,
    token_operations: usize,
) -> Demand {
    let seen = |tokens: usize| tokens.min(most.unwrap_or(usize::MAX)) as f64;
    // A sequence's cache is read once, up to its last row.
    let later_rows = shape.rows.div_ceil(2 * shape.sequences.max(1));
    let cached = shape.sequences as f64 * seen(shape.context.saturating_add(later_rows));
    let pairs = shape.rows as f64 * seen(shape.context);
    Demand {
        bytes: cached * token_bytes as f64,
        operations: pairs * token_operations as f64,
    }
}

impl Attention {
    pub(crate) const NAME: &str = "attention";

    /// Plain attention with the usual scale. The matrices' shapes give the numbers of heads.
    pub(crate) fn new(norm: Norm, linears: [Linear; 4], head_size: usize) -> Self {
        let [query, key, value, output] = linears;
        let [heads, kv_heads] = [&query, &key].map(|it| it.weight.rows() / head_size);
        Self {
            norm,
            query,
            key,
            value,
            output,
            gate: None,
            heads,
            kv_heads,
            group: heads / kv_heads,
            skipped: 0,
            head_size,
            scale: (head_size as f32).sqrt().recip(),
            query_key_norms: None,
            value_norm: None,
            rope: None,
            window: None,
            selection: None,
            sinks: None,
            kv_format: KvFormat::F16,
        }
    }

    pub(crate) fn shape(&self) -> AttentionShape {
        AttentionShape {
            heads: self.heads,
            kv_heads: self.kv_heads,
            group: self.group,
            skipped: self.skipped,
            head_size: self.head_size,
            window: self.window,
            latent: None,
            kv_format: self.kv_format,
        }
    }

    /// A head's size on a GPU, whose kernels take 16 values at a time.
    pub(crate) fn padded_head_size(&self) -> usize {
        self.head_size.next_multiple_of(16)
    }

    /// The size of one token's keys and values.
    fn token_bytes(&self) -> usize {
        2 * self.kv_heads * self.kv_format.head_bytes(self.head_size)
    }

    fn check_heads(&self) -> Result<()> {
        let (heads, group, size) = (self.heads, self.group, self.head_size);
        ensure(
            (1..=MAX_HEADS).contains(&heads) && group <= MAX_HEADS && self.skipped < group,
            format_args!("attention cannot have {heads} heads in groups of {group}"),
        )?;
        ensure(
            (2..=MAX_HEAD_SIZE).contains(&size) && size.is_multiple_of(2),
            format_args!("a head's size must be even and at most {MAX_HEAD_SIZE}, not {size}"),
        )?;
        let kv_heads = self.shape().kv_head_of(heads - 1) + 1;
        expect_size("the number of KV heads", self.kv_heads, kv_heads)
    }
}

impl MixerKind for Attention {
    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn norm(&self) -> &Norm {
        &self.norm
    }

    fn projections(&self) -> Vec<&Linear> {
        [&self.query, &self.key, &self.value]
            .into_iter()
            .chain(&self.gate)
            .collect()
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
            &mut self.key,
            &mut self.value,
            &mut self.output,
        ];
        always.into_iter().chain(&mut self.gate).collect()
    }

    fn check(&self, hidden: usize) -> Result<()> {
        self.check_heads()?;
        let size = self.head_size;
        let (queries, keys) = (self.heads * size, self.kv_heads * size);
        self.norm.check(hidden)?;
        self.query.check("the query matrix", queries, hidden)?;
        self.key.check("the key matrix", keys, hidden)?;
        self.value.check("the value matrix", keys, hidden)?;
        self.output.check("the output matrix", hidden, queries)?;
        for (norm, all) in self.query_key_norms.iter().flatten().zip([queries, keys]) {
            norm.check(if norm.gain.len() == all { all } else { size })?;
        }
        if let Some(gate) = &self.gate {
            gate.check("the gate matrix", queries, hidden)?;
        }
        let epsilon = self.value_norm.unwrap_or(0.0);
        ensure(
            epsilon.is_finite() && epsilon >= 0.0,
            "the values' epsilon must be finite and not negative",
        )?;
        self.rope.iter().try_for_each(|rope| rope.check(size))?;
        if let Some(sinks) = &self.sinks {
            expect_size("the number of sinks", sinks.len(), self.heads)?;
        }
        ensure(
            self.selection.is_none() || self.window.is_none() && self.kv_format == KvFormat::F16,
            "sparse attention has no window, and its cache is f16",
        )?;
        ensure(self.window != Some(0), "a sliding window cannot be empty")?;
        ensure(self.scale.is_finite(), "attention's scale must be finite")
    }

    fn page_bytes(&self) -> usize {
        PAGE_TOKENS * self.token_bytes()
    }

    fn window(&self) -> Option<usize> {
        self.window
    }

    fn demand(&self, shape: BatchShape) -> Demand {
        let most = self.selection.map(Selection::budget_tokens).or(self.window);
        cache_demand(
            shape,
            most,
            self.token_bytes(),
            4 * self.heads * self.head_size,
        )
    }

    fn gpu_page_bytes(&self) -> usize {
        PAGE_TOKENS * 2 * self.kv_heads * self.kv_format.gpu_head_bytes(self.head_size)
    }

    /// Rope's frequencies, the sinks and two gains.
    fn gpu_constant_bytes(&self) -> usize {
        3 * self.heads * self.padded_head_size() * size_of::<f32>()
    }

    fn gpu_scratch_bytes(&self, rows: u64, context: usize) -> u64 {
        self.shape().gpu_softmax_bytes(rows, context)
    }
}

impl Divisible for Attention {
    fn units(&self) -> usize {
        // A norm over all heads would need the other ranks' queries and keys.
        let mut norms = self.query_key_norms.iter().flatten();
        if norms.any(|norm| norm.gain.len() > self.head_size) {
            return 1;
        }
        self.heads / runs_per_block(&self.output, self.head_size)
    }

    fn cut(&self, units: Range<usize>) -> Self {
        let heads = scaled(&units, self.heads / self.units());
        let kv_heads =
            self.shape().kv_head_of(heads.start)..self.shape().kv_head_of(heads.end - 1) + 1;
        let queries = scaled(&heads, self.head_size);
        let keys = scaled(&kv_heads, self.head_size);
        Self {
            query: self.query.slice_rows(queries.clone()),
            gate: self.gate.as_ref().map(|it| it.slice_rows(queries.clone())),
            key: self.key.slice_rows(keys.clone()),
            value: self.value.slice_rows(keys),
            output: self.output.weight.slice_columns(queries).into(),
            heads: heads.len(),
            kv_heads: kv_heads.len(),
            skipped: (self.skipped + heads.start) % self.group,
            sinks: self.sinks.as_ref().map(|sinks| sinks[heads].to_vec()),
            ..self.clone()
        }
    }
}
