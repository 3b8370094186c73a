//! All that a coordinator is handed: its work, its ranks, and its ways to reach the world.

use std::{path::PathBuf, sync::Arc, time::Duration};

use futures::future::BoxFuture;
use partita_engine::{DecoderSite, Workload};
use partita_transport::Link;

use super::{Habits, Lodging, Monitor};
use crate::{Result, rank::Rank, scheduler::Capacity};

pub(crate) struct Setup {
    pub workload: Workload,
    /// In the order of the reduce.
    pub seats: Vec<Seat>,
    /// The decoder's devices and executor, which the coordinator's own rank shares.
    pub home: Rank,
    /// `None` without a model.
    pub lodging: Option<Lodging>,
    pub habits: Habits,
    /// Whether to measure the ranks even where shares leave nothing to decide.
    pub always_measure: bool,
    /// Where plans are remembered between runs.
    pub plans: Option<PathBuf>,
    pub faults: Vec<Fault>,
    pub monitor: Arc<Monitor>,
}

/// A place in the cluster, which one rank after another may fill.
#[derive(Clone)]
pub(crate) struct Seat {
    pub name: String,
    pub share: Option<f64>,
    /// A bound on its shard, beside the one that the rank itself reports.
    pub memory: Option<u64>,
    /// How long the rank may be silent.
    pub patience: Duration,
    /// `None` for the coordinator's own rank, of which there is at most one.
    pub connector: Option<Arc<dyn Connector>>,
}

/// Starts a rank, if that is Partita's to do, and connects to it. Called again after each loss.
pub(crate) trait Connector: Send + Sync {
    /// Must give up by itself in reasonable time, with an error that names the cause.
    fn connect(&self, patience: Duration) -> BoxFuture<'_, Result<Connection>>;
}

pub(crate) struct Connection {
    pub link: Link,
    /// Ready, with the cause, if the rank is seen to end. Dropping it stops a rank that was started.
    pub ended: BoxFuture<'static, String>,
}

/// A scripted loss, for tests.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Fault {
    pub seat: usize,
    /// Counted over all requests.
    pub after_tokens: u64,
}

impl Setup {
    /// `None` without a model.
    pub(crate) fn capacity(&self) -> Option<Capacity> {
        self.lodging.map(|lodging| lodging.capacity)
    }

    /// Whether the rank in `seat` has the very GPU that the decoder is on.
    pub(super) fn shares_decoders_gpu(&self, seat: usize) -> bool {
        let on_gpu = self
            .lodging
            .is_some_and(|lodging| lodging.site != DecoderSite::Cpu);
        on_gpu && self.seats[seat].connector.is_none()
    }
}
