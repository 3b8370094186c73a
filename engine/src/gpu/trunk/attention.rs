//! An attention block and its KV cache.

use std::f64::consts::TAU;

use bytemuck::{Pod, Zeroable};

use super::{Constants, Growing, mixed_rows, step::Table};
use crate::{
    error::Result,
    gpu::{
        context::Gpu,
        kernels::{Kernel, THREADS, Variant},
        memory::Buffer,
        products::{Dense, Gain, Output},
        work::{Scratch, View, Work, padded},
    },
    limits::PAGE_TOKENS,
    model::Attention,
};

const _: () = assert!(PAGE_TOKENS == 32, "`PAGE` in heads.wgsl");

/// `LOWEST` in `numbers.wgsl`: the sink of a head that has none.
const NO_SINK: f32 = -3.0e38;

/// Workgroups that fill the largest GPUs. With fewer, a long context is shared out.
const FULL: usize = 512;

/// A step is attended in tiles if a span has this many rows, and heads fit in workgroup memory.
const LEAST_TILE: usize = 16;
const LARGEST_TILED_HEAD: usize = 128;

/// `Attention` in `heads.wgsl`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Settings {
    scale: f32,
    window: u32,
    stride: u32,
    key_start: u32,
    value_start: u32,
    epsilons: [f32; 2],
    magnitude: f32,
    gains: [u32; 2],
    sinks: u32,
    output_stride: u32,
    share: u32,
    shares: u32,
    spans: u32,
}

/// The sizes that kernels are compiled for, since dividing by a variable is slow.
#[derive(Clone, Copy)]
struct Shape {
    heads: usize,
    kv_heads: usize,
    head_size: usize,
    /// Of the queries' and the keys' norms.
    runs: [usize; 2],
}

impl Shape {
    fn padded_head(self) -> usize {
        self.head_size.next_multiple_of(16)
    }

    fn of(self, kernel: Kernel) -> Variant {
        (kernel
            .of(THREADS)
            .with("HEADS", self.heads)
            .with("KV_HEADS", self.kv_heads))
        .with("HEAD_SIZE", self.head_size)
        .with("HEAD", self.padded_head())
        .with("STRIPS", self.padded_head() / 16)
        .with("QUERY_RUN", self.runs[0])
        .with("KEY_RUN", self.runs[1])
    }

    /// The tiled kernel for subgroups of at most `subgroup` threads, and the queries in its tile.
    fn tiled(self, subgroup: u32) -> (Variant, usize) {
        let queries = THREADS / subgroup as usize * 16;
        let variant = self.of(Kernel::AttendTiles).with("QUERIES", queries);
        (
            variant.with("OWN", PAGE_TOKENS / 4 * queries / THREADS),
            queries,
        )
    }
}

pub(super) struct GpuAttention {
    norm: Gain,
    /// Queries, keys and values.
    project: Dense,
    output: Dense,
    constants: Buffer,
    settings: Settings,
    shape: Shape,
    pub cache: Growing,
}

impl GpuAttention {
    pub(super) fn load(gpu: &Gpu, block: &Attention) -> Result<Self> {
        let &Attention {
            heads,
            kv_heads,
            head_size,
            ..
        } = block;
        let (queries, keys) = (padded(heads * head_size), padded(kv_heads * head_size));
        let mut constants = Constants::default();
        let in_turns = |&frequency: &f32| {
            f32::from_bits((f64::from(frequency) / TAU * 2f64.powi(32)).round() as i64 as u32)
        };
        constants.push(&match &block.rope {
            Some(rope) => rope.frequencies.iter().map(in_turns).collect(),
            None => vec![0.0; head_size / 2],
        });
        let mut settings = Settings {
            scale: block.scale,
            window: block
                .window
                .and_then(|window| window.try_into().ok())
                .unwrap_or(u32::MAX),
            stride: (queries + 2 * keys) as u32,
            key_start: queries as u32,
            value_start: (queries + keys) as u32,
            magnitude: block.rope.as_ref().map_or(1.0, |rope| rope.magnitude),
            sinks: constants.push(block.sinks.as_ref().unwrap_or(&vec![NO_SINK; heads])),
            output_stride: queries as u32,
            ..Default::default()
        };
        let mut shape = Shape {
            heads,
            kv_heads,
            head_size,
            runs: [0; 2],
        };
        for (index, norm) in block.query_key_norms.iter().flatten().enumerate() {
            shape.runs[index] = norm.gain.len();
            settings.epsilons[index] = norm.epsilon;
            settings.gains[index] = constants.push(&norm.gain);
        }
        let page = 2 * kv_heads * shape.padded_head() * PAGE_TOKENS * size_of::<half::f16>();
        Ok(Self {
            norm: Gain::load(gpu, &block.norm)?,
            project: Dense::load(gpu, &[&block.query, &block.key, &block.value])?,
            output: Dense::load(gpu, &[&block.output])?,
            constants: gpu.constant(&constants.0, "weights")?,
            settings,
            shape,
            cache: Growing::new(gpu, page, "a layer's KV cache")?,
        })
    }

