//! What the recurrent mixers share: a causal convolution, and the states of sequences.

use std::collections::HashMap;

use crate::{
    cpu::{
        simd::{Isa, LINE, Line, Simd, sigmoid, vectorized},
        tasks::Team,
    },
    error::Result,
    model::{Batch, Span},
    weights::Linear,
};

/// What each sequence carries from step to step, by its slot.
pub(super) struct States<T> {
    length: usize,
    slots: HashMap<u32, Vec<T>>,
}

impl<T: Clone + Default> States<T> {
    pub(super) fn new(length: usize) -> Self {
        Self {
            length,
            slots: HashMap::new(),
        }
    }

    /// Calls `update` with the state of each span, which is zero where a sequence starts.
    pub(super) fn update(&mut self, batch: &Batch, update: impl FnOnce(&mut [Vec<T>])) {
        let take = |span: &Span| {
            let mut state = self.slots.remove(&span.state).unwrap_or_default();
            if let Some(saved) = span.resume.and_then(|slot| self.slots.get(&slot)) {
                state.clone_from(saved);
            }
            if span.start == 0 {
                state.clear();
            }
            state.resize(self.length, T::default());
            state
        };
        let mut states: Vec<_> = batch.spans.iter().map(take).collect();
        update(&mut states);
        self.slots
            .extend(batch.spans.iter().map(|span| span.state).zip(states));
    }
}

/// Each channel's weighted sum of its last few inputs, followed by SiLU.
pub(super) struct Convolution {
    /// One row of channels for each tap.
    taps: Vec<f32>,
    bias: Vec<f32>,
    /// The inputs before a step, the oldest first.
    pasts: States<f32>,
}

/// The convolution's input: a run of columns in each of a step's rows.
#[derive(Clone, Copy)]
pub(super) struct Columns<'a> {
    pub rows: &'a [f32],
    pub stride: usize,
    pub first: usize,
}

impl Convolution {
    pub(super) fn load(linear: &Linear) -> Result<Self> {
        let (channels, length) = (linear.weight.rows(), linear.weight.columns());
        let values = linear.weight.to_values()?;
        let taps = (0..length).flat_map(|tap| values[tap..].iter().step_by(length).copied());
        Ok(Self {
            taps: taps.collect(),
            bias: linear.bias.clone().unwrap_or_else(|| vec![0.0; channels]),
            pasts: States::new((length - 1) * channels),
        })
    }

    pub(super) fn apply(
        &mut self,
        team: &mut Team,
        batch: &Batch,
        input: Columns,
        out: &mut [f32],
    ) {
        let Self { taps, bias, pasts } = self;
        let (channels, spans) = (bias.len(), batch.span_rows());
        let earlier = taps.len() / channels - 1;
        let input = |row: usize| &input.rows[row * input.stride + input.first..][..channels];
        pasts.update(batch, |pasts| {
            team.for_each_row(out, channels, |row, out, worker| {
                let span = spans.partition_point(|rows| rows.end <= row);
                let first = spans[span].start;
                out.copy_from_slice(bias);
                for (time, taps) in (row - first..).zip(taps.chunks(channels)) {
                    let x = match time.checked_sub(earlier) {
                        Some(row) => input(first + row),
                        None => &pasts[span][time * channels..],
                    };
                    add_products(worker.core.isa, out, taps, x);
                }
                silu(worker.core.isa, out);
            });
            for (past, rows) in pasts.iter_mut().zip(&spans) {
                let fresh = rows.len().min(earlier);
                past.drain(..fresh * channels);
                (rows.end - fresh..rows.end).for_each(|row| past.extend_from_slice(input(row)));
            }
        });
    }
}

pub(super) fn add_products(isa: Isa, sums: &mut [f32], a: &[f32], b: &[f32]) {
    vectorized!(
        isa,
        |_| for ((sum, a), b) in sums.iter_mut().zip(a).zip(b) {
            *sum += a * b;
        }
    );
}

pub(in crate::cpu) fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

pub(super) fn silu(isa: Isa, values: &mut [f32]) {
    #[inline(always)]
    fn of_line<S: Simd>(simd: S, mut line: Line) -> Line {
        for v in 0..S::VECTORS {
            line.set(
                simd,
                v,
                simd.mul(line.get(simd, v), sigmoid(simd, line.get(simd, v))),
            );
        }
        line
    }
    vectorized!(isa, |simd| for run in values.chunks_mut(LINE) {
        of_line(simd, Line::padded(run)).copy_to(run);
    });
}
