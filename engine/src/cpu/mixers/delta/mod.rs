//! The gated delta rule, between its projections. [`DeltaRule`] has the equations.

mod chunk;

use chunk::Head;

use super::{
    pass::{CpuMixer, MixerPass},
    recurrent::{Columns, Convolution, States, silu, softplus},
};
use crate::{
    cpu::{
        activation::{gate, logistic},
        matmul::{Input, Packed, Product, pack_each},
        norm::normalize,
        simd::{Isa, LINE, Line},
        tasks::{Team, reuse, take},
    },
    error::Result,
    model::{Batch, DeltaRule, MixerKind},
};

/// A smaller decay counts as zero. Products of such would be subnormal, which is slow.
const LEAST_KEPT: f32 = 1e-7;

pub(super) struct CpuDeltaRule {
    block: DeltaRule,
    convolution: Convolution,
    /// The two matrices, or none.
    low_rank: Vec<Packed>,
    /// For every 32 values of a head, one line for each value of its key.
    states: States<Line>,
}

#[derive(Default)]
struct Buffers {
    /// Each row's `q`, `k` and `v`, before and after the convolution.
    projected: Vec<f32>,
    convolved: Vec<f32>,
    /// For each row, each head's `sigmoid(b)` and then the factors by which the states decay.
    rates: Vec<f32>,
    /// For each span, head and row, `q S` in whole lines.
    scanned: Vec<Line>,
}

/// The input and the output of the low-rank matrices.
#[derive(Default)]
struct LowRank {
    input: Vec<f32>,
    product: Product,
}

impl CpuDeltaRule {
    pub(super) fn load(block: &DeltaRule) -> Result<Self> {
        let convolution = Convolution::load(&block.convolution)?;
        let states = States::new(block.heads * block.head_size.div_ceil(LINE) * block.key_size);
        let low_rank = block.low_rank.as_ref().map(|both| pack_each(both, 2));
        let mut block = block.clone();
        block.forget_weights();
        Ok(Self {
            block,
            convolution,
            low_rank: low_rank.transpose()?.unwrap_or_default(),
            states,
        })
    }

    /// Brings a row's queries and keys to their lengths.
    fn normalize_keys(&self, team: &mut Team, convolved: &mut [f32]) {
        let (block, size) = (&self.block, self.block.key_size as f32);
        let gains = [size.recip(), size.sqrt().recip()].map(|gain| vec![gain; block.key_size]);
        team.for_each_row(convolved, block.channels(), |_, row, worker| {
            for (heads, gain) in row.chunks_mut(block.key_width()).zip(&gains) {
                for head in heads.chunks_mut(block.key_size) {
                    normalize(
                        worker.core.isa,
                        head,
                        gain,
                        DeltaRule::LENGTH_EPSILON / size,
                    );
                }
            }
        });
    }

    /// Turns a row's `b` and `a` into the factors that the scan uses.
    fn activate_rates(&self, rates: &mut [f32]) {
        let (strengths, decays) = rates.split_at_mut(self.block.heads);
        for b in strengths {
            *b = logistic(*b);
        }
        for ((a, bias), decay) in decays
            .iter_mut()
            .zip(&self.block.step_bias)
            .zip(&self.block.decay)
        {
            let kept = match self.block.decay_floor {
                Some(floor) => (floor * logistic(-decay * (*a + bias))).exp(),
                None => (decay * softplus(*a + bias)).exp(),
            };
            *a = if kept < LEAST_KEPT { 0.0 } else { kept };
        }
    }

