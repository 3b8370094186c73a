//! Which kernel a product takes, and how its work is cut into workgroups.

use super::bank::BAND;
use crate::{
    gpu::{
        adapter::Abilities,
        kernels::{Kernel, THREADS, Variant},
    },
    placement::DataflowPolicy,
};

/// Threads that the largest GPUs keep in flight.
const FULL: usize = 1 << 17;

/// The kernel for `tokens` rows spread over `matrices` matrices.
pub(super) fn dataflow(tokens: usize, matrices: usize) -> DataflowPolicy {
    // Streaming reads a matrix once for each of its rows, but a lone one then stays in cache.
    let few = if matrices == 1 { 8 } else { matrices / 2 };
    if tokens <= few { DataflowPolicy::OutputStationary } else { DataflowPolicy::WeightStationary }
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
        let per_output = 1 + usize::from(gated);
        let items = outputs * per_output * chunks;
        let lines = if items >= 4 * FULL {
            4
        } else if items >= 2 * FULL {
            2
        } else {
            per_output
        };
        let most = (1 << abilities.threads.min(512).ilog2()) / BAND;
        let wanted = (2 * FULL * lines / (outputs * per_output)).max(16).min(chunks);
        let lanes = wanted.next_power_of_two().clamp(8, most);
        Self { threads: lanes * BAND, lines, rows: lines / per_output * BAND }
    }

    pub(super) fn of(&self, kernel: Kernel, normed: bool) -> Variant {
        kernel.of(self.threads).with("LINES", self.lines).flag("NORMED", normed)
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
        let subgroups = abilities.cooperative_subgroup.map(|size| THREADS / size as usize);
        let widest = if subgroups.is_some() { 128 } else { 32 };
        let mut width = tokens.next_power_of_two().clamp(16, widest);
        let workgroups = |width: usize| matrices * tokens.div_ceil(width) * lines.div_ceil(THREADS);
        while width > 16 && workgroups(width) * THREADS < FULL / 8 {
            width /= 2;
        }
        let depth = if subgroups.is_some() && width < 128 { 2 } else { 1 };
        Self { tokens: width, depth, subgroups }
    }

    /// Outputs of one token that it computes.
    pub(super) fn columns(gated: bool) -> usize {
        THREADS >> usize::from(gated)
    }

    pub(super) fn of(&self, kernel: Kernel, gated: bool) -> Variant {
        // Subgroups with square parts of the tile load the least.
        let across = if self.tokens >= 128 { 2 } else { 1 };
        let fragments = self.subgroups.map_or(0, |count| THREADS / 16 * across / count);
        (kernel.of(THREADS).flag("GATED", gated))
            .with("TOKENS", self.tokens)
            .with("DEPTH", self.depth)
            .with("LOADS", (self.tokens * self.depth * 4).div_ceil(THREADS))
            .with("ROUNDS", self.tokens / 16 / across)
            .with("FRAGMENTS", fragments)
    }
}

#[cfg(all(test, target_os = "linux"))]
#[test]
fn cooperative_tiles_are_valid() {
    let formats = [crate::Format::Q6_K, crate::Format::BF16].into_iter().collect();
    for (subgroup, tokens) in [(32, 16), (32, 64), (32, 128), (64, 32), (64, 128)] {
        let abilities = crate::gpu::tests::cooperative(subgroup);
        let tile = Tile::new(&abilities, tokens, 128, 4096);
        assert_eq!(tile.tokens, tokens);
        tile.of(Kernel::TileDense, false).reading(formats).validate(&abilities);
        tile.of(Kernel::TileExperts, true).with("WHICH", 1).reading(formats).validate(&abilities);
    }
}
