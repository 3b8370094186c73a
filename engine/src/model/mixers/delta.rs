//! The gated delta rule: linear attention that overwrites what it knew about a key.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::kind::{Divisible, MAX_TAPS, MixerKind, check_sizes, runs_per_block, scaled, shifted};
use crate::{
    cost::{BatchShape, Demand},
    error::{Result, ensure, expect_size},
    footprint::row_bytes,
    limits::MAX_HEADS,
    model::norm::Norm,
    weights::{Linear, shape_only},
};

/// A GPU's thread keeps a column of the state in its registers. Published models have 128.
pub(crate) const MAX_KEY_SIZE: usize = 256;

/// Each head has a state `S` of `[key_size, head_size]`. With `x` normalised:
///
/// ```text
/// [q, k, v] = silu(causal depthwise convolution of input(x))
/// q, k      = q / |q| / sqrt(key_size), k / |k|           for each key head
/// [b, a]    = rates(x)
/// S         = exp(decay * softplus(a + step_bias)) * S    one factor, or one for each row of S
/// S        += outer(k, sigmoid(b) * (v - k S))
/// out       = output(gated_norm(q S) * silu(gate(x)))     each head normalised apart
/// ```
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct DeltaRule {
    pub norm: Norm,
    #[serde(with = "shape_only")]
    pub input: Linear,
    #[serde(with = "shape_only")]
    pub gate: Linear,
    #[serde(with = "shape_only")]
    pub rates: Linear,
    /// `[channels, taps]`, the last tap on the current token.
    #[serde(with = "shape_only")]
    pub convolution: Linear,
    pub heads: usize,
    pub head_size: usize,
    pub key_heads: usize,
    /// A multiple of 4.
    pub key_size: usize,
    /// So many consecutive heads read one key head. After the last key head the first comes again.
    pub run: usize,
    /// For each head one value, or `key_size` values.
    pub step_bias: Vec<f32>,
    /// `-exp(A_log)`, as long as `step_bias`.
    pub decay: Vec<f32>,
    /// Over one head.
    pub gated_norm: Norm,
    #[serde(with = "shape_only")]
    pub output: Linear,
}

impl DeltaRule {
    pub(crate) const NAME: &str = "gated_delta_rule";

    /// Is added to the squared length of a query or a key.
    pub(crate) const LENGTH_EPSILON: f32 = 1e-6;

    /// The width of `q`, and of `k`.
    pub(crate) fn key_width(&self) -> usize {
        self.key_heads * self.key_size
    }

    /// The width of `v`.
    pub(crate) fn inner(&self) -> usize {
        self.heads * self.head_size
    }

    /// The width of `q`, `k` and `v` together.
    pub(crate) fn channels(&self) -> usize {
        2 * self.key_width() + self.inner()
    }

    pub(crate) fn decays_per_head(&self) -> usize {
        self.decay.len() / self.heads
    }

    pub(crate) fn key_head_of(&self, head: usize) -> usize {
        head / self.run % self.key_heads
    }

    fn taps(&self) -> usize {
        self.convolution.weight.columns()
    }
}

impl MixerKind for DeltaRule {
    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn norm(&self) -> &Norm {
        &self.norm
    }

    fn projections(&self) -> Vec<&Linear> {
        vec![&self.input, &self.gate, &self.rates]
    }

    fn output(&self) -> &Linear {
        &self.output
    }

    fn linears_mut(&mut self) -> Vec<&mut Linear> {
        let Self {
            input,
            gate,
            rates,
            convolution,
            output,
            ..
        } = self;
        vec![input, gate, rates, convolution, output]
    }

