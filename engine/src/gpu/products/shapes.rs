//! Which kernel a product takes, and how its work is cut into workgroups.

use super::bank::BAND;
use crate::{
    device::DataflowPolicy,
    gpu::{
        driver::Abilities,
        kernels::{Kernel, THREADS, Variant},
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

/// The kernel for `tokens` rows of `outputs` values from one matrix. Few tiles leave most of a GPU
/// idle while each goes along its whole rows.
pub(super) fn dense_dataflow(tokens: usize, outputs: usize) -> DataflowPolicy {
    streamed_if(tokens * outputs <= FULL / 3, tokens)
}

/// The kernel for `tokens` rows with `slots` routes to `experts` experts of `weights` values each.
pub(super) fn grouped_dataflow(
    tokens: usize,
    slots: usize,
    experts: usize,
    weights: usize,
) -> DataflowPolicy {
    /// Weights that are streamed in the time of the tiled product's further dispatches.
    const BREAK_EVEN: f64 = 130e6;

    let (slots, experts) = (slots as f64, experts as f64);
    let reached = experts * (1.0 - (1.0 - 1.0 / experts).powf(slots));
    streamed_if((slots - reached) * weights as f64 <= BREAK_EVEN, tokens)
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

/// A workgroup of `tile.wgsl`.
#[derive(Clone, Copy)]
pub(super) struct Tile {
    pub tokens: usize,
    depth: usize,
    /// Subgroups in the workgroup, if they multiply cooperatively.
    subgroups: Option<usize>,
}

impl Tile {
    /// For about `tokens` rows on each of `matrices` matrices of `lines` rows.
    pub(super) fn new(abilities: &Abilities, tokens: usize, matrices: usize, lines: usize) -> Self {
        let subgroups = abilities
            .cooperative_subgroup
            .map(|size| THREADS / size as usize);
        let widest = if subgroups.is_some() { 64 } else { 32 };
        let mut width = tokens.next_power_of_two().clamp(16, widest);
        let workgroups = |width: usize| matrices * tokens.div_ceil(width) * lines.div_ceil(THREADS);
        while width > 16 && workgroups(width) * THREADS < FULL / 10 {
            width /= 2;
        }
        let depth = if subgroups.is_some() { 2 } else { 1 };
        Self {
            tokens: width,
            depth,
            subgroups,
        }
    }

    /// Outputs of one token that it computes.
    pub(super) fn columns(gated: bool) -> usize {
        THREADS >> usize::from(gated)
    }

    pub(super) fn of(&self, kernel: Kernel, gated: bool) -> Variant {
        let fragments = self.subgroups.map_or(0, |count| THREADS / 16 / count);
        (kernel.of(THREADS).flag("GATED", gated))
            .with("TOKENS", self.tokens)
            .with("DEPTH", self.depth)
            .with("LOADS", (self.tokens * self.depth * 4).div_ceil(THREADS))
            .with("ROUNDS", self.tokens / 16)
            .with("FRAGMENTS", fragments)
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
        let tile = Tile::new(&abilities, tokens, 128, 4096);
        assert_eq!(tile.tokens, tokens);
        tile.of(Kernel::TileDense, false)
            .reading(formats)
            .validate(&abilities);
        tile.of(Kernel::TileExperts, true)
            .with("WHICH", 1)
            .reading(formats)
            .validate(&abilities);
    }
}
