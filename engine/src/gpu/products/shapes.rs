//! Which kernel a product takes, and how its work is cut into workgroups.

use super::bank::BAND;
use crate::{
    device::DataflowPolicy,
    gpu::{
        driver::Abilities,
        kernels::{Formats, Kernel, THREADS, Variant, WARP},
    },
};

/// Threads that the largest GPUs keep in flight.
const FULL: usize = 170_000;

/// Lanes that make a workgroup of the largest subgroup.
const LEAST_LANES: usize = 8;

/// Streaming decodes a matrix again for each row, and is never chosen for more rows than this.
const MAX_STREAMED: usize = 32;

fn streamed_if(cheaper: bool, tokens: usize) -> DataflowPolicy {
    if tokens == 1 || (cheaper && tokens <= MAX_STREAMED) {
        DataflowPolicy::OutputStationary
    } else {
        DataflowPolicy::WeightStationary
    }
}

/// The kernel for `tokens` rows of `outputs` values, each from `inputs` values.
pub(super) fn dense_dataflow(
    abilities: &Abilities,
    tokens: usize,
    outputs: usize,
    inputs: usize,
) -> DataflowPolicy {
    /// Weights that are streamed in the time that `mma_product.wgsl` and its input take at least.
    const BREAK_EVEN: usize = 36_000_000;

    // Other tiles leave most of a GPU idle if they are few, since each goes along its whole rows.
    let cheaper = match abilities.mma {
        true => tokens * outputs * inputs <= BREAK_EVEN,
        false => tokens * outputs <= FULL / 3,
    };
    streamed_if(cheaper, tokens)
}

/// The kernel for `tokens` rows with `slots` routes to `experts` experts of `weights` values each.
pub(super) fn grouped_dataflow(
    abilities: &Abilities,
    tokens: usize,
    slots: usize,
    experts: usize,
    weights: usize,
) -> DataflowPolicy {
    /// Weights that are streamed in the time of the tiled product's further dispatches.
    const BREAK_EVEN: f64 = 130e6;

    let (slots, experts) = (slots as f64, experts as f64);
    let reached = experts * (1.0 - (1.0 - 1.0 / experts).powf(slots));
    // With `mma`, tiles also pass each weight half as fast again.
    let streamed = if abilities.mma { 1.5 * slots } else { slots };
    streamed_if((streamed - reached) * weights as f64 <= BREAK_EVEN, tokens)
}

/// A workgroup of `stream.wgsl`.
pub(super) struct Stream {
    threads: usize,
    lines: usize,
    /// Outputs that it computes.
    pub rows: usize,
}

impl Stream {
    /// For `outputs` sums over `chunks` chunks each, of one line or, if `gated`, two.
    pub(super) fn new(abilities: &Abilities, outputs: usize, chunks: usize, gated: bool) -> Self {
        // A second output saves loading the input again, but only a head has enough to spare.
        let rows = if outputs * LEAST_LANES >= 4 * FULL {
            2
        } else {
            1
        };
        let most = (1 << abilities.threads.min(512).ilog2()) / BAND;
        let filling = 1 << (FULL * rows / outputs).max(1).ilog2();
        let lanes = chunks
            .next_power_of_two()
            .min(filling)
            .clamp(LEAST_LANES, most);
        Self {
            threads: lanes * BAND,
            lines: rows << usize::from(gated),
            rows: rows * BAND,
        }
    }

    pub(super) fn of(&self, kernel: Kernel, normed: bool) -> Variant {
        kernel
            .of(self.threads)
            .with("LINES", self.lines)
            .flag("NORMED", normed)
    }
}

/// The size of a product for several rows.
#[derive(Clone, Copy)]
pub(super) struct Extent {
    /// Rows on a typical matrix.
    pub tokens: usize,
    pub matrices: usize,
    /// Of each matrix.
    pub lines: usize,
}

impl Extent {
    /// Warps that it keeps busy if each has `tokens` rows and `lines` lines.
    fn warps(self, tokens: usize, lines: usize) -> usize {
        self.matrices * self.tokens.div_ceil(tokens) * self.lines.div_ceil(lines)
    }

    /// The rows that a workgroup takes: as many as still leave enough workgroups.
    pub(super) fn tile_tokens(self, abilities: &Abilities) -> usize {
        let narrowest = if abilities.mma { 8 } else { 16 };
        let widest = if abilities.mma || abilities.cooperative_subgroup.is_some() {
            64
        } else {
            32
        };
        let mut width = self.tokens.next_power_of_two().clamp(narrowest, widest);
        while width > 16 && self.warps(width, WARP) * WARP < FULL / 11 {
            width /= 2;
        }
        width
    }
}

