//! What this machine offers a rank.

use std::{fmt, path::PathBuf, str::FromStr, sync::Arc};

use partita_engine::{CpuOptions, Device, ExpertsOn, MAX_STEP_ROWS, Placer, PlacerOptions};
use serde::{Deserialize, Serialize};
use sysinfo::System;

use super::{Rank, free_memory, numa, profiles::Profiles};
use crate::{
    Error, Result,
    limits::MAX_THREADS,
    protocol::{GpuOffer, RankInfo},
    runtime::Threads,
};

/// What a rank computes on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum DeviceChoice {
    /// The processor.
    Cpu,
    /// The adapter with this index, or the best one; a software adapter will do. What does not fit
    /// on it stays with the processor.
    Gpu(Option<usize>),
    /// As `Gpu` if there is a real one that is not known to be the slower, and otherwise `Cpu`.
    #[default]
    Auto,
}

impl FromStr for DeviceChoice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let unknown = || {
            Error::Settings(format!(
                "`{text}` is not a device: use cpu, gpu, gpu:N or auto"
            ))
        };
        match text.trim().to_lowercase().as_str() {
            "cpu" => Ok(Self::Cpu),
            "gpu" => Ok(Self::Gpu(None)),
            "auto" => Ok(Self::Auto),
            other => {
                let index = other
                    .strip_prefix("gpu:")
                    .and_then(|index| index.trim().parse().ok());
                index
                    .map(|index| Self::Gpu(Some(index)))
                    .ok_or_else(unknown)
            }
        }
    }
}

impl fmt::Display for DeviceChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Gpu(None) => f.write_str("gpu"),
            Self::Gpu(Some(index)) => write!(f, "gpu:{index}"),
            Self::Auto => f.write_str("auto"),
        }
    }
}

/// The cores that this process may use, within its affinity and its cgroup's quota.
pub(crate) fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// The part of a machine that one rank is to use.
#[derive(Clone, Debug)]
pub(crate) struct Hardware {
    pub device: DeviceChoice,
    pub threads: usize,
    /// False when the machine's threads outnumber its cores.
    pub spin: bool,
    /// `None` for what is free.
    pub memory: Option<u64>,
    /// `None` for what is free.
    pub gpu_memory: Option<u64>,
    pub experts: ExpertsOn,
    /// The NUMA node whose cores and memory it is to use.
    pub numa: Option<usize>,
    /// Its number among the ranks of its machine, by which they choose different GPUs.
    pub neighbour: usize,
    /// The folder under which profiles are kept.
    pub cache: Option<PathBuf>,
}

impl Hardware {
    /// Opens the devices, which can take a moment. It must run on the thread that the rank is to
    /// have. `networked` says whether that thread has other ranks' messages to carry.
    pub(crate) fn open(&self, networked: bool) -> Result<Rank> {
        self.numa.map(numa::bind).transpose()?;
        let executor = Threads::start(networked, self.spin)?;
        let placer = self.placer()?;
        // Machines cloned from one image share a name, but hardly the second of their boot.
        let host = System::host_name().unwrap_or_default();
        let boot = System::boot_time().unwrap_or(0);
        let pool = |memory: String| format!("{memory} of {host}, booted at {boot}");
        let gpu = |memory| GpuOffer {
            memory,
            shares_ram: placer.gpu_shares_ram(),
            pool: pool(match self.gpu_memory {
                // A bound is this rank's alone, so no other may name its pool.
                Some(_) => format!("bound {:x}", rand::random::<u64>()),
                None => format!("GPU {}", gpu_address(self.gpu_index())),
            }),
        };
        let info = RankInfo {
            memory: self.memory.unwrap_or_else(free_memory),
            memory_pool: self.memory.is_none().then(|| pool("RAM".into())),
            gpu: placer.gpu_budget().map(gpu),
            ..describe(placer.main_device())
        };
        Ok(Rank::new(placer, executor, info))
    }

