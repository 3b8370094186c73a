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
    heads: u32,
    kv_heads: u32,
    head_size: u32,
    scale: f32,
    window: u32,
    stride: u32,
    key_start: u32,
    value_start: u32,
    runs: [u32; 2],
    epsilons: [f32; 2],
    magnitude: f32,
    gains: [u32; 2],
    sinks: u32,
    output_stride: u32,
    share: u32,
    shares: u32,
    spans: u32,
}

pub(super) struct GpuAttention {
    norm: Gain,
    /// Queries, keys and values.
    project: Dense,
    output: Dense,
    constants: Buffer,
    settings: Settings,
    /// `HEAD` in `heads.wgsl`.
    padded_head: usize,
    pub cache: Growing,
}

impl GpuAttention {
    pub(super) fn load(gpu: &Gpu, block: &Attention) -> Result<Self> {
        let &Attention { heads, kv_heads, head_size, .. } = block;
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
            heads: heads as u32,
            kv_heads: kv_heads as u32,
            head_size: head_size as u32,
            scale: block.scale,
            window: block.window.and_then(|window| window.try_into().ok()).unwrap_or(u32::MAX),
            stride: (queries + 2 * keys) as u32,
            key_start: queries as u32,
            value_start: (queries + keys) as u32,
            magnitude: block.rope.as_ref().map_or(1.0, |rope| rope.magnitude),
            sinks: constants.push(block.sinks.as_ref().unwrap_or(&vec![NO_SINK; heads])),
            output_stride: queries as u32,
            ..Default::default()
        };
        for (index, norm) in block.query_key_norms.iter().flatten().enumerate() {
            settings.runs[index] = norm.gain.len() as u32;
            settings.epsilons[index] = norm.epsilon;
            settings.gains[index] = constants.push(&norm.gain);
        }
        let padded_head = head_size.next_multiple_of(16);
        let page = 2 * kv_heads * padded_head * PAGE_TOKENS * size_of::<half::f16>();
        Ok(Self {
            norm: Gain::load(gpu, &block.norm)?,
            project: Dense::load(gpu, &[&block.query, &block.key, &block.value])?,
            output: Dense::load(gpu, &[&block.output])?,
            constants: gpu.constant(&constants.0, "weights")?,
            settings,
            padded_head,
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
        self.project.apply(work, residual.view.normed(&self.norm), projected.overwritten())?;
        let mixed = mixed_rows(work, table.rows, self.output.input_width)?;
        let cache = self.cache.buffer();
        let buffers = [&projected.buffer, &table.buffer, &self.constants, &cache, overflowed];
        let decoding = table.spans.len() == table.rows;
        if !decoding {
            let variant = Kernel::Store.of(THREADS).with("HEAD", self.padded_head);
            let grid = [self.settings.kv_heads as usize, table.rows, 1];
            work.dispatch(variant, &buffers, &self.settings, grid)?;
        }
        let longest = table.spans.iter().map(|span| span.len()).max().unwrap_or(0);
        let tiles = longest >= LEAST_TILE && self.padded_head <= LARGEST_TILED_HEAD;
        if let Some(subgroup) = work.gpu.abilities.cooperative_subgroup.filter(|_| tiles) {
            let (variant, queries) = tiled(subgroup, self.padded_head);
            let settings = Settings { spans: table.spans_start(), ..self.settings };
            let grid = [settings.heads as usize, longest.div_ceil(queries), table.spans.len()];
            work.dispatch(variant, &[&buffers[..], &[&mixed.buffer]].concat(), &settings, grid)?;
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
        let Settings { heads, kv_heads, head_size, window, output_stride, .. } = self.settings;
        let (group, heads) = ((heads / kv_heads) as usize, heads as usize);
        let longest =
            table.spans.iter().map(|span| span.end).max().unwrap_or(1).min(window as usize);
        let blocks = longest.div_ceil(THREADS);
        // Heads that share a workgroup read their keys once, but leave fewer workgroups.
        let fills = |queries: usize| table.rows * heads / queries * blocks >= FULL / 2;
        let queries =
            (2..=4).rev().find(|&queries| group % queries == 0 && fills(queries)).unwrap_or(1);
        // Merging costs as much as another block.
        let wanted = if blocks <= 2 { 1 } else { FULL / (table.rows * heads / queries) };
        let share = blocks.div_ceil(wanted.clamp(1, THREADS)) * THREADS;
        let shares = longest.div_ceil(share);

        let head = self.padded_head;
        let variant = (Kernel::Attend.of(THREADS).with("HEAD", head).with("STRIPS", head / 16))
            .with("TURNS", THREADS.div_ceil(THREADS / (head / 8)))
            .with("QUERIES", queries)
            .flag("STORES", stores);
        let settings = Settings { share: share as u32, shares: shares as u32, ..self.settings };
        let grid = [heads / queries, shares, table.rows];
        if shares == 1 {
            return work.dispatch(variant, &[buffers, &[&mixed.buffer]].concat(), &settings, grid);
        }
        let floats = table.rows * heads * shares * (head + 2);
        let partials = work.scratch(Scratch::Partials, floats * size_of::<f32>())?;
        work.dispatch(variant, &[buffers, &[&partials]].concat(), &settings, grid)?;
        let values = [shares as u32, head_size, head as u32, output_stride];
        let buffers = [&partials, &mixed.buffer];
        work.dispatch(Kernel::Merge.of(THREADS), &buffers, &values, [heads, table.rows, 1])
    }
}

/// The tiled kernel for subgroups of at most `subgroup` threads, and the queries in its tile.
fn tiled(subgroup: u32, head: usize) -> (Variant, usize) {
    let queries = THREADS / subgroup as usize * 16;
    let variant = (Kernel::AttendTiles.of(THREADS).with("HEAD", head).with("STRIPS", head / 16))
        .with("QUERIES", queries)
        .with("OWN", PAGE_TOKENS / 4 * queries / THREADS);
    (variant, queries)
}

#[cfg(all(test, target_os = "linux"))]
#[test]
fn cooperative_attention_is_valid() {
    for (subgroup, head) in [(32, 16), (32, LARGEST_TILED_HEAD), (64, 80)] {
        tiled(subgroup, head).0.validate(&crate::gpu::tests::cooperative(subgroup));
    }
}
