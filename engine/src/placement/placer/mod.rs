//! A machine's CPU and GPU as one device, which places each operation and traces it.

mod activations;
mod backbone;
mod calibrator;
mod experts;
mod head;
mod machine;
mod meter;

use std::sync::Arc;

pub(crate) use activations::PlacedActivations;
pub use backbone::DecoderSite;
pub(crate) use backbone::{BackboneLoader, Outline, PlacedBackbone};
use calibrator::Calibrator;
pub use calibrator::{Calibration, Speeds};
pub use experts::LoadedShard;
pub use head::LoadedHead;
use machine::Machine;
pub use machine::{ExpertsOn, PlacerOptions};

use super::{ExpertStatistics, Offload, Recording, Trace, trace::Tracer};
use crate::{device::Device, error::Result, grouped::LayerShard, weights::Matrix};

/// A CPU and perhaps a GPU, which share the work. Clones are the same machine.
///
/// Dropping the last clone finishes any first measurement of the devices, and stores the profiles.
#[derive(Clone)]
pub struct Placer {
    machine: Arc<Machine>,
    calibrator: Arc<Calibrator>,
}

impl Placer {
    /// Reads the devices' profiles, if they have any.
    pub fn new(cpu: Device, options: PlacerOptions) -> Self {
        let machine = Arc::new(Machine::new(cpu, options));
        Self {
            calibrator: Arc::new(Calibrator::new(machine.clone())),
            machine,
        }
    }

    /// The GPU if there is one, or else the CPU.
    pub fn main_device(&self) -> &Device {
        &self
            .machine
            .gpu
            .as_ref()
            .unwrap_or(&self.machine.cpu)
            .device
    }

    /// The CPU alone.
    pub fn cpu(&self) -> &Device {
        &self.machine.cpu.device
    }

    /// The bytes that its GPU may use, if it has one; `u64::MAX` where nobody knows.
    pub fn gpu_budget(&self) -> Option<u64> {
        self.machine.accelerator().map(|gpu| gpu.budget())
    }

    /// Whether it has a GPU whose memory is part of the RAM: an integrated or a software one.
    pub fn gpu_shares_ram(&self) -> bool {
        self.machine
            .accelerator()
            .is_some_and(|gpu| gpu.shares_ram())
    }

    /// A number that keeps growing while either device works.
    pub fn progress(&self) -> u64 {
        self.machine
            .units()
            .map(|unit| unit.device.progress())
            .sum()
    }

    /// Makes a shard resident: `offload` in RAM and the rest, if it fits, on the GPU.
    pub fn load_shard(&self, shard: &LayerShard, offload: &Offload) -> Result<LoadedShard> {
        let shard = LoadedShard::load(&self.machine, shard, offload)?;
        self.calibrator.note(shard.format(), shard.has_choices());
        Ok(shard)
    }

    /// Makes some rows of an output head resident: on the GPU, unless they are offloaded or do not fit.
    pub fn load_head(&self, head: &Matrix, offload: &Offload) -> Result<LoadedHead> {
        LoadedHead::load(&self.machine, head, offload)
    }

    pub(crate) fn begin_backbone(&self, site: DecoderSite) -> BackboneLoader {
        BackboneLoader::new(&self.machine, site)
    }

    /// Forgets the trace so far, and starts a new one.
    pub fn record(&self, recording: Recording) {
        *self.machine.tracer() = Tracer::open(recording);
        if recording != Recording::Off {
            self.calibrator.request();
        }
    }

    /// What has run since [`Placer::record`].
    pub fn trace(&self) -> Trace {
        self.machine
            .tracer()
            .as_ref()
            .map(Tracer::trace)
            .unwrap_or_default()
    }

    /// The routes that its decoders have handed to the host since the last call.
    pub fn take_statistics(&self) -> ExpertStatistics {
        std::mem::take(&mut self.machine.statistics())
    }
}
