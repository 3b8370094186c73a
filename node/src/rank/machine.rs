//! What this machine offers a rank.

use std::{fmt, path::PathBuf, str::FromStr, sync::Arc};

use partita_engine::{CpuOptions, Device, ExpertsOn, Placer, PlacerOptions};
use serde::{Deserialize, Serialize};
use sysinfo::System;

use super::{Rank, profiles::Profiles};
use crate::{
    Error, Result,
    limits::MAX_THREADS,
    protocol::{GpuOffer, RankInfo},
    runtime::Executor,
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
    /// The folder under which profiles are kept.
    pub cache: Option<PathBuf>,
}

impl Hardware {
    /// Opens the devices, which can take a moment.
    pub(crate) fn open(&self, executor: Arc<dyn Executor>) -> Result<Rank> {
        let placer = self.placer()?;
        // Machines cloned from one image share a name, but hardly the second of their boot.
        let (host, boot) = (
            System::host_name().unwrap_or_default(),
            System::boot_time().unwrap_or(0),
        );
        let pool = |memory: String| format!("{memory} of {host}, booted at {boot}");
        let gpu = |memory| GpuOffer {
            memory,
            pool: pool(match (self.gpu_memory, self.device) {
                // A bound is this rank's alone, so no other may name its pool.
                (Some(_), _) => format!("bound {:x}", rand::random::<u64>()),
                (None, DeviceChoice::Gpu(Some(index))) => format!("GPU {index}"),
                (None, _) => "GPU 0".into(),
            }),
        };
        let info = RankInfo {
            release: crate::protocol::version().release,
            device: placer.main_device().name(),
            operations: placer.main_device().operations().to_vec(),
            memory: self.memory.unwrap_or_else(free_memory),
            memory_pool: self.memory.is_none().then(|| pool("RAM".into())),
            gpu: placer.gpu_budget().map(gpu),
            caches: false,
            socket_buffer: None,
        };
        Ok(Rank {
            placer,
            executor,
            disk: None,
            info,
        })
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
            DeviceChoice::Gpu(index) => Ok(with(Some(self.open_gpu(index)?))),
            DeviceChoice::Auto => {
                let opened = best_gpu(false)
                    .map(|index| self.open_gpu(Some(index)))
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

/// Free RAM, within the process's cgroup, less a tenth for activations and everything else.
/// Unbounded on a system that does not say.
pub(super) fn free_memory() -> u64 {
    let Ok(mut system) = System::new() else {
        return u64::MAX;
    };
    system.refresh_memory();
    let own = sysinfo::get_current_pid().ok().and_then(|pid| {
        system.refresh_processes(sysinfo::ProcessesToUpdate::Some(&[pid]), false);
        system.process(pid)?.cgroup_limits()
    });
    // A cgroup's own "free" counts the file cache as used, though that gives way.
    let allowed = own.map_or(u64::MAX, |limits| {
        limits.total_memory.saturating_sub(limits.rss)
    });
    system.available_memory().min(allowed) / 10 * 9
}

/// Hands freed memory back to the system, which glibc does not do for blocks under 32 MiB.
#[allow(unsafe_code)]
pub(super) fn return_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it takes no pointer, and touches only memory that has been freed.
    unsafe {
        libc::malloc_trim(0);
    }
}
