//! A machine's CPU and GPU as one device, which places each operation and accounts for it.

mod calibrator;
mod experts;
mod head;
mod machine;
mod step;

use std::sync::Arc;

use calibrator::Calibrator;
pub use calibrator::{Calibration, Speeds};
use machine::Machine;

use super::{ExpertStatistics, Offload, ProfileStore, Recording, Trace, ledger::Ledger};
use crate::{
    decoder::Decoder,
    device::{Device, LoadedHead, LoadedShard},
    error::{Error, Result},
    grouped::LayerShard,
    model::Model,
    weights::Matrix,
};

/// Where experts are computed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ExpertsOn {
    /// Wherever they are predicted to be faster.
    #[default]
    Auto,
    /// All lie in RAM, and the CPU computes them.
    Cpu,
    /// Those that do not fit on the GPU stream through it, however few the rows.
    Gpu,
}

/// What a [`Placer`] has beside its CPU.
#[derive(Clone, Default)]
pub struct PlacerOptions {
    /// Without one, everything runs on the CPU.
    pub gpu: Option<Device>,
    /// Overrules the placing of experts.
    pub experts: ExpertsOn,
    /// Without one, nothing is measured unless that is asked for.
    pub profiles: Option<Arc<dyn ProfileStore>>,
}

/// Where a decoder's weights and KV cache lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DecoderSite {
    /// In RAM.
    Cpu,
    /// On the GPU, with a cache that grows as it is used.
    Gpu,
    /// On a GPU that has no room to copy a growing cache, which is therefore taken at once.
    FullGpu {
        /// Of the KV cache.
        pages: usize,
        /// Recurrent ones.
        states: usize,
    },
}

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

    /// A number that keeps growing while either device works.
    pub fn progress(&self) -> u64 {
        self.machine
            .units()
            .map(|unit| unit.device.progress())
            .sum()
    }

    /// Makes a parcel resident: `spill` in RAM and the rest, if it fits, on the GPU.
    pub fn load_shard(&self, parcel: &LayerShard, spill: &Offload) -> Result<LoadedShard> {
        let placed = experts::PlacedShard::load(&self.machine, parcel, spill)?;
        self.calibrator.note(placed.format(), placed.has_choices());
        Ok(LoadedShard::new(parcel, Box::new(placed)))
    }

    /// Makes some rows of an output head resident: on the GPU, unless they spill or do not fit.
    pub fn load_head(&self, head: &Matrix, spill: &Offload) -> Result<LoadedHead> {
        let placed = head::PlacedHead::load(&self.machine, head, spill)?;
        Ok(LoadedHead {
            hidden: head.columns(),
            resident: Box::new(placed),
        })
    }

    /// Loads all of `model` but its experts and its head.
    pub fn load_decoder(&self, model: &Arc<Model>, site: DecoderSite) -> Result<Decoder> {
        Ok(Decoder::new(
            model,
            Arc::new(step::PlacedTrunk::load(&self.machine, model, site)?),
        ))
    }

    /// Forgets the account so far, and starts a new one.
    pub fn record(&self, recording: Recording) {
        *self.machine.ledger() = Ledger::open(recording);
        if recording != Recording::Off {
            self.calibrator.want();
        }
    }

    /// What has run since [`Placer::record`].
    pub fn trace(&self) -> Trace {
        self.machine
            .ledger()
            .as_ref()
            .map(Ledger::trace)
            .unwrap_or_default()
    }

    /// The routes that its decoders have handed to the host since the last call.
    pub fn take_statistics(&self) -> ExpertStatistics {
        std::mem::take(&mut self.machine.usage())
    }
}

impl Machine {
    /// `on_gpu` if there is a GPU, it is `wanted`, and it has the memory.
    fn try_gpu<T>(
        &self,
        wanted: bool,
        on_gpu: impl FnOnce(&Device) -> Result<T>,
    ) -> Result<Option<T>> {
        match self
            .gpu
            .as_ref()
            .filter(|_| wanted)
            .map(|gpu| on_gpu(&gpu.device))
            .transpose()
        {
            Err(cause @ Error::OutOfMemory { .. }) => {
                tracing::info!("some weights stay in RAM: {cause}");
                Ok(None)
            }
            loaded => loaded,
        }
    }
}
