//! Where the ranks are, and how each is started and reached.

mod calibration;
mod checkup;
mod file;
mod folders;
mod keys;
mod loopback;
mod network;
mod options;
mod preview;
mod scale;
mod seating;
mod simulated;
mod slurm;
mod spec;
mod ssh;
mod started;

use std::path::PathBuf;

pub use checkup::RankCheckup;
pub use file::ClusterFileError;
pub use keys::{create_keys, default_keys};
pub use options::RankOptions;
pub use preview::{PlanPreview, RankPreview};
pub use scale::ScalePreview;
pub(crate) use simulated::Simulated;
pub use slurm::Slurm;
pub use spec::{Cluster, Job, RankSpec};

pub use crate::rank::Listener;
use crate::{DeviceChoice, Result, coordinator::Seat, rank::Hardware};

/// What the user has said of the coordinator's machine.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Machine {
    pub device: DeviceChoice,
    /// For all of its ranks together.
    pub threads: Option<usize>,
    pub gpu_memory: Option<u64>,
}

/// The seats of a cluster, none of them filled yet.
pub(crate) struct Seating {
    /// For the decoder, and for the coordinator's own rank if it has one.
    pub home: Hardware,
    pub seats: Vec<Seat>,
    /// Where plans are remembered between runs.
    pub plans: Option<PathBuf>,
}

/// A description of some ranks.
pub(crate) trait Topology: Send + Sync {
    fn seating(&self, machine: Machine) -> Result<Seating>;
}
