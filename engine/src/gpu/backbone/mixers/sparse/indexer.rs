//! The indexer, after its projections.

use super::{
    super::{
        pass::{Constants, GpuMixer, MixerPass},
        query::GpuQueryUp,
    },
    compressor::GpuCompressor,
    step::{HeadSteps, Launcher},
};
use crate::{
    error::Result,
    footprint::INDEX_SCORE_BYTES,
    gpu::{
        kernels::{Kernel, THREADS, Variant},
        runtime::{Buffer, Gpu, Scratch, View, Work, padded, slabs},
    },
    model::{Indexer, Selection},
};

/// The most heads that a thread scores while it reads a key once.
const TOGETHER: usize = 8;

pub(in crate::gpu::backbone::mixers) struct GpuIndexer {
    constants: Buffer,
    keys: GpuCompressor,
    query_up: Option<GpuQueryUp>,
    turn_queries: Variant,
    score: Variant,
    select: Variant,
    selection: Selection,
    heads: usize,
    size: usize,
}

impl GpuIndexer {
    pub(in crate::gpu::backbone::mixers) fn load(gpu: &Gpu, block: &Indexer) -> Result<Self> {
        let (mut constants, heads, size) = (Constants(vec![0.0]), block.heads, block.keys.size());
        let keys = GpuCompressor::new(&block.keys, &mut constants);
        let query_up =
            (block.query_up.as_ref()).map(|it| GpuQueryUp::load(gpu, &it.norm, &it.linear));
        let steps = HeadSteps {
            size,
            norm: block.query_norm.as_ref(),
            rotary: block.keys.rotary.as_ref(),
            backwards: false,
        };
        let first_query = if query_up.is_some() {
            0
        } else {
            keys.ring.width
        };
        let turn_queries = steps.on_heads(first_query, &mut constants);
        let selecting = |kernel: Kernel| {
            (kernel.of(THREADS).with("RATIO", block.keys.ratio)).with("BUDGET", block.budget)
        };
        Ok(Self {
            constants: gpu.constant(&constants.0, "weights")?,
            query_up: query_up.transpose()?,
            turn_queries,
            score: (selecting(Kernel::IndexScores).with("HEADS", heads))
                .with(
                    "TOGETHER",
                    (1..=TOGETHER).rfind(|it| heads % it == 0).unwrap_or(1),
                )
                .with("QUADS", padded(size) / 4)
                .flag("WEIGHTED", block.head_weights.is_some())
                .with(
                    "WEIGHTS",
                    keys.ring.width + padded(block.query.weight.rows()),
                ),
            select: selecting(Kernel::SelectBest),
            keys,
            selection: block.selects(),
            heads,
            size,
        })
    }

    /// Each row's queries, with every head padded.
    fn queries(&self, work: &mut Work, launcher: &Launcher, projected: &View) -> Result<View> {
        let input = match &self.query_up {
            Some(up) => up.apply(work, projected, self.keys.ring.width)?,
            None => projected.clone(),
        };
        let rows = projected.count();
        let queries = work.rows(Scratch::HeadsAndKey, rows, self.heads * padded(self.size))?;
        launcher.run(
            work,
            &self.turn_queries,
            &input,
            &[&queries.buffer],
            [self.heads, rows],
        )?;
        Ok(queries)
    }
}

impl GpuMixer for GpuIndexer {
    fn mix(&self, work: &mut Work, pass: &MixerPass) -> Result<()> {
        let (mut launcher, projected) =
            (Launcher::new(work, pass, &self.constants)?, pass.projected);
        self.keys.advance(work, &launcher, projected)?;
        let entries = self.selection.entries(pass.table.last_position());
        if entries <= self.selection.budget {
            return Ok(());
        }
        let queries = self.queries(work, &launcher, projected)?;
        let slab = (INDEX_SCORE_BYTES / size_of::<f32>() / padded(entries)).max(1);
        let scores = work.rows(Scratch::Partials, slab.min(pass.table.rows), entries)?;
        launcher.settings.score_stride = scores.stride();
        for rows in slabs(pass.table.rows, slab) {
            launcher.settings.first_row = rows.start as u32;
            let grid = [entries.div_ceil(THREADS), rows.len()];
            launcher.run(
                work,
                &self.score,
                projected,
                &[&queries.buffer, &scores.buffer],
                grid,
            )?;
            let buffers = [&scores.buffer, pass.selected];
            launcher.run(work, &self.select, projected, &buffers, [rows.len(), 1])?;
        }
        Ok(())
    }
}