    /// One task for each span and head.
    fn scan(&mut self, team: &mut Team, batch: &Batch, buffers: &mut Buffers) {
        let (block, strips) = (&self.block, self.block.head_size.div_ceil(LINE));
        let Buffers {
            convolved,
            rates,
            scanned,
            ..
        } = buffers;
        let mut scanned = reuse(scanned, batch.rows() * block.heads * strips);
        self.states.update(batch, |states| {
            let mut tasks = Vec::new();
            for (state, rows) in states.iter_mut().zip(batch.span_rows()) {
                for (index, state) in state.chunks_mut(strips * block.key_size).enumerate() {
                    let head = Head {
                        block,
                        index,
                        convolved,
                        rates,
                    };
                    tasks.push((
                        head,
                        rows.clone(),
                        state,
                        take(&mut scanned, rows.len() * strips),
                    ));
                }
            }
            team.for_each(tasks.into_iter(), |(head, rows, state, out), worker| {
                head.scan(&worker.core, rows, state, out);
            });
        });
    }

    /// Multiplies one head's gate by its normalised result.
    fn gate(&self, isa: Isa, scanned: &[Line], spare: &mut Vec<Line>, gate: &mut [f32]) {
        let (norm, lines) = (&self.block.gated_norm, reuse(spare, scanned.len()));
        lines.copy_from_slice(scanned);
        let values = &mut bytemuck::cast_slice_mut(lines)[..gate.len()];
        normalize(isa, values, &norm.gain, norm.epsilon);
        gate.iter_mut()
            .zip(values)
            .for_each(|(gate, value)| *gate *= *value);
    }
}

impl CpuMixer for CpuDeltaRule {
    fn mix(&mut self, step: MixerPass<'_>, out: &mut [f32]) {
        let MixerPass {
            batch,
            team,
            projected: product,
            ..
        } = step;
        let (count, channels) = (batch.rows(), self.block.channels());
        let (buffers, low): &mut (Buffers, LowRank) = step.device_scratch.get();
        let (inputs, key_width) = (self.block.inputs().len(), self.block.key_width());
        let rows = reuse(&mut buffers.projected, count * channels);
        team.for_each_row(rows, channels, |row, to, _| {
            (0..inputs)
                .for_each(|input| product.copy_row(input, row, &mut to[input * key_width..]));
        });
        let convolved = reuse(&mut buffers.convolved, count * channels);
        let input = Columns {
            rows,
            stride: channels,
            first: 0,
        };
        self.convolution.apply(team, batch, input, convolved);
        self.normalize_keys(team, convolved);

        let (mut gates, mut gate_matrix) = (product, inputs);
        if let Some(both) = &self.block.low_rank {
            let rank = both.weight.columns();
            let input = reuse(&mut low.input, count * 2 * rank);
            team.for_each_row(input, 2 * rank, |row, to, _| {
                product.copy_row(inputs, row, to)
            });
            (low.product).compute_each(team, &self.low_rank, Input::new(input, rank));
            (gates, gate_matrix) = (&low.product, 0);
        }
        let width = self.block.heads + self.block.decay.len();
        team.for_each_row(
            reuse(&mut buffers.rates, count * width),
            width,
            |row, rates, _| {
                product.copy_row(inputs + 1, row, rates);
                if !self.low_rank.is_empty() {
                    gates.copy_row(1, row, &mut rates[self.block.heads..]);
                }
                self.activate_rates(rates);
            },
        );
        self.scan(team, batch, buffers);

        let DeltaRule {
            heads, head_size, ..
        } = self.block;
        let (spans, strips) = (batch.span_rows(), head_size.div_ceil(LINE));
        team.for_each_row(out, heads * head_size, |row, out, worker| {
            if self.block.sigmoid_gate {
                out.fill(1.0);
                gate(worker.core.isa, gates.row(gate_matrix, row), out);
            } else {
                gates.copy_row(gate_matrix, row, out);
                silu(worker.core.isa, out);
            }
            let span = &spans[spans.partition_point(|rows| rows.end <= row)];
            for (head, gate) in out.chunks_mut(head_size).enumerate() {
                let place = span.start * heads + head * span.len() + row - span.start;
                let scanned = &buffers.scanned[place * strips..][..strips];
                self.gate(worker.core.isa, scanned, &mut worker.lines, gate);
            }
        });
    }
}
