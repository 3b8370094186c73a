//! The layers that are loaded, and the growth of their memory.

use std::sync::Mutex;

use super::{
    mixers::LoadedMixer, output_norm::LoadedOutputNorm, pool::Growth, routing::LoadedRouting,
    streams::LoadedConnection,
};
use crate::{
    error::Result,
    gpu::{
        products::Gain,
        runtime::{Buffer, Gpu, Work},
    },
    model::{Backbone, CacheSize, Mixer},
};

/// Pages that a KV cache starts with if memory is plentiful, so that short answers never grow it.
const FIRST_PAGES: usize = 32;

pub(in crate::gpu) struct GpuBackbone {
    pub(super) gpu: Gpu,
    pub(super) mixers: Vec<LoadedMixer>,
    pub(super) routings: Vec<LoadedRouting>,
    pub(super) output_norms: Vec<LoadedOutputNorm>,
    pub(super) connections: Vec<LoadedConnection>,
    /// The most entries that a row selects, or brings along.
    pub(super) budget: usize,
    pub(super) residual_scale: f32,
    pub(super) final_norm: Option<Gain>,
    /// The buffers of finished steps. Reusing them keeps their bind groups.
    pub(super) idle: Mutex<Vec<StepBuffers>>,
}

pub(super) struct StepBuffers {
    pub residual: Buffer,
    pub table: Buffer,
    pub window_table: Option<Buffer>,
    pub outputs: Option<Buffer>,
    pub selected: Option<Buffer>,
    pub streams: Option<Buffer>,
    pub stream_weights: Option<Buffer>,
}

impl GpuBackbone {
    pub(in crate::gpu) fn new(gpu: &Gpu) -> Self {
        Self {
            gpu: gpu.clone(),
            mixers: Vec::new(),
            routings: Vec::new(),
            output_norms: Vec::new(),
            connections: Vec::new(),
            budget: 0,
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
        let connections = layer.connections();
        let connections = connections.map(|it| LoadedConnection::load(gpu, it, layer.0.hidden));
        let connections = connections.collect::<Result<Vec<_>>>()?;
        let final_norm = layer.0.final_norm.as_ref().map(|it| Gain::load(gpu, it));
        self.final_norm = final_norm.transpose()?;
        self.residual_scale = layer.0.residual_scale;
        self.mixers.extend(mixers);
        self.routings.extend(routings);
        self.output_norms.extend(norms);
        self.connections.extend(connections);
        let budgets = layer.held_mixers().filter_map(|mixer| match mixer {
            Mixer::Indexer(indexer) => Some(indexer.budget),
            _ => None,
        });
        let brought = layer.0.input.selection.map(|it| it.budget);
        self.budget = budgets.chain(brought).fold(self.budget, usize::max);
        Ok(())
    }

    /// The sliding window of one of its mixers, if any has one.
    pub(super) fn window(&self) -> Option<usize> {
        self.mixers.iter().find_map(|mixer| mixer.window)
    }

    /// Makes room for the pages and states that a step uses. It takes half as much again, unless
    /// that could crowd out what a later mixer needs.
    pub(super) fn make_room(&self, work: &mut Work, needed: CacheSize) -> Result<()> {
        let more = |needed: usize, least: usize| (needed + needed / 2).max(least);
        let ample = CacheSize {
            pages: more(needed.pages, FIRST_PAGES),
            window_pages: more(needed.window_pages, FIRST_PAGES),
            states: more(needed.states, 1),
        };
        let bytes = |mixer: &LoadedMixer| {
            mixer.pages.slot_bytes() * ample.pages_of(mixer.window)
                + mixer.states.slot_bytes() * ample.states
        };
        let fits = self.mixers.iter().map(bytes).sum::<usize>() < self.gpu.memory.room() / 2;
        self.grow(work, needed, if fits { ample } else { needed })
    }

    /// A pool that has less than is `needed` grows to be `ample`.
    pub(super) fn grow(&self, work: &mut Work, needed: CacheSize, ample: CacheSize) -> Result<()> {
        self.mixers.iter().try_for_each(|mixer| {
            let pages = Growth {
                needed: needed.pages_of(mixer.window),
                ample: ample.pages_of(mixer.window),
            };
            let states = Growth {
                needed: needed.states,
                ample: ample.states,
            };
            mixer.pages.grow(work, pages)?;
            mixer.states.grow(work, states)
        })
    }
}