    fn check(&self, hidden: usize) -> Result<()> {
        let sizes = [
            ("heads", self.heads, MAX_HEADS),
            ("key heads", self.key_heads, MAX_HEADS),
            ("heads in a run", self.run, MAX_HEADS),
            ("values in a head", self.head_size, 4096),
            ("values in a key", self.key_size, MAX_KEY_SIZE),
            ("taps", self.taps(), MAX_TAPS),
        ];
        check_sizes("a delta rule", &sizes)?;
        ensure(
            self.heads.is_multiple_of(self.key_heads * self.run),
            "a delta rule's key heads must divide its heads",
        )?;
        ensure(
            self.key_size.is_multiple_of(4),
            "a delta rule's keys must be a multiple of 4 long",
        )?;
        let (decays, inner, channels) = (self.decay.len(), self.inner(), self.channels());
        ensure(
            decays == self.heads || decays == self.heads * self.key_size,
            "a delta rule has a decay for each head, or for each value of each head's key",
        )?;
        expect_size("the number of step biases", self.step_bias.len(), decays)?;
        self.norm.check(hidden)?;
        self.gated_norm.check(self.head_size)?;
        self.input.check("the input matrix", channels, hidden)?;
        self.gate.check("the gate matrix", inner, hidden)?;
        self.rates
            .check("the matrix of rates", self.heads + decays, hidden)?;
        self.convolution
            .check("the convolution", channels, self.taps())?;
        self.output.check("the output matrix", hidden, inner)
    }

    /// The heads' states, and the convolution's past inputs.
    fn state_bytes(&self) -> usize {
        (self.inner() * self.key_size + self.channels() * (self.taps() - 1)) * size_of::<f32>()
    }

    fn demand(&self, shape: BatchShape) -> Demand {
        let per_row = 7 * self.inner() * self.key_size + 2 * self.channels() * self.taps();
        Demand {
            bytes: shape.sequences as f64 * self.state_bytes() as f64,
            operations: shape.rows as f64 * per_row as f64,
        }
    }

    /// The convolution's taps and bias, the decays with their biases, and the gain.
    fn gpu_constant_bytes(&self) -> usize {
        let convolution = self.channels() * (self.taps() + 1);
        (convolution + 2 * self.decay.len() + self.head_size) * size_of::<f32>()
    }

    /// The convolution's output.
    fn gpu_scratch_bytes(&self, rows: u64, _context: usize) -> u64 {
        rows * row_bytes(self.channels())
    }
}

/// A key head stays with all the heads that read it.
impl Divisible for DeltaRule {
    fn units(&self) -> usize {
        let together = runs_per_block(&self.output, self.run * self.head_size);
        if self.key_heads.is_multiple_of(together) {
            self.key_heads / together
        } else {
            1
        }
    }

    fn cut(&self, units: Range<usize>) -> Self {
        let key_heads = scaled(&units, self.key_heads / self.units());
        let firsts = (0..self.heads).step_by(self.key_heads * self.run);
        let heads: Vec<_> = firsts
            .map(|first| shifted(&scaled(&key_heads, self.run), first))
            .collect();
        let of_heads = |size: usize, offset: usize| -> Vec<_> {
            heads
                .iter()
                .map(|run| shifted(&scaled(run, size), offset))
                .collect()
        };
        let (queries, values) = (
            scaled(&key_heads, self.key_size),
            of_heads(self.head_size, 0),
        );
        let mut channels = vec![queries.clone(), shifted(&queries, self.key_width())];
        channels.extend(of_heads(self.head_size, 2 * self.key_width()));
        let rates = [of_heads(1, 0), of_heads(self.decays_per_head(), self.heads)].concat();
        let decays = of_heads(self.decays_per_head(), 0);
        let pick = |all: &[f32]| {
            decays
                .iter()
                .flat_map(|run| all[run.clone()].to_vec())
                .collect()
        };
        Self {
            input: self.input.gather_rows(&channels),
            gate: self.gate.gather_rows(&values),
            rates: self.rates.gather_rows(&rates),
            convolution: self.convolution.gather_rows(&channels),
            heads: heads.iter().map(Range::len).sum(),
            key_heads: key_heads.len(),
            step_bias: pick(&self.step_bias),
            decay: pick(&self.decay),
            output: self.output.weight.gather_columns(&values).into(),
            ..self.clone()
        }
    }
}
