//! The CPU as a device. docs/cpu.md explains the layouts and kernels.
//!
//! From the bottom up: `simd` has the instructions, `pool` and `tasks` the threads, and `matmul`
//! the matrix products. `experts`, `head` and `backbone` are what the device makes resident.
#![allow(
    clippy::needless_range_loop,
    reason = "kernels count registers, which must be unrolled"
)]

mod activation;
mod backbone;
mod experts;
mod head;
mod matmul;
mod mixers;
mod norm;
mod pool;
mod router;
mod simd;
mod streams;
mod tasks;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex, MutexGuard};

use simd::Isa;
use tasks::{Progress, Team, Worker};

use crate::{
    device::{Backend, Device, ResidentBackbone, ResidentHead, ResidentShard},
    error::{Error, Result},
    grouped::LayerShard,
    sync::lock,
    weights::Matrix,
};

/// More than any machine has cores.
const MAX_THREADS: usize = 1024;

/// How to compute on the CPU.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CpuOptions {
    /// How many threads compute, the calling one included. By default, one for each core.
    pub threads: usize,
    /// Whether threads spin briefly before they sleep. Turn it off if they outnumber the cores.
    pub spin: bool,
}

impl Default for CpuOptions {
    fn default() -> Self {
        Self {
            threads: std::thread::available_parallelism().map_or(1, usize::from),
            spin: true,
        }
    }
}

impl CpuOptions {
    /// So many threads, which `spin` or not.
    pub fn new(threads: usize, spin: bool) -> Self {
        Self { threads, spin }
    }
}

impl Device {
    /// The CPU, with the best instructions that it has. Calls from several threads take turns.
    pub fn cpu(options: CpuOptions) -> Result<Self> {
        Ok(Self(Arc::new(Cpu::new(Isa::supported()[0], &options)?)))
    }
}

/// One for each instruction set that this machine has, with various numbers of threads.
#[cfg(test)]
fn test_cpus() -> impl Iterator<Item = Cpu> {
    let cpu = |(isa, threads)| {
        Cpu::new(
            isa,
            &CpuOptions {
                threads,
                spin: false,
            },
        )
        .unwrap()
    };
    Isa::supported()
        .into_iter()
        .zip([3, 1, 2].into_iter().cycle())
        .map(cpu)
}

#[cfg(test)]
pub(crate) fn test_devices() -> Vec<Device> {
    test_cpus().map(|cpu| Device(Arc::new(cpu))).collect()
}

#[derive(Clone)]
struct Cpu {
    isa: Isa,
    /// One for each thread.
    progress: Arc<[Arc<Progress>]>,
    workspace: Arc<Mutex<Workspace>>,
}

/// The threads, and the buffers that one computation after another reuses.
struct Workspace {
    team: Team,
    rows: Vec<f32>,
    product: matmul::Product,
    experts: experts::Buffers,
    mixers: mixers::Scratch,
}

impl Cpu {
    fn new(isa: Isa, &CpuOptions { threads, spin }: &CpuOptions) -> Result<Self> {
        if !(1..=MAX_THREADS).contains(&threads) {
            let problem = format!("the CPU computes on 1 to {MAX_THREADS} threads, not {threads}");
            return Err(Error::Input(problem));
        }
        let progress: Arc<[Arc<Progress>]> = (0..threads).map(|_| Arc::default()).collect();
        let worker = |thread: usize| Worker::new(isa, progress[thread].clone());
        let team = Team::new(worker(0), (1..threads).map(worker), spin).map_err(|cause| {
            let problem = format!("cannot start {threads} threads ({cause}); ask for fewer");
            Error::Device {
                device: "the CPU".into(),
                problem,
            }
        })?;
        let workspace = Workspace {
            team,
            rows: Vec::new(),
            product: matmul::Product::default(),
            experts: experts::Buffers::default(),
            mixers: mixers::Scratch::default(),
        };
        Ok(Self {
            isa,
            progress,
            workspace: Arc::new(Mutex::new(workspace)),
        })
    }

    /// Waits for this caller's turn to compute.
    fn workspace(&self) -> MutexGuard<'_, Workspace> {
        lock(&self.workspace)
    }
}

impl Backend for Cpu {
    fn name(&self) -> String {
        let plural = if self.threads() == 1 { "" } else { "s" };
        format!(
            "CPU ({}, {} thread{plural})",
            self.isa.name(),
            self.threads()
        )
    }

    fn mixers(&self) -> &[&'static str] {
        mixers::KINDS
    }

    fn threads(&self) -> usize {
        self.progress.len()
    }

    fn progress(&self) -> u64 {
        self.progress.iter().map(|thread| thread.count()).sum()
    }

    fn load_shard(&self, shard: &LayerShard) -> Result<Box<dyn ResidentShard>> {
        Ok(Box::new(experts::Experts::load(self, shard)?))
    }

    fn load_head(&self, head: &Matrix) -> Result<Box<dyn ResidentHead>> {
        Ok(Box::new(head::Head::load(self, head)?))
    }

    fn new_backbone(&self) -> Box<dyn ResidentBackbone> {
        Box::new(backbone::CpuBackbone::new(self))
    }
}
