//! The kinds of mixer that the GPU has kernels for, and the norm and products around each.

mod attention;
mod delta;
mod latent;
mod mamba;
mod pass;
mod recurrent;

use pass::{GpuMixer, MixerPass};

use super::{pool::Pool, table::BatchTable};
use crate::{
    error::Result,
    gpu::{
        products::{Dense, Gain, Output},
        runtime::{Gpu, Scratch, View, Work, padded},
    },
    model::{Attention, DeltaRule, LatentAttention, Mamba, Mixer},
};

pub(in crate::gpu) const KINDS: &[&str] = &[
    Attention::NAME,
    LatentAttention::NAME,
    Mamba::NAME,
    DeltaRule::NAME,
];

fn load_core(gpu: &Gpu, mixer: &Mixer) -> Result<Box<dyn GpuMixer>> {
    Ok(match mixer {
        Mixer::Attention(block) => Box::new(attention::GpuAttention::load(gpu, block)?),
        Mixer::Latent(block) => Box::new(latent::GpuLatentAttention::load(gpu, block)?),
        Mixer::Mamba(block) => Box::new(mamba::GpuMamba::load(gpu, block)?),
        Mixer::DeltaRule(block) => Box::new(delta::GpuDeltaRule::load(gpu, block)?),
    })
}

pub(super) struct LoadedMixer {
    norm: Gain,
    projections: Dense,
    core: Box<dyn GpuMixer>,
    output: Dense,
    pub window: Option<usize>,
    pub pages: Pool,
    pub states: Pool,
}

impl LoadedMixer {
    pub(super) fn load(gpu: &Gpu, mixer: &Mixer) -> Result<Self> {
        Ok(Self {
            norm: Gain::load(gpu, mixer.norm())?,
            projections: Dense::load(gpu, &mixer.projections())?,
            core: load_core(gpu, mixer)?,
            output: Dense::load(gpu, &[mixer.output()])?,
            window: mixer.window(),
            pages: Pool::new(mixer.gpu_page_bytes(), "a layer's KV cache"),
            states: Pool::new(mixer.state_bytes(), "a layer's states"),
        })
    }

    pub(super) fn apply(
        &self,
        work: &mut Work,
        table: &BatchTable,
        residual: &View,
        output: Output,
    ) -> Result<()> {
        for &resumed in &table.resumed {
            self.states.copy(work, resumed)?;
        }
        let projected = work.rows(Scratch::Projected, table.rows, self.projections.width)?;
        let input = residual.normed(&self.norm);
        self.projections
            .apply(work, input, projected.overwritten())?;

        let mixed = work.rows(Scratch::Mixed, table.rows, self.output.input_width)?;
        if mixed.width != padded(mixed.width) {
            work.clear(&mixed.buffer, mixed.span());
        }
        let pass = MixerPass {
            table,
            projected: &projected,
            mixed: &mixed,
            pages: &self.pages.segments(&table.slots.pages),
            states: &self.states.segments(&table.slots.states),
        };
        self.core.mix(work, &pass)?;
        self.output.apply(work, mixed.plain(), output)
    }
}
