//! An n-gram embedding, after its projections. [`NgramEmbedding`] has the equations.

use super::{
    pass::{CpuMixer, MixerPass},
    recent::{Place, Recent, places},
    recurrent::{add_products, silu},
};
use crate::{
    cpu::{
        activation::logistic,
        norm::normalize_runs,
        simd::{Isa, LINE},
        tasks::reuse,
    },
    model::{MixerKind, NgramEmbedding},
};

pub(super) struct CpuNgramEmbedding {
    block: NgramEmbedding,
    /// The convolution's inputs.
    recent: Recent<f32>,
}

/// Each row's `v`.
#[derive(Default)]
struct Gated(Vec<f32>);

impl CpuNgramEmbedding {
    pub(super) fn new(block: &NgramEmbedding) -> Self {
        let mut block = block.clone();
        block.forget_weights();
        let recent = Recent::new(block.past(), block.width());
        Self { block, recent }
    }

    /// Turns a row's `keys` into `v`.
    fn gate(&self, isa: Isa, keys: &mut [f32], value: &[f32], streams: &mut [f32]) {
        let hidden = value.len();
        normalize_runs(isa, keys, hidden, &self.block.key_norm);
        normalize_runs(isa, streams, hidden, &self.block.stream_norm);
        for (key, stream) in keys.chunks_mut(hidden).zip(streams.chunks(hidden)) {
            let products = key.iter().zip(stream).map(|(key, stream)| key * stream);
            let agreement = products.sum::<f32>() / (hidden as f32).sqrt();
            let root = agreement.abs().max(NgramEmbedding::LEAST_AGREEMENT).sqrt();
            let gate = logistic(root.copysign(agreement));
            key.iter_mut().zip(value).for_each(|(v, x)| *v = gate * x);
        }
    }
}

impl CpuMixer for CpuNgramEmbedding {
    fn mix(&mut self, step: MixerPass<'_>, _: &mut [f32]) {
        let MixerPass { batch, team, .. } = step;
        let streams = step.streams.expect("a checked layer has them").values_mut();
        let (width, hidden) = (self.block.width(), self.block.value.weight.rows());
        let gated = reuse(&mut step.device_scratch.get::<Gated>().0, streams.len());
        team.for_each_row(gated, width, |row, gated, worker| {
            let spare = reuse(&mut worker.lines, (hidden + width).div_ceil(LINE));
            let (value, own) =
                bytemuck::cast_slice_mut(spare)[..hidden + width].split_at_mut(hidden);
            step.projected.copy_row(0, row, gated);
            step.projected.copy_row(1, row, value);
            own.copy_from_slice(&streams[row * width..][..width]);
            self.gate(worker.core.isa, gated, value, own);
        });
        streams.iter_mut().zip(&*gated).for_each(|(s, v)| *s += v);

        let (block, places) = (&self.block, places(batch));
        team.for_each_row(gated, width, |_, gated, worker| {
            normalize_runs(worker.core.isa, gated, hidden, &block.convolution_norm);
        });
        self.recent.advance(batch, gated, |inputs| {
            team.for_each_row(streams, width, |row, streams, worker| {
                let Place { span, position } = places[row];
                let sums = reuse(&mut worker.lines, width.div_ceil(LINE));
                let sums: &mut [f32] = &mut bytemuck::cast_slice_mut(sums)[..width];
                sums.fill(0.0);
                let earlier = (0..=position).rev().step_by(block.dilation);
                for (taps, position) in block.taps.chunks_exact(width).rev().zip(earlier) {
                    add_products(worker.core.isa, sums, taps, inputs.at(span, position));
                }
                silu(worker.core.isa, sums);
                streams.iter_mut().zip(sums).for_each(|(s, x)| *s += *x);
            });
        });
    }
}
