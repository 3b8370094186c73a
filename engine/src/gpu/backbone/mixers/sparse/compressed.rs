//! Compressed attention, between its projections.

use super::{
    super::{
        pass::{Constants, GpuMixer, MixerPass},
        query::GpuQueryUp,
    },
    compressor::GpuCompressor,
    step::{HeadSteps, Launcher, Ring},
};
use crate::{
    error::Result,
    gpu::{
        kernels::{Kernel, THREADS, Variant},
        products::Dense,
        runtime::{Buffer, Gpu, Scratch, Work},
    },
    model::{CompressedAttention, Norm},
};

/// From this many heads in all rows on, a workgroup takes several, which read their keys once.
const MANY_HEADS: usize = 512;

pub(in crate::gpu::backbone::mixers) struct GpuCompressedAttention {
    constants: Buffer,
    compressor: Option<GpuCompressor>,
    query_up: GpuQueryUp,
    /// Where its input starts among the projections.
    first_query: usize,
    turn_queries: Variant,
    turn_key: Variant,
    attend: Variant,
    turn_back: Variant,
    group_output: Dense,
    window: Ring,
    heads: usize,
}

impl GpuCompressedAttention {
    pub(in crate::gpu::backbone::mixers) fn load(
        gpu: &Gpu,
        block: &CompressedAttention,
    ) -> Result<Self> {
        let (mut constants, size) = (Constants::default(), block.head_size());
        let sinks = constants.push(&block.sinks);
        let compressor =
            (block.compressor.as_ref()).map(|it| GpuCompressor::new(it, &mut constants));
        let first_key = compressor.as_ref().map_or(0, |it| it.ring.width);
        let window = Ring {
            first: first_key * compressor.as_ref().map_or(0, |it| it.ring.length),
            length: block.window - 1,
            width: size,
        };
        let without_gain = Norm {
            gain: Vec::new(),
            epsilon: block.key_norm.epsilon,
        };
        let mut turn = |first, norm, backwards| {
            let rotary = Some(&block.rotary);
            let steps = HeadSteps {
                size,
                norm,
                rotary,
                backwards,
            };
            steps.on_heads(first, &mut constants)
        };
        Ok(Self {
            turn_queries: turn(0, Some(&without_gain), false),
            turn_key: turn(first_key, Some(&block.key_norm), false),
            turn_back: turn(0, None, true),
            constants: gpu.constant(&constants.0, "weights")?,
            compressor,
            query_up: GpuQueryUp::load(gpu, &block.query_up.norm, &block.query_up.linear)?,
            first_query: first_key + size,
            attend: (Kernel::AttendCompressed
                .of(THREADS)
                .with("HEADS", block.heads()))
            .with("QUADS", size / 4)
            .with("WINDOW", block.window)
            .with("RING", window.first)
            .with("RATIO", block.compressor.as_ref().map_or(0, |it| it.ratio))
            .with("BUDGET", block.selection.map_or(0, |it| it.budget))
            .with("SINKS", sinks as usize)
            .float("SCALE_BITS", block.scale()),
            group_output: Dense::load_heads(gpu, &block.group_output, block.groups)?,
            window,
            heads: block.heads(),
        })
    }
}

impl GpuMixer for GpuCompressedAttention {
    fn mix(&self, work: &mut Work, pass: &MixerPass) -> Result<()> {
        let (launcher, projected) = (Launcher::new(work, pass, &self.constants)?, pass.projected);
        if let Some(compressor) = &self.compressor {
            compressor.advance(work, &launcher, projected)?;
        }
        // The heads go back and forth between two temporaries.
        let (rows, heads) = (pass.table.rows, self.heads);
        let plain = self.query_up.apply(work, projected, self.first_query)?;
        let turned = work.rows(Scratch::HeadsAndKey, rows, plain.width)?;
        launcher.run(
            work,
            &self.turn_queries,
            &plain,
            &[&turned.buffer],
            [heads, rows],
        )?;
        let keys = work.rows(Scratch::Partials, rows, self.window.width)?;
        launcher.run(work, &self.turn_key, projected, &[&keys.buffer], [1, rows])?;

        let most = if rows * heads >= MANY_HEADS { 4 } else { 1 };
        let queries = (1..=most).rfind(|it| heads % it == 0).unwrap_or(1);
        let attend = self.attend.clone().with("QUERIES", queries);
        let buffers = [&turned.buffer, pass.selected, &plain.buffer];
        launcher.run(work, &attend, &keys, &buffers, [heads / queries, rows])?;
        launcher.remember(work, self.window, &keys)?;

        launcher.run(
            work,
            &self.turn_back,
            &plain,
            &[&turned.buffer],
            [heads, rows],
        )?;
        self.group_output.apply_to_heads(work, &turned, pass.mixed)
    }
}
