//! What a model needs of a GPU beside its experts and its head.

use super::footprint::*;
use crate::{
    grouped::{Expert, ExpertLayer},
    limits::{MAX_STEP_ROWS, PAGE_TOKENS},
    model::{Block, Model},
    sharding::Workload,
    weights::Shape,
};

/// The bytes that a GPU may use in all. What its methods return are upper bounds.
#[derive(Clone, Copy, Debug)]
pub struct GpuBudget(pub u64);

impl GpuBudget {
    /// What is left once the driver has had its part.
    pub fn usable(self) -> u64 {
        self.0 - overhead_bytes(self.0)
    }

    /// The decoder's weights, with so many pages of KV cache and recurrent states.
    pub fn decoder_bytes(model: &Model, pages: usize, states: usize) -> u64 {
        let block = |block: &Block| {
            let matrices = block
                .trunk_linears()
                .into_iter()
                .map(|it| matrix_bytes(it.weight.shape()));
            let own = match block {
                Block::Attention(it) => {
                    let head = it.head_size.next_multiple_of(16);
                    4 * it.kv_heads * head * PAGE_TOKENS * pages + 12 * it.heads * head
                }
                Block::Mamba(it) => {
                    let constants =
                        it.convolution.weight.shape().values() + 2 * it.input.weight.rows();
                    4 * (it.state_values() * states + constants)
                }
                Block::FeedForward(it) => {
                    let (experts, biased) = (it.experts.experts(), it.experts.biased);
                    let biases = usize::from(biased) * row_bytes(model.hidden()) as usize;
                    experts.len() * (biases + 4)
                        + usize::from(it.router.is_none()) * 8 * MAX_STEP_ROWS
                }
            };
            matrices.sum::<u64>() + own as u64 + 2 * row_bytes(model.hidden()) + 512
        };
        model.blocks.iter().map(block).sum()
    }

    /// The temporaries of steps of up to `rows` rows, with or without the decoder's own blocks.
    pub fn step_bytes(self, workload: &Workload, rows: usize, with_decoder: bool) -> u64 {
        let (rows, slab) = (rows as u64, temporary_bytes(self.0));
        let (mut hidden, mut width, mut routes, mut experts) = (0, 0, 0, 0);
        for (layer, per_row) in workload.layers() {
            hidden = hidden.max(row_bytes(layer.hidden()));
            width = layer
                .experts()
                .iter()
                .map(|it| row_bytes(it.width()))
                .fold(width, u64::max);
            routes = routes.max(*per_row as u64);
            experts = experts.max(layer.experts().len() as u64);
        }
        let in_slabs = |row: u64| (rows * row).min(slab.max(row));
        let vocabulary = workload
            .model()
            .map_or(0, |model| row_bytes(model.vocabulary()));
        let logits = in_slabs(vocabulary).min(vocabulary.max(LOGIT_BYTES as u64));
        let input = if with_decoder {
            rows * hidden
        } else {
            in_slabs(hidden)
        };
        let [projected, mixed, attended] = match workload.model() {
            Some(model) if with_decoder => decoder_temporaries(model, rows),
            _ => [0; 3],
        };
        let (between, stream) = (in_slabs(routes * width), u64::from(with_decoder) * input);
        let temporaries = [
            input,
            in_slabs(hidden).max(logits),
            input.max(mixed) / 2,
            between,
            between / 2,
            in_slabs(routes * hidden).max(attended),
            input / hidden.max(1) * (routes * 40 + 32) + 16 * experts + 1024,
            projected,
            mixed,
            // The normalised rows, and the residuals of two steps that are open at once.
            stream,
            stream,
            stream,
        ];
        let small = 8 * spare_bytes(rows * routes * 8, self.0);
        temporaries
            .iter()
            .map(|&bytes| bytes + spare_bytes(bytes, self.0))
            .sum::<u64>()
            + small
    }

    /// The buffers through which experts stream from RAM.
    pub fn streaming_bytes(self, workload: &Workload) -> u64 {
        let shapes = |expert: &Expert| -> Vec<Shape> {
            expert
                .linears()
                .map(|linear| linear.weight.shape())
                .collect()
        };
        let layer = |layer: &ExpertLayer| {
            let experts = layer
                .experts()
                .iter()
                .map(|expert| shapes(expert).into_iter());
            let bytes = Streaming::new(self.0, experts).map(|sizes| sizes.bytes());
            // Slices of the experts may be small enough where whole ones are not.
            bytes.map_or(Streaming::most_bytes(self.0), |bytes| {
                bytes + 3 * spare_bytes(bytes, self.0)
            })
        };
        workload
            .layers()
            .iter()
            .map(|(experts, _)| layer(experts))
            .max()
            .unwrap_or(0)
    }
}

/// The largest output of a block's first product, input of its last, and partial sums between.
fn decoder_temporaries(model: &Model, rows: u64) -> [u64; 3] {
    let block = |block: &Block| match block {
        Block::Attention(it) => {
            let projected = [&it.query, &it.key, &it.value].map(|it| row_bytes(it.weight.rows()));
            // A context is shared out only until a few thousand workgroups have some of it.
            let shares = (rows * (it.heads * model.context.div_ceil(128)) as u64).min(2048);
            let attended = shares * 4 * (it.head_size.next_multiple_of(16) + 2) as u64;
            [
                rows * projected.iter().sum::<u64>(),
                rows * projected[0],
                attended,
            ]
        }
        Block::Mamba(it) => {
            let widths = [
                it.input.weight.rows(),
                it.gated_norm.gain.len(),
                it.convolution.weight.rows(),
            ];
            widths.map(|width| rows * row_bytes(width))
        }
        Block::FeedForward(it) => [rows * row_bytes(it.experts.experts().len()), 0, 0],
    };
    let larger = |most: [u64; 3], next: [u64; 3]| [0, 1, 2].map(|i| most[i].max(next[i]));
    model.blocks.iter().map(block).fold([0; 3], larger)
}
