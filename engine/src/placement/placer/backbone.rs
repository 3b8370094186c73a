//! A decoder's layers, on one of a machine's devices.

use std::{ops::Range, sync::Arc};

use serde::{Deserialize, Serialize};

use super::machine::Machine;
use crate::{
    device::ResidentBackbone,
    error::Result,
    model::{Backbone, CacheSize, Connection, Mixer, Routing},
    placement::Processor,
};

/// Where a decoder's weights and KV cache lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DecoderSite {
    /// In RAM.
    Cpu,
    /// On the GPU, with a cache that grows as it is used.
    Gpu,
    /// On a GPU that has no room to copy a growing cache, which is therefore taken at once.
    FullGpu(CacheSize),
}

/// Some layers' description, without their weights.
#[derive(Default)]
pub(crate) struct Outline {
    pub hidden: usize,
    /// The entries of [`Model::layers`](crate::Model::layers) that `routings` belong to.
    pub feed_forwards: Range<usize>,
    pub mixers: Vec<Mixer>,
    pub routings: Vec<Routing>,
    pub connections: Vec<Connection>,
    /// How many there are.
    pub output_norms: usize,
}

/// A [`PlacedBackbone`] that is still being loaded.
pub(crate) struct BackboneLoader {
    machine: Arc<Machine>,
    site: DecoderSite,
    home: Processor,
    resident: Box<dyn ResidentBackbone>,
    outline: Outline,
}

pub(crate) struct PlacedBackbone {
    pub(super) machine: Arc<Machine>,
    /// The device that it lies on.
    pub(super) home: Processor,
    pub(super) resident: Arc<dyn ResidentBackbone>,
    pub outline: Outline,
}

impl BackboneLoader {
    pub(super) fn new(machine: &Arc<Machine>, site: DecoderSite) -> Self {
        let home = Processor::gpu_if(site != DecoderSite::Cpu && machine.gpu.is_some());
        Self {
            machine: machine.clone(),
            site,
            home,
            resident: machine.unit(home).device.0.new_backbone(),
            outline: Outline::default(),
        }
    }

    pub(crate) fn outline(&self) -> &Outline {
        &self.outline
    }

    /// Loads `layer`, which follows the others.
    pub(crate) fn push(&mut self, layer: &Backbone) -> Result<()> {
        let _busy = self.machine.loading();
        self.resident.push(layer)?;
        let outline = &mut self.outline;
        let first = layer.0.earlier_feed_forwards - outline.routings.len();
        outline.hidden = layer.0.hidden;
        outline.output_norms += layer.output_norms().count();
        outline
            .mixers
            .extend(layer.held_mixers().map(Mixer::without_weights));
        outline
            .routings
            .extend(layer.routings().map(Routing::without_weights));
        (outline.connections).extend(layer.connections().map(Connection::without_weights));
        outline.feed_forwards = first..first + outline.routings.len();
        Ok(())
    }

    pub(crate) fn finish(self) -> Result<PlacedBackbone> {
        if let DecoderSite::FullGpu(size) = self.site {
            let _busy = self.machine.loading();
            self.resident.reserve(size)?;
        }
        Ok(PlacedBackbone {
            machine: self.machine,
            home: self.home,
            resident: self.resident.into(),
            outline: self.outline,
        })
    }
}
