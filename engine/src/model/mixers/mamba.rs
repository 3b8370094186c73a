//! The Mamba-2 mixer.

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

/// A GPU's thread keeps a row of the state in its registers.
pub(crate) const MAX_STATE_SIZE: usize = 1024;

/// With `inner = heads * head_size` and `shared = groups * state_size`:
///
/// ```text
/// [z: inner, xBC: inner + 2 * shared, dt: heads] = input(norm(x))
/// [x, B, C] = silu(causal depthwise convolution of xBC)
/// dt        = clamp(softplus(dt + step_bias), step_limit)
/// state[h]  = exp(dt[h] * decay[h]) * state[h] + dt[h] * outer(x[h], B[group of h])
/// y[h]      = state[h] * C[group of h] + skip[h] * x[h]
/// out       = output(gated_norm(y * silu(z)))        each of `groups` runs normalised apart
/// ```
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Mamba {
    pub norm: Norm,
    #[serde(with = "shape_only")]
    pub input: Linear,
    /// `[channels, taps]`, the last tap on the current token; its bias has one value per channel.
    #[serde(with = "shape_only")]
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
    #[serde(with = "shape_only")]
    pub output: Linear,
}

impl Mamba {
    pub(crate) const NAME: &str = "mamba2";

    /// The width of `z`, `x` and `y`.
    pub(crate) fn inner(&self) -> usize {
        self.heads * self.head_size
    }

    /// The width of `xBC`.
    pub(crate) fn channels(&self) -> usize {
        self.inner() + 2 * self.groups * self.state_size
    }

    pub(crate) fn taps(&self) -> usize {
        self.convolution.weight.columns()
    }

    fn check_sizes(&self) -> Result<()> {
        let sizes = [
            ("heads", self.heads, MAX_HEADS),
            ("values in a head", self.head_size, 1 << 20),
            (
                "values in a row of its state",
                self.state_size,
                MAX_STATE_SIZE,
            ),
            ("taps", self.taps(), MAX_TAPS),
        ];
        check_sizes("a Mamba mixer", &sizes)?;
        ensure(
            self.heads.is_multiple_of(self.groups),
            "a Mamba mixer's groups must divide its heads",
        )
    }
}

impl MixerKind for Mamba {
    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn norm(&self) -> &Norm {
        &self.norm
    }

    fn projections(&self) -> Vec<&Linear> {
        vec![&self.input]
    }

    fn output(&self) -> Option<&Linear> {
        Some(&self.output)
    }

    fn linears_mut(&mut self) -> Vec<&mut Linear> {
        vec![&mut self.input, &mut self.convolution, &mut self.output]
    }

    fn check(&self, hidden: usize) -> Result<()> {
        self.check_sizes()?;
        let (inner, channels) = (self.inner(), self.channels());
        self.norm.check(hidden)?;
        self.gated_norm.check(inner)?;
        self.input
            .check("the input matrix", inner + channels + self.heads, hidden)?;
        self.convolution
            .check("the convolution", channels, self.taps())?;
        self.output.check("the output matrix", hidden, inner)?;
        for per_head in [&self.step_bias, &self.decay, &self.skip] {
            expect_size(
                "the length of a Mamba mixer's vector",
                per_head.len(),
                self.heads,
            )?;
        }
        let [least, most] = self.step_limit;
        ensure(
            least.is_finite() && least <= most,
            "a Mamba mixer's step limits must be in order",
        )
    }

    /// The state, and the convolution's past inputs.
    fn state_bytes(&self) -> usize {
        (self.inner() * self.state_size + self.channels() * (self.taps() - 1)) * size_of::<f32>()
    }

    fn demand(&self, shape: BatchShape) -> Demand {
        let per_row = 5 * self.inner() * self.state_size + 2 * self.channels() * self.taps();
        Demand {
            bytes: shape.sequences as f64 * self.state_bytes() as f64,
            operations: shape.rows as f64 * per_row as f64,
        }
    }

    /// The taps; and the biases, the gain and the heads' vectors.
    fn gpu_constant_bytes(&self) -> usize {
        (self.channels() * self.taps() + 3 * self.input.weight.rows()) * size_of::<f32>()
    }

    /// The convolution's output.
    fn gpu_scratch_bytes(&self, rows: u64, _context: usize) -> u64 {
        rows * row_bytes(self.channels())
    }
}

/// The gated norm spans a group, so groups stay whole.
impl Divisible for Mamba {
    fn units(&self) -> usize {
        self.groups / runs_per_block(&self.output, self.inner() / self.groups)
    }

    fn cut(&self, units: Range<usize>) -> Self {
        let groups = scaled(&units, self.groups / self.units());
        let heads = scaled(&groups, self.heads / self.groups);
        let x = scaled(&heads, self.head_size);
        let b = shifted(&scaled(&groups, self.state_size), self.inner());
        let c = shifted(&b, self.groups * self.state_size);
        let channels = [x.clone(), b, c];

        let mut inputs = vec![x.clone()];
        inputs.extend(channels.iter().map(|run| shifted(run, self.inner())));
        inputs.push(shifted(&heads, self.inner() + self.channels()));
        Self {
            input: self.input.gather_rows(&inputs),
            convolution: self.convolution.gather_rows(&channels),
            heads: heads.len(),
            groups: groups.len(),
            step_bias: self.step_bias[heads.clone()].to_vec(),
            decay: self.decay[heads.clone()].to_vec(),
            skip: self.skip[heads].to_vec(),
            gated_norm: Norm {
                gain: self.gated_norm.gain[x.clone()].to_vec(),
                ..self.gated_norm
            },
            output: self.output.weight.slice_columns(x).into(),
            ..self.clone()
        }
    }
}
