//! The gated delta rule: linear attention that overwrites what it knew about a key.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::kind::{Divisible, MAX_TAPS, MixerKind, check_sizes, runs_per_block, scaled, shifted};
use crate::{
    cost::{BatchShape, Demand},
    error::{Result, ensure, expect_size},
    footprint::{matrix_bytes, row_bytes},
    limits::MAX_HEADS,
    model::norm::Norm,
    weights::{Linear, Shape, shape_only},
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
    /// If given, `input` gives only `q`. A file may have the three in different formats.
    #[serde(with = "shape_only::optional")]
    pub key: Option<Linear>,
    #[serde(with = "shape_only::optional")]
    pub value: Option<Linear>,
    #[serde(with = "shape_only")]
    pub gate: Linear,
    #[serde(with = "shape_only")]
    pub rates: Linear,
    /// Two matrices of one size, one below the other, which give the gate and `a` from the two
    /// halves of what `gate` gives. `rates` then gives only `b`.
    #[serde(with = "shape_only::optional")]
    pub low_rank: Option<Linear>,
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
    /// If given, `S` is multiplied by `exp(floor * sigmoid(-decay * (a + step_bias)))` instead.
    pub decay_floor: Option<f32>,
    /// Whether the gate passes a sigmoid in place of SiLU.
    pub sigmoid_gate: bool,
    /// Over one head.
    pub gated_norm: Norm,
    #[serde(with = "shape_only")]
    pub output: Linear,
}

impl DeltaRule {
    pub(crate) const NAME: &str = "gated_delta_rule";

    /// Is added to the squared length of a query or a key.
    pub(crate) const LENGTH_EPSILON: f32 = 1e-6;

    /// Devices pad each matrix's outputs to a multiple of this, so only then do those of `q`, `k`
    /// and `v` lie together.
    pub(crate) const SPLIT_RUN: usize = 32;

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

    /// The matrices that give `q`, `k` and `v`.
    pub(crate) fn inputs(&self) -> Vec<&Linear> {
        let rest = self.key.iter().chain(&self.value);
        [&self.input].into_iter().chain(rest).collect()
    }

    fn check_inputs(&self, hidden: usize) -> Result<()> {
        let (key_width, inputs) = (self.key_width(), self.inputs());
        if let [input] = inputs[..] {
            return input.check("the input matrix", self.channels(), hidden);
        }
        ensure(
            inputs.len() == 3 && key_width.is_multiple_of(Self::SPLIT_RUN),
            "a delta rule's queries, keys and values can lie apart only in runs of 32",
        )?;
        let mut sizes = inputs.iter().zip([key_width, key_width, self.inner()]);
        sizes.try_for_each(|(input, rows)| input.check("an input matrix", rows, hidden))
    }

    fn check_gate_and_rates(&self, hidden: usize) -> Result<()> {
        let (mut gates, mut rates) = (self.inner(), self.heads + self.decay.len());
        if let Some(both) = &self.low_rank {
            let rank = both.weight.columns();
            ensure(
                self.decay.len() == gates && self.key_size == self.head_size,
                "low-rank decays need keys as long as values, and a decay for each",
            )?;
            both.check("the low-rank matrices", 2 * gates, rank)?;
            (gates, rates) = (2 * rank, self.heads);
        }
        self.gate.check("the gate matrix", gates, hidden)?;
        self.rates.check("the matrix of rates", rates, hidden)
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
        [self.inputs(), vec![&self.gate, &self.rates]].concat()
    }

    fn inner_products(&self) -> Vec<&Linear> {
        self.low_rank.iter().collect()
    }

    fn output(&self) -> Option<&Linear> {
        Some(&self.output)
    }

    fn linears_mut(&mut self) -> Vec<&mut Linear> {
        let Self {
            input,
            key,
            value,
            gate,
            rates,
            low_rank,
            convolution,
            output,
            ..
        } = self;
        let optional = [key, value, low_rank].into_iter().flatten();
        let always = [input, gate, rates, convolution, output].into_iter();
        always.chain(optional).collect()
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
        self.check_inputs(hidden)?;
        self.check_gate_and_rates(hidden)?;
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
        let scan = Demand {
            bytes: shape.sequences as f64 * self.state_bytes() as f64,
            operations: shape.rows as f64 * per_row as f64,
        };
        scan + self.inner_demand(shape.rows)
    }

    /// The convolution's taps and bias, the decays with their biases, the gain, and `low_rank`.
    fn gpu_constant_bytes(&self) -> usize {
        let convolution = self.channels() * (self.taps() + 1);
        let low_rank = self.low_rank.as_ref().map_or(0, |both| {
            let (shape, rows) = (both.weight.shape(), self.inner());
            2 * matrix_bytes(Shape { rows, ..shape }) as usize
        });
        (convolution + 2 * self.decay.len() + self.head_size) * size_of::<f32>() + low_rank
    }

    /// The convolution's output, and the input and output of `low_rank`.
    fn gpu_scratch_bytes(&self, rows: u64, _context: usize) -> u64 {
        let low_rank = self.low_rank.as_ref().map_or(0, |both| {
            2 * (row_bytes(both.weight.columns()) + row_bytes(self.inner())) + row_bytes(self.heads)
        });
        rows * (row_bytes(self.channels()) + low_rank)
    }
}

/// A key head stays with all the heads that read it.
impl Divisible for DeltaRule {
    fn units(&self) -> usize {
        let mut together = runs_per_block(&self.output, self.run * self.head_size);
        while self.key.is_some() && !(together * self.key_size).is_multiple_of(Self::SPLIT_RUN) {
            together *= 2;
        }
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
        let queries = scaled(&key_heads, self.key_size);
        let values = of_heads(self.head_size, 0);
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
        let both = [values.clone(), of_heads(self.head_size, self.inner())].concat();
        let (gate, rates) = match self.low_rank {
            Some(_) => (self.gate.clone(), of_heads(1, 0)),
            None => (self.gate.gather_rows(&values), rates),
        };
        Self {
            input: match self.key {
                Some(_) => self.input.slice_rows(queries.clone()),
                None => self.input.gather_rows(&channels),
            },
            key: self.key.as_ref().map(|it| it.slice_rows(queries)),
            value: self.value.as_ref().map(|it| it.gather_rows(&values)),
            gate,
            rates: self.rates.gather_rows(&rates),
            low_rank: self.low_rank.as_ref().map(|it| it.gather_rows(&both)),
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