/// What the kernel of a [`Tile`] multiplies.
#[derive(Clone, Copy)]
pub(super) struct Weights {
    pub formats: Formats,
    /// In a line.
    pub chunks: usize,
    pub gated: bool,
    pub of_experts: bool,
    /// Whether the results are added to the output.
    pub accumulates: bool,
}

/// A workgroup of `tile.wgsl` or `mma_product.wgsl`.
pub(super) struct Tile {
    pub variant: Variant,
    /// Outputs of one token that it computes. They divide [`Tile::WIDEST`].
    pub columns: usize,
}

impl Tile {
    pub(super) const WIDEST: usize = 128;

    /// `tokens` is a result of [`Extent::tile_tokens`].
    pub(super) fn new(
        abilities: &Abilities,
        extent: Extent,
        tokens: usize,
        weights: Weights,
    ) -> Self {
        let Self { variant, columns } = match abilities.mma {
            true => Self::in_registers(extent, tokens, weights),
            false => Self::in_workgroup_memory(abilities, tokens, weights),
        };
        Self {
            variant: (variant.with("TOKENS", tokens).flag("GATED", weights.gated))
                .reading(weights.formats),
            columns: columns >> usize::from(weights.gated),
        }
    }

    fn in_workgroup_memory(abilities: &Abilities, tokens: usize, weights: Weights) -> Self {
        let kernel = if weights.of_experts {
            Kernel::TileExperts
        } else {
            Kernel::TileDense
        };
        let (depth, fragments) = match abilities.cooperative_subgroup {
            Some(subgroup) => (2, subgroup as usize / 16),
            None => (1, 0),
        };
        let variant = (kernel.of(THREADS).with("DEPTH", depth))
            .with("LOADS", (tokens * depth * 4).div_ceil(THREADS))
            .with("ROUNDS", tokens / 16)
            .with("FRAGMENTS", fragments);
        Self {
            variant,
            columns: THREADS,
        }
    }

    fn in_registers(extent: Extent, tokens: usize, weights: Weights) -> Self {
        let kernel = if weights.of_experts {
            Kernel::MmaExperts
        } else {
            Kernel::MmaDense
        };
        let (is_wide, strides) = (tokens >= 32, weights.chunks.div_ceil(8));
        // More lines share the input, if there are registers for them.
        let lines = if is_wide && weights.formats.are_compact() {
            4
        } else {
            2
        };
        let filling = FULL / 4 / WARP / extent.warps(tokens, lines * BAND);
        let splits = if is_wide {
            1
        } else {
            1 << filling.min(strides).clamp(1, 8).ilog2()
        };
        let (threads, staged) = (THREADS.max(splits * WARP), splits == 1);
        let variant = (kernel.of(threads).flag("STAGED", staged))
            .flag("PAIRED", weights.formats.pair_chunks())
            .with("SPLITS", splits)
            .flag("ONCE", !staged && splits >= strides)
            .flag("ACCUMULATES", weights.accumulates)
            .with("LINES", lines)
            .with("PAIRS", lines / 2)
            .with("EIGHTS", tokens / 8)
            .with(
                "LOADS",
                if staged {
                    tokens * 16 / threads
                } else {
                    tokens / 2
                },
            );
        Self {
            variant,
            columns: threads / WARP / splits * lines * BAND,
        }
    }
}

#[cfg(all(test, target_os = "linux"))]
#[test]
fn cooperative_tiles_are_valid() {
    let formats = [crate::Format::Q6_K, crate::Format::BF16]
        .into_iter()
        .collect();
    for (subgroup, tokens) in [(32, 16), (32, 64), (64, 32), (64, 64)] {
        let abilities = crate::gpu::tests::cooperative(subgroup);
        let extent = Extent {
            tokens,
            matrices: 128,
            lines: 4096,
        };
        assert_eq!(extent.tile_tokens(&abilities), tokens);
        for of_experts in [false, true] {
            let weights = Weights {
                formats,
                chunks: 64,
                gated: of_experts,
                of_experts,
                accumulates: false,
            };
            let tile = Tile::new(&abilities, extent, tokens, weights);
            tile.variant
                .with("WHICH", 1)
                .flag("BY_HEADS", true)
                .validate(&abilities);
        }
    }
}
