//! Where the ranks are, and how each is started and reached.

mod loopback;
mod simulated;

use std::path::PathBuf;

pub(crate) use simulated::Simulated;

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
