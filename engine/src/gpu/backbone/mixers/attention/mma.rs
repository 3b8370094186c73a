//! How `attend_mma.wgsl` divides a step.

use super::{Call, GpuAttention, LEAST_TILE, Settings, Shape};
use crate::{
    error::Result,
    gpu::{
        backbone::mixers::pass::MixerPass,
        kernels::{Kernel, THREADS, Variant, WARP},
        runtime::Work,
    },
};

/// Queries of one warp, and the values of their head that it has registers for.
const WARP_QUERIES: usize = 16;
const WARP_VALUES: usize = 128;

/// Warps in a workgroup, and the most whose registers fit where teams do not divide that.
const WARPS: usize = 8;
const MOST_WARPS: usize = 10;

/// Warps that fill the largest GPUs.
const FULL: usize = 1056;

/// Shares of all queries together, as `AttentionShape::gpu_softmax_bytes` counts on.
const MAX_PARTIALS: usize = 2048;

/// A workgroup, for spans of some lengths.
#[derive(Clone, Copy)]
struct Layout {
    team: usize,
    query_warps: usize,
    key_warps: usize,
    /// Of 16 positions, in a step.
    runs: usize,
    staged: bool,
}

impl Layout {
    /// For spans of [`LEAST_TILE`] rows or more.
    fn of_prompts(shape: Shape) -> Self {
        let team = shape.padded_head().div_ceil(WARP_VALUES);
        Self {
            team,
            query_warps: (MOST_WARPS / team).min(WARPS.div_ceil(team)),
            key_warps: 1,
            runs: if team == 1 { 4 } else { 1 },
            // Others would not fit in workgroup memory, or not divide their blocks evenly.
            staged: matches!(team, 1 | 2 | 4),
        }
    }

    /// For shorter ones, which have `tiles` times 16 queries in all.
    fn of_few_rows(shape: Shape, tiles: usize) -> Self {
        let team = shape.padded_head().div_ceil(WARP_VALUES);
        let most = WARPS / team;
        Self {
            team,
            query_warps: 1,
            key_warps: if tiles * WARPS > FULL {
                most.min(2)
            } else {
                most
            },
            runs: 1,
            staged: false,
        }
    }

    fn warps(self) -> usize {
        self.team * self.query_warps * self.key_warps
    }

    /// Workgroups for one KV head of a span.
    fn tiles(self, shape: Shape, rows: usize) -> usize {
        (rows * shape.group).div_ceil(self.query_warps * WARP_QUERIES)
    }

    fn variant(self, shape: Shape, stores: bool) -> Variant {
        let kernel = if stores {
            Kernel::AttendMmaStoring
        } else {
            Kernel::AttendMma
        };
        let slices = shape.padded_head().min(WARP_VALUES).div_ceil(64);
        let blocks = 2 * self.runs * self.team * slices;
        (shape.in_workgroups(kernel, self.warps() * WARP))
            .flag("STORES", stores)
            .with("TEAM", self.team)
            .with("SLICES", slices)
            .with("QUERY_WARPS", self.query_warps)
            .with("KEY_WARPS", self.key_warps)
            .with("RUNS", self.runs)
            .flag("STAGED", self.staged)
            .with(
                "LOADS",
                if self.staged {
                    blocks / self.warps()
                } else {
                    1
                },
            )
    }
}

/// One dispatch, for the spans of at least `least_rows` and at most `longest`.
struct Part {
    layout: Layout,
    least_rows: usize,
    longest: usize,
    /// That have work, before the context is shared out.
    warps: usize,
}

impl GpuAttention {
    /// Whether a workgroup can hold a head, and a grid's side the queries of a span.
    pub(super) fn suits_mma(&self, pass: &MixerPass) -> bool {
        self.shape.padded_head() <= WARPS * WARP_VALUES
            && pass.table.rows * self.shape.group / WARP_QUERIES < usize::from(u16::MAX)
    }

    fn parts(&self, pass: &MixerPass) -> Vec<Part> {
        let shape = self.shape;
        let lengths = pass.table.spans.iter().map(|span| span.len());
        let (long, short): (Vec<_>, Vec<_>) = lengths.partition(|&rows| rows >= LEAST_TILE);
        let tiles = short
            .iter()
            .map(|rows| (rows * shape.group).div_ceil(WARP_QUERIES));
        let of_few_rows = Layout::of_few_rows(shape, shape.kv_heads * tiles.sum::<usize>());
        let kinds = [
            (Layout::of_prompts(shape), LEAST_TILE, long),
            (of_few_rows, 1, short),
        ];
        let part = |(layout, least_rows, lengths): (Layout, usize, Vec<usize>)| {
            let tiles: usize = lengths.iter().map(|&rows| layout.tiles(shape, rows)).sum();
            Some(Part {
                layout,
                least_rows,
                longest: lengths.into_iter().max()?,
                warps: tiles * shape.kv_heads * layout.warps(),
            })
        };
        kinds.into_iter().filter_map(part).collect()
    }

    /// Attends, and first writes each row's key and value if it `stores`.
    pub(super) fn attend_with_mma(
        &self,
        work: &mut Work,
        pass: &MixerPass,
        stores: bool,
    ) -> Result<()> {
        let (shape, parts) = (self.shape, self.parts(pass));
        // Merging costs as much as a few hundred positions.
        let blocks = self.context(pass).div_ceil(THREADS);
        let worth = if blocks <= 3 { 1 } else { blocks.min(THREADS) };
        let filling = FULL / parts.iter().map(|part| part.warps).sum::<usize>();
        let fitting = MAX_PARTIALS / (pass.table.rows * shape.heads);
        let shares = worth.min(filling).min(fitting).max(1);
        let output = self.output(work, pass, (shares > 1).then_some(shares))?;
        for Part {
            layout,
            least_rows,
            longest,
            ..
        } in parts
        {
            let call = Call {
                variant: layout.variant(shape, stores),
                output: Some(&output),
                settings: Settings {
                    shares: shares as u32,
                    least_rows: least_rows as u32,
                    most_rows: longest as u32,
                    ..self.settings
                },
                grid: [
                    shape.kv_heads * shares,
                    layout.tiles(shape, longest),
                    pass.table.spans.len(),
                ],
            };
            self.dispatch(work, pass, &pass.pages[0], call)?;
        }
        if shares > 1 {
            self.merge(work, pass, &output, shares)?;
        }
        Ok(())
    }
}

#[cfg(all(test, target_os = "linux"))]
#[test]
fn every_layout_is_valid() {
    let abilities = crate::gpu::tests::cooperative(32);
    for head_size in [22, 128, 256, 320, 512, 576, 1024] {
        let shape = Shape {
            heads: 4,
            kv_heads: 1,
            group: 4,
            head_size,
            rope_pairs: 4,
            latent: (head_size > 512).then_some(head_size - 8),
            ..Default::default()
        };
        Layout::of_prompts(shape)
            .variant(shape, false)
            .validate(&abilities);
        Layout::of_few_rows(shape, 1)
            .variant(shape, true)
            .validate(&abilities);
    }
}
