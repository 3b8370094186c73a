//! Where the ranks are, and how each is started and reached.

mod calibration;
mod description;
mod file;
mod folders;
mod joining;
mod keys;
mod load_settings;
mod loopback;
mod network;
mod options;
mod ping;
mod simulated;
mod slurm;
mod spec;
mod ssh;
mod started;
mod topology;

use std::path::PathBuf;

pub use description::Description;
pub use file::ClusterFileError;
pub use joining::{Invitation, JoinOptions, JoinedMachines};
pub(crate) use joining::{Reception, ReceptionSettings};
pub use keys::{create_keys, default_keys};
pub use load_settings::LoadSettings;
pub use options::RankOptions;
pub use ping::ping;
pub(crate) use simulated::{Simulated, ThisMachine};
pub use slurm::Slurm;
pub use spec::{Cluster, Job, RankSpec};

use crate::{
    DeviceChoice, Result, Split,
    group::{Described, Slot},
    rank::Hardware,
};

/// What the user has said of the coordinator's machine.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Machine {
    pub device: DeviceChoice,
    /// For all of its ranks together.
    pub threads: Option<usize>,
    pub gpu_memory: Option<u64>,
}

/// The ranks of a cluster, none of them reached yet.
pub(crate) struct Ranks {
    /// For the coordinator, and for its own rank if it has one.
    pub home: Hardware,
    pub slots: Vec<Slot>,
    pub described: Vec<Described>,
    /// Where plans are remembered between runs.
    pub plans: Option<PathBuf>,
    /// These two apply unless the builder is given others.
    pub split: Split,
    pub stages: Option<usize>,
    pub reception: ReceptionSettings,
}

/// A description of some ranks.
pub(crate) trait Topology: Send + Sync {
    fn ranks(&self, machine: Machine) -> Result<Ranks>;
}