    pub(crate) fn placer(&self) -> Result<Placer> {
        let Self {
            threads,
            spin,
            experts,
            ..
        } = *self;
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(Error::Settings(format!(
                "a rank has 1 to {MAX_THREADS} threads, not {threads}"
            )));
        }
        let cpu = Device::cpu(CpuOptions::new(threads, spin))?;
        let profiles = self
            .cache
            .as_ref()
            .map(|it| Arc::new(Profiles(it.join("profiles"))) as _);
        let options = PlacerOptions {
            gpu: None,
            experts,
            profiles,
        };
        let with = |gpu| {
            Placer::new(
                cpu.clone(),
                PlacerOptions {
                    gpu,
                    ..options.clone()
                },
            )
        };
        match self.device {
            DeviceChoice::Cpu => Ok(with(None)),
            DeviceChoice::Gpu(_) => Ok(with(Some(self.open_gpu(self.gpu_index())?))),
            DeviceChoice::Auto => {
                let opened = best_gpu(false)
                    .map(|_| self.open_gpu(self.gpu_index()))
                    .transpose();
                let gpu =
                    opened.inspect_err(|cause| tracing::warn!("the GPU is not used: {cause}"));
                let placer = with(gpu.ok().flatten());
                if !placer.gpu_is_slower() {
                    return Ok(placer);
                }
                tracing::warn!(
                    "{} is not used: it was slower than the CPU; `partita calibrate` measures again",
                    placer.main_device().name()
                );
                Ok(with(None))
            }
        }
    }

    /// `None` for the engine's default.
    fn gpu_index(&self) -> Option<usize> {
        match self.device {
            DeviceChoice::Gpu(Some(index)) => Some(index),
            _ if self.neighbour == 0 => None,
            _ => real_gpus().into_iter().cycle().nth(self.neighbour),
        }
    }

    #[cfg(feature = "gpu")]
    fn open_gpu(&self, index: Option<usize>) -> Result<Device> {
        let mut options = partita_engine::GpuOptions::default();
        (options.index, options.memory) = (index, self.gpu_memory);
        Ok(Device::gpu(options)?)
    }

    #[cfg(not(feature = "gpu"))]
    fn open_gpu(&self, _index: Option<usize>) -> Result<Device> {
        Err(Error::Settings(
            "this build has no GPU support: turn on the `gpu` feature".into(),
        ))
    }
}

/// The index of the best adapter, which may be a `software` one or not.
#[cfg(feature = "gpu")]
pub(crate) fn best_gpu(software: bool) -> Option<usize> {
    partita_engine::adapters()
        .iter()
        .position(|adapter| software || !adapter.software)
}

#[cfg(not(feature = "gpu"))]
pub(crate) fn best_gpu(_software: bool) -> Option<usize> {
    None
}

/// What an adapter is called by every process of the machine.
#[cfg(feature = "gpu")]
fn gpu_address(index: Option<usize>) -> String {
    let index = index.unwrap_or_else(partita_engine::default_adapter);
    let address = partita_engine::adapters()
        .into_iter()
        .nth(index)
        .map(|adapter| adapter.pci_address);
    address
        .filter(|address| !address.is_empty())
        .unwrap_or_else(|| index.to_string())
}

#[cfg(not(feature = "gpu"))]
fn gpu_address(_index: Option<usize>) -> String {
    String::new()
}

/// The indices of the adapters that are real GPUs with memory of their own, the best first.
#[cfg(feature = "gpu")]
pub(crate) fn real_gpus() -> Vec<usize> {
    let adapters = partita_engine::adapters();
    // One card may be listed once for each backend.
    let is_card = |it: &&partita_engine::Adapter| {
        !it.software && !it.shares_ram && it.backend == adapters[0].backend
    };
    adapters
        .iter()
        .filter(is_card)
        .map(|adapter| adapter.index)
        .collect()
}

#[cfg(not(feature = "gpu"))]
pub(crate) fn real_gpus() -> Vec<usize> {
    Vec::new()
}

/// What a rank on `device` can do. Its memory is left to the caller.
pub(crate) fn describe(device: &Device) -> RankInfo {
    RankInfo {
        release: crate::protocol::version().release,
        device: device.name(),
        operations: device.operations().to_vec(),
        formats: device
            .formats()
            .iter()
            .map(|format| format!("{format:?}"))
            .collect(),
        mixers: device.mixers().into_iter().map(String::from).collect(),
        max_rows: MAX_STEP_ROWS,
        ..RankInfo::default()
    }
}