    pub(super) fn mix(
        &self,
        work: &mut Work,
        table: &Table,
        overflowed: &Buffer,
        residual: Output,
    ) -> Result<()> {
        let projected = work.rows(Scratch::Projected, table.rows, self.project.width)?;
        self.project.apply(
            work,
            residual.view.normed(&self.norm),
            projected.overwritten(),
        )?;
        let mixed = mixed_rows(work, table.rows, self.output.input_width)?;
        let cache = self.cache.buffer();
        let buffers = [
            &projected.buffer,
            &table.buffer,
            &self.constants,
            &cache,
            overflowed,
        ];
        let decoding = table.spans.len() == table.rows;
        if !decoding {
            let variant = self.shape.of(Kernel::Store);
            let grid = [self.shape.kv_heads, table.rows, 1];
            work.dispatch(variant, &buffers, &self.settings, grid)?;
        }
        let longest = table.spans.iter().map(|span| span.len()).max().unwrap_or(0);
        let tiles = longest >= LEAST_TILE && self.shape.head_size <= LARGEST_TILED_HEAD;
        if let Some(subgroup) = work.gpu.abilities.cooperative_subgroup.filter(|_| tiles) {
            let (variant, queries) = self.shape.tiled(subgroup);
            let settings = Settings {
                spans: table.spans_start(),
                ..self.settings
            };
            let grid = [
                self.shape.heads,
                longest.div_ceil(queries),
                table.spans.len(),
            ];
            work.dispatch(
                variant,
                &[&buffers[..], &[&mixed.buffer]].concat(),
                &settings,
                grid,
            )?;
        } else {
            self.attend(work, table, &buffers, decoding, &mixed)?;
        }
        self.output.apply(work, mixed.plain(), residual)
    }

    /// Attends row by row, and first writes each row's key and value if it `stores`.
    fn attend(
        &self,
        work: &mut Work,
        table: &Table,
        buffers: &[&Buffer],
        stores: bool,
        mixed: &View,
    ) -> Result<()> {
        let Settings {
            window,
            output_stride,
            ..
        } = self.settings;
        let Shape {
            heads,
            kv_heads,
            head_size,
            ..
        } = self.shape;
        let group = heads / kv_heads;
        let longest = table
            .spans
            .iter()
            .map(|span| span.end)
            .max()
            .unwrap_or(1)
            .min(window as usize);
        let blocks = longest.div_ceil(THREADS);
        // Heads that share a workgroup read their keys once, but leave fewer workgroups.
        let fills = |queries: usize| table.rows * heads / queries * blocks >= FULL / 2;
        let queries = (2..=4)
            .rev()
            .find(|&queries| group % queries == 0 && fills(queries))
            .unwrap_or(1);
        // Merging costs as much as another block.
        let wanted = if blocks <= 2 {
            1
        } else {
            FULL / (table.rows * heads / queries)
        };
        let share = blocks.div_ceil(wanted.clamp(1, THREADS)) * THREADS;
        let shares = longest.div_ceil(share);

        let head = self.shape.padded_head();
        let variant = self
            .shape
            .of(Kernel::Attend)
            .with("TURNS", THREADS.div_ceil(THREADS / (head / 8)))
            .with("QUERIES", queries)
            .flag("STORES", stores);
        let settings = Settings {
            share: share as u32,
            shares: shares as u32,
            ..self.settings
        };
        let grid = [heads / queries, shares, table.rows];
        if shares == 1 {
            return work.dispatch(
                variant,
                &[buffers, &[&mixed.buffer]].concat(),
                &settings,
                grid,
            );
        }
        let floats = table.rows * heads * shares * (head + 2);
        let partials = work.scratch(Scratch::Partials, floats * size_of::<f32>())?;
        work.dispatch(variant, &[buffers, &[&partials]].concat(), &settings, grid)?;
        let values = [shares as u32, head_size as u32, head as u32, output_stride];
        let buffers = [&partials, &mixed.buffer];
        work.dispatch(
            Kernel::Merge.of(THREADS),
            &buffers,
            &values,
            [heads, table.rows, 1],
        )
    }
}

#[cfg(all(test, target_os = "linux"))]
#[test]
fn cooperative_attention_is_valid() {
    for (subgroup, head_size) in [(32, 16), (32, LARGEST_TILED_HEAD), (64, 80)] {
        let shape = Shape {
            heads: 4,
            kv_heads: 2,
            head_size,
            runs: [0; 2],
        };
        shape
            .tiled(subgroup)
            .0
            .validate(&crate::gpu::tests::cooperative(subgroup));
    }
}
