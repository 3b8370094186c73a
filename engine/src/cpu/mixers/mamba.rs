//! The Mamba-2 mixer, between its projections. [`Mamba`] has the equations.

use super::{
    pass::{CpuMixer, MixerPass},
    recurrent::{Columns, Convolution, States, silu, softplus},
};
use crate::{
    cpu::{
        norm::normalize,
        simd::{LINE, Line, MAX_VECTORS, Simd, vectorized},
        tasks::{Team, reuse},
    },
    error::Result,
    model::{Mamba, MixerKind},
};

pub(super) struct CpuMamba {
    block: Mamba,
    convolution: Convolution,
    /// For every 32 values of a head, one line for each value of `B`.
    states: States<Line>,
}

#[derive(Default)]
struct Buffers {
    /// Each row's `z`, `xBC` and `dt`.
    projected: Vec<f32>,
    /// Each row's `x`, `B` and `C`.
    convolved: Vec<f32>,
    /// A slab of `y`, whose heads are padded to whole lines.
    scanned: Vec<Line>,
}

impl CpuMamba {
    pub(super) fn load(block: &Mamba) -> Result<Self> {
        let convolution = Convolution::load(&block.convolution)?;
        let states = States::new(strips(block) * block.state_size);
        let mut block = block.clone();
        block.forget_weights();
        Ok(Self {
            block,
            convolution,
            states,
        })
    }
}

/// The lines in one row of `y`.
fn strips(block: &Mamba) -> usize {
    block.heads * block.head_size.div_ceil(LINE)
}

impl CpuMixer for CpuMamba {
    fn mix(&mut self, step: MixerPass<'_>, out: &mut [f32]) {
        let MixerPass {
            batch,
            team,
            projected: product,
            ..
        } = step;
        let (block, buffers) = (&self.block, step.device_scratch.get::<Buffers>());
        let (inner, channels, width) = (block.inner(), block.channels(), block.input.weight.rows());
        let projected = reuse(&mut buffers.projected, batch.rows() * width);
        team.for_each_row(projected, width, |row, to, _| product.copy_row(0, row, to));
        let convolved = reuse(&mut buffers.convolved, batch.rows() * channels);
        let input = Columns {
            rows: projected,
            stride: width,
            first: inner,
        };
        self.convolution.apply(team, batch, input, convolved);

        self.states.update(batch, |states| {
            for (state, rows) in states.iter_mut().zip(batch.span_rows()) {
                let projected = &projected[rows.start * width..rows.end * width];
                let pass = Pass {
                    block,
                    projected,
                    inner,
                    channels,
                    width,
                };
                let scanned = reuse(&mut buffers.scanned, rows.len() * strips(block));
                pass.scan(team, &convolved[rows.start * channels..], state, scanned);
                pass.gate(
                    team,
                    scanned,
                    &mut out[rows.start * inner..rows.end * inner],
                );
            }
        });
    }
}

/// One span on its way through a block.
struct Pass<'a> {
    block: &'a Mamba,
    projected: &'a [f32],
    inner: usize,
    channels: usize,
    width: usize,
}

impl Pass<'_> {
    fn rows(&self) -> usize {
        self.projected.len() / self.width
    }

    fn scan(&self, team: &mut Team, convolved: &[f32], state: &mut [Line], out: &mut [Line]) {
        let Mamba {
            heads,
            head_size,
            groups,
            state_size,
            step_limit,
            ..
        } = *self.block;
        let strips = head_size.div_ceil(LINE);
        let tasks = state
            .chunks_mut(state_size)
            .zip(out.chunks_mut(self.rows()))
            .enumerate();
        team.for_each(tasks, |(task, (state, out)), worker| {
            let (head, start) = (task / strips, task % strips * LINE);
            let b_start = self.inner + head / (heads / groups) * state_size;
            let rows = convolved
                .chunks(self.channels)
                .zip(self.projected.chunks(self.width));
            for ((row, projected), y) in rows.zip(out) {
                let step =
                    projected[self.inner + self.channels + head] + self.block.step_bias[head];
                let step = softplus(step).max(step_limit[0]).min(step_limit[1]);
                let x = Line::padded(&row[head * head_size..][start..head_size]);
                let [b, c] = [0, groups * state_size].map(|c| &row[b_start + c..][..state_size]);
                let decay = (step * self.block.decay[head]).exp();
                vectorized!(worker.core.isa, |simd| {
                    *y = advance(simd, state, [decay, step], &x, [b, c]);
                    y.add_scaled(simd, self.block.skip[head], &x);
                });
            }
            worker.core.progress.tick();
        });
    }

    fn gate(&self, team: &mut Team, scanned: &[Line], out: &mut [f32]) {
        let Mamba {
            head_size,
            groups,
            ref gated_norm,
            ..
        } = *self.block;
        team.for_each_row(out, self.inner, |row, out, worker| {
            out.copy_from_slice(&self.projected[row * self.width..][..self.inner]);
            silu(worker.core.isa, out);
            let runs = out
                .chunks_mut(head_size)
                .flat_map(|head| head.chunks_mut(LINE));
            for (run, y) in runs.zip(scanned[row..].iter().step_by(self.rows())) {
                run.iter_mut().zip(y.iter()).for_each(|(out, y)| *out *= y);
            }
            let size = self.inner / groups;
            for (group, gain) in out.chunks_mut(size).zip(gated_norm.gain.chunks(size)) {
                normalize(worker.core.isa, group, gain, gated_norm.epsilon);
            }
        });
    }
}

/// Takes one token into the state, and returns the state times `c`.
#[inline(always)]
fn advance<S: Simd>(
    simd: S,
    state: &mut [Line],
    [decay, step]: [f32; 2],
    x: &Line,
    [b, c]: [&[f32]; 2],
) -> Line {
    let mut sums = [simd.splat(0.0); MAX_VECTORS];
    for ((line, b), c) in state.iter_mut().zip(b).zip(c) {
        for v in 0..S::VECTORS {
            let kept = simd.mul(line.get(simd, v), simd.splat(decay));
            let new = simd.mul_add(x.get(simd, v), simd.splat(step * b), kept);
            line.set(simd, v, new);
            sums[v] = simd.mul_add(new, simd.splat(*c), sums[v]);
        }
    }
    let mut y = Line::ZERO;
    for v in 0..S::VECTORS {
        y.set(simd, v, sums[v]);
    }
    y
}
