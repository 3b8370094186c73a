//! The kinds of block that a model is a sequence of.

use crate::{grouped::ExpertLayer, weights::Linear};

#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant, reason = "a model has few blocks")]
pub(crate) enum Block {
    Attention(Attention),
    Mamba(Mamba),
    FeedForward(FeedForward),
}

impl Block {
    /// The matrices that stay with the decoder.
    pub(crate) fn trunk_linears(&self) -> Vec<&Linear> {
        match self {
            Self::Attention(block) => vec![&block.query, &block.key, &block.value, &block.output],
            Self::Mamba(block) => vec![&block.input, &block.output],
            Self::FeedForward(block) => block.router.iter().map(|router| &router.scores).collect(),
        }
    }
}

/// RMS normalisation: `gain * x / sqrt(mean(x^2) + epsilon)`.
#[derive(Clone, Debug)]
pub(crate) struct Norm {
    pub gain: Vec<f32>,
    pub epsilon: f32,
}

/// Causal grouped-query attention.
#[derive(Clone, Debug)]
pub(crate) struct Attention {
    pub norm: Norm,
    pub query: Linear,
    pub key: Linear,
    pub value: Linear,
    pub output: Linear,
    pub heads: usize,
    /// Divides `heads`; query head `h` reads KV head `h / (heads / kv_heads)`.
    pub kv_heads: usize,
    /// Even, and at most 256.
    pub head_size: usize,
    /// Multiplies each dot product of a query and a key.
    pub scale: f32,
    /// For the queries and the keys, before rope. Each normalises runs as long as its gain: one
    /// head (Qwen3) or all heads together (OLMoE).
    pub query_key_norms: Option<[Norm; 2]>,
    pub rope: Option<Rope>,
    /// A query sees only this many positions, its own included.
    pub window: Option<usize>,
    /// Per head, a logit that joins the softmax and has no value.
    pub sinks: Option<Vec<f32>>,
}

/// Rotates values `i` and `i + head_size / 2` of a head by `position * frequencies[i]`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rope {
    pub frequencies: Vec<f32>,
    /// Multiplies the sine and cosine; YaRN's attention factor.
    pub magnitude: f32,
}

/// A Mamba-2 mixer. With `inner = heads * head_size` and `shared = groups * state_size`:
///
/// ```text
/// [z: inner, xBC: inner + 2 * shared, dt: heads] = input(norm(x))
/// [x, B, C] = silu(causal depthwise convolution of xBC)
/// dt        = clamp(softplus(dt + step_bias), step_limit)
/// state[h]  = exp(dt[h] * decay[h]) * state[h] + dt[h] * outer(x[h], B[group of h])
/// y[h]      = state[h] * C[group of h] + skip[h] * x[h]
/// out       = output(gated_norm(y * silu(z)))        each of `groups` runs normalised apart
/// ```
#[derive(Clone, Debug)]
pub(crate) struct Mamba {
    pub norm: Norm,
    pub input: Linear,
    /// `[channels, taps]`, the last tap on the current token; its bias has one value per channel.
    pub convolution: Linear,
    pub heads: usize,
    pub head_size: usize,
    /// Divides `heads`; head `h` is in group `h / (heads / groups)`.
    pub groups: usize,
    pub state_size: usize,
    pub step_bias: Vec<f32>,
    pub step_limit: [f32; 2],
    /// `-exp(A_log)`.
    pub decay: Vec<f32>,
    pub skip: Vec<f32>,
    /// Its gain is `inner` long.
    pub gated_norm: Norm,
    pub output: Linear,
}

impl Mamba {
    /// What one sequence carries from token to token: the state and the convolution's past inputs.
    pub(crate) fn state_values(&self) -> usize {
        let taps = &self.convolution.weight;
        self.heads * self.head_size * self.state_size + taps.rows() * (taps.columns() - 1)
    }
}

/// The block that is sharded.
#[derive(Clone, Debug)]
pub(crate) struct FeedForward {
    pub norm: Norm,
    /// `None` for a dense layer.
    pub router: Option<Router>,
    pub experts: ExpertLayer,
}

impl FeedForward {
    pub(crate) fn routes_per_row(&self) -> usize {
        self.router
            .as_ref()
            .map_or(1, |router| router.top_k + router.shared)
    }
}

/// Picks each row's experts. Of equal scores, the lower index wins.
#[derive(Clone, Debug)]
pub(crate) struct Router {
    /// One logit per routed expert.
    pub scores: Linear,
    pub scoring: Scoring,
    pub top_k: usize,
    /// Whether the chosen scores are divided by their sum.
    pub normalize: bool,
    /// Multiplies the chosen scores last.
    pub scale: f32,
    /// How many experts follow the routed ones in the layer. Every row takes them with weight 1.
    pub shared: usize,
}

/// How logits become scores.
#[derive(Clone, Debug)]
pub(crate) enum Scoring {
    /// Over all routed experts.
    Softmax,
    /// Experts are chosen by `score + selection_bias`, and weighted by `score` alone.
    Sigmoid { selection_bias: Vec<f32> },
}
