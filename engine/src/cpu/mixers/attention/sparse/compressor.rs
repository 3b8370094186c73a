//! Pooling tokens into entries. [`Compressor`] has the equations.

use super::{super::rope::Turn, rows::RowCache};
use crate::{
    cpu::{
        matmul::Product,
        mixers::recent::{Place, Recent, Timeline, places},
        norm::normalize,
        simd::{Isa, LINE},
        tasks::{Team, reuse},
    },
    model::{Batch, Compressor, LayerNorm},
};

pub(super) struct CpuCompressor {
    /// Each token's values and then its gates, with their norm and bias.
    tokens: Recent<f32>,
    pub entries: RowCache,
}

#[derive(Default)]
pub(super) struct Buffers {
    tokens: Vec<f32>,
    entries: Vec<f32>,
}

impl CpuCompressor {
    pub(super) fn new(block: &Compressor) -> Self {
        Self {
            tokens: Recent::new(block.reach() - 1, token_width(block)),
            entries: RowCache::new(block.size().div_ceil(LINE), block.ratio),
        }
    }

    /// Stores the entries that `batch` completes. `projected` starts with the block's projections.
    pub(super) fn advance(
        &mut self,
        block: &Compressor,
        team: &mut Team,
        batch: &Batch,
        projected: &Product,
        buffers: &mut Buffers,
    ) {
        let (width, size, mut places) = (token_width(block), block.size(), places(batch));
        let tokens = reuse(&mut buffers.tokens, places.len() * width);
        team.for_each_row(tokens, width, |row, token, worker| {
            let (values, gates) = token.split_at_mut(block.values.weight.rows());
            projected.copy_row(0, row, values);
            if let Some(norm) = &block.token_norm {
                normalize_layer(worker.core.isa, values, norm);
            }
            if block.gates.is_some() {
                projected.copy_row(1, row, gates);
                let bias = &block.position_bias[places[row].position % block.ratio * gates.len()..];
                gates
                    .iter_mut()
                    .zip(bias)
                    .for_each(|(it, bias)| *it += bias);
            }
        });

        places.retain(|place| (place.position + 1).is_multiple_of(block.ratio));
        let entries = reuse(&mut buffers.entries, places.len() * size);
        self.tokens.advance(batch, tokens, |tokens| {
            team.for_each_row(entries, size, |index, entry, worker| {
                pool(block, &tokens, places[index], entry);
                if let Some(norm) = &block.norm {
                    normalize(worker.core.isa, entry, &norm.gain, norm.epsilon);
                }
                if let Some(rotary) = &block.rotary {
                    Turn::new(rotary, places[index].position + 1 - block.ratio).apply(entry);
                }
            });
        });
        for (last, entry) in places.iter().zip(entries.chunks(size)) {
            let table = &batch.spans[last.span].pages;
            self.entries
                .store(table, last.position / block.ratio, &[entry]);
        }
    }
}

fn token_width(block: &Compressor) -> usize {
    block.projections().len() * block.values.weight.rows()
}

fn normalize_layer(isa: Isa, values: &mut [f32], LayerNorm { norm, bias }: &LayerNorm) {
    let mean = values.iter().sum::<f32>() / values.len() as f32;
    values.iter_mut().for_each(|it| *it -= mean);
    normalize(isa, values, &norm.gain, norm.epsilon);
    values
        .iter_mut()
        .zip(bias)
        .for_each(|(it, bias)| *it += bias);
}

/// The weighted mean of the tokens up to `last`.
fn pool(block: &Compressor, tokens: &Timeline<f32>, last: Place, entry: &mut [f32]) {
    let (end, width) = (last.position + 1, block.values.weight.rows());
    let half_of = |position: usize| {
        let is_second = block.overlaps && position >= end - block.ratio;
        &tokens.at(last.span, position)[usize::from(is_second) * entry.len()..]
    };
    let tokens = Vec::from_iter((end.saturating_sub(block.reach())..end).map(half_of));
    for (index, pooled) in entry.iter_mut().enumerate() {
        let gate = |token: &[f32]| block.gates.as_ref().map_or(0.0, |_| token[width + index]);
        let largest = tokens.iter().map(|it| gate(it)).fold(f32::MIN, f32::max);
        let (mut sum, mut total) = (0.0, 0.0);
        for token in &tokens {
            let weight = (gate(token) - largest).exp();
            (sum, total) = (sum + weight * token[index], total + weight);
        }
        *pooled = sum / total;
    }
}
