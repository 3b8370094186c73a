//! The layers that are loaded, and the growth of their memory.

use std::sync::Mutex;

use super::{
    mixers::LoadedMixer,
    output_norm::LoadedOutputNorm,
    pool::{Growth, Pool},
    routing::LoadedRouting,
    table::Slots,
};
use crate::{
    error::Result,
    gpu::{
        products::Gain,
        runtime::{Buffer, Gpu, Work},
    },
    model::Backbone,
};

/// Pages that a KV cache starts with if memory is plentiful, so that short answers never grow it.
const FIRST_PAGES: usize = 32;

pub(in crate::gpu) struct GpuBackbone {
    pub(super) gpu: Gpu,
    pub(super) mixers: Vec<LoadedMixer>,
    pub(super) routings: Vec<LoadedRouting>,
    pub(super) output_norms: Vec<LoadedOutputNorm>,
    pub(super) residual_scale: f32,
    pub(super) final_norm: Option<Gain>,
    /// The buffers of finished steps. Reusing them keeps their bind groups.
    pub(super) idle: Mutex<Vec<StepBuffers>>,
}

pub(super) struct StepBuffers {
    pub residual: Buffer,
    pub table: Buffer,
    pub outputs: Option<Buffer>,
}

impl GpuBackbone {
    pub(in crate::gpu) fn new(gpu: &Gpu) -> Self {
        Self {
            gpu: gpu.clone(),
            mixers: Vec::new(),
            routings: Vec::new(),
            output_norms: Vec::new(),
            residual_scale: 1.0,
            final_norm: None,
            idle: Mutex::default(),
        }
    }

    pub(super) fn load(&mut self, layer: &Backbone) -> Result<()> {
        let gpu = &self.gpu;
        let mixers = layer.held_mixers().map(|it| LoadedMixer::load(gpu, it));
        let mixers = mixers.collect::<Result<Vec<_>>>()?;
        let routings = layer.routings().map(|it| LoadedRouting::load(gpu, it));
        let routings = routings.collect::<Result<Vec<_>>>()?;
        let norms = layer
            .output_norms()
            .map(|it| LoadedOutputNorm::load(gpu, it));
        let norms = norms.collect::<Result<Vec<_>>>()?;
        let final_norm = layer.0.final_norm.as_ref().map(|it| Gain::load(gpu, it));
        self.final_norm = final_norm.transpose()?;
        self.residual_scale = layer.0.residual_scale;
        self.mixers.extend(mixers);
        self.routings.extend(routings);
        self.output_norms.extend(norms);
        Ok(())
    }

    /// Makes room for the pages and states that a step uses.
    pub(super) fn make_room(&self, work: &mut Work, slots: &Slots) -> Result<()> {
        let pages = self.growth(slots.pages.end, FIRST_PAGES, |mixer| &mixer.pages);
        let states = self.growth(slots.states.end, 1, |mixer| &mixer.states);
        self.grow(work, pages, states)
    }

    pub(super) fn grow(&self, work: &mut Work, pages: Growth, states: Growth) -> Result<()> {
        self.mixers.iter().try_for_each(|mixer| {
            mixer.pages.grow(work, pages)?;
            mixer.states.grow(work, states)
        })
    }

    /// Half as much again as is `needed`, and at `least` so much, unless that could crowd out
    /// what a later mixer's `pool` needs.
    fn growth(&self, needed: usize, least: usize, pool: fn(&LoadedMixer) -> &Pool) -> Growth {
        let slot_bytes: usize = self.mixers.iter().map(|it| pool(it).slot_bytes()).sum();
        let ample = (needed + needed / 2).max(least);
        let fits = ample.saturating_mul(slot_bytes) < self.gpu.memory.room() / 2;
        Growth {
            needed,
            ample: if fits { ample } else { needed },
        }
    }
}
