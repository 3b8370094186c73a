//! What this machine offers a rank.

use std::{fmt, str::FromStr, sync::Arc};

use partita_engine::{CpuOptions, Device};
use serde::{Deserialize, Serialize};
use sysinfo::System;

use super::Rank;
use crate::{Error, Result, limits::MAX_THREADS, protocol::RankInfo, runtime::Executor};

/// What a rank computes on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum DeviceChoice {
    /// The processor.
    #[default]
    Cpu,
    /// The adapter with this index, or the best one; a software adapter will do.
    Gpu(Option<usize>),
    /// A real GPU if there is one, and otherwise the processor.
    Auto,
}

impl FromStr for DeviceChoice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let unknown =
            || Error::Settings(format!("`{text}` is not a device: use cpu, gpu, gpu:N or auto"));
        match text.trim().to_lowercase().as_str() {
            "cpu" => Ok(Self::Cpu),
            "gpu" => Ok(Self::Gpu(None)),
            "auto" => Ok(Self::Auto),
            other => {
                let index = other.strip_prefix("gpu:").and_then(|index| index.trim().parse().ok());
                index.map(|index| Self::Gpu(Some(index))).ok_or_else(unknown)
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
}

/// A device, with the memory that is free on it and a name for that memory.
struct Opened {
    device: Device,
    free: u64,
    pool: String,
}

impl Hardware {
    /// Opens the device, which can take a moment.
    pub(crate) fn open(&self, executor: Arc<dyn Executor>) -> Result<Rank> {
        let Opened { device, free, pool } = match self.device {
            DeviceChoice::Cpu => self.open_cpu()?,
            DeviceChoice::Gpu(index) => self.open_gpu(index)?,
            DeviceChoice::Auto => match real_gpu() {
                Some(index) => self.open_gpu(Some(index))?,
                None => self.open_cpu()?,
            },
        };
        let host = System::host_name().unwrap_or_default();
        let info = RankInfo {
            release: crate::protocol::version().release,
            device: device.name(),
            operations: device.operations().to_vec(),
            memory: self.memory.unwrap_or(free),
            // Machines cloned from one image share a name, but hardly the second of their boot.
            memory_pool: (self.memory.is_none()).then(|| {
                format!("{pool} of {host}, booted at {}", System::boot_time().unwrap_or(0))
            }),
            caches: false,
            socket_buffer: None,
        };
        Ok(Rank { device, executor, disk: None, info })
    }

    pub(crate) fn cpu(&self) -> Result<Device> {
        let Self { threads, spin, .. } = *self;
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(Error::Settings(format!(
                "a rank has 1 to {MAX_THREADS} threads, not {threads}"
            )));
        }
        Ok(Device::cpu(CpuOptions { threads, spin })?)
    }

    fn open_cpu(&self) -> Result<Opened> {
        Ok(Opened { device: self.cpu()?, free: free_memory(), pool: "RAM".into() })
    }

    #[cfg(feature = "gpu")]
    fn open_gpu(&self, index: Option<usize>) -> Result<Opened> {
        let options = partita_engine::GpuOptions { index, memory: self.gpu_memory };
        let device = Device::gpu(options)?;
        let adapters = partita_engine::adapters();
        let best = || adapters.iter().find(|adapter| !adapter.software).or(adapters.first());
        let adapter = index.map_or_else(best, |index| adapters.get(index));
        // Where the driver does not say, the device itself reports when it is full.
        let free = self.gpu_memory.or(adapter.and_then(|adapter| adapter.free_memory));
        let pool = format!("GPU {}", adapter.map_or(0, |adapter| adapter.index));
        // A bound is this rank's alone, so no other may name its pool.
        let pool = self.gpu_memory.map_or(pool, |_| format!("bound {:x}", rand::random::<u64>()));
        Ok(Opened { device, free: free.unwrap_or_else(free_memory), pool })
    }

    #[cfg(not(feature = "gpu"))]
    fn open_gpu(&self, _index: Option<usize>) -> Result<Opened> {
        let _ = self.gpu_memory;
        Err(Error::Settings("this build has no GPU support: turn on the `gpu` feature".into()))
    }
}

#[cfg(feature = "gpu")]
fn real_gpu() -> Option<usize> {
    partita_engine::adapters().iter().find(|adapter| !adapter.software).map(|adapter| adapter.index)
}

#[cfg(not(feature = "gpu"))]
fn real_gpu() -> Option<usize> {
    None
}

/// Free RAM, within the process's cgroup, less a tenth for activations and everything else.
/// Unbounded on a system that does not say.
pub(super) fn free_memory() -> u64 {
    let Ok(mut system) = System::new() else { return u64::MAX };
    system.refresh_memory();
    let own = sysinfo::get_current_pid().ok().and_then(|pid| {
        system.refresh_processes(sysinfo::ProcessesToUpdate::Some(&[pid]), false);
        system.process(pid)?.cgroup_limits()
    });
    // A cgroup's own "free" counts the file cache as used, though that gives way.
    let allowed = own.map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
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
