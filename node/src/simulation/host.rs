//! One simulated machine: what ails it, and what outlasts a crash.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use partita_engine::{Device, Placer};

use super::{Machine, disk::MemoryDisk, processor::Processor};
use crate::{
    protocol::RankInfo,
    rank::{Rank, describe},
    runtime::lock,
};

/// How often whatever waits on a machine's condition looks at it again.
pub(super) const GLANCE: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct Host {
    pub condition: Mutex<Condition>,
    pub disk: Arc<MemoryDisk>,
}

#[derive(Default)]
pub(super) struct Condition {
    pub frozen: bool,
    pub hung: bool,
    pub broken: bool,
    pub fails_reads: bool,
    /// When it last woke from a pause.
    pub woke: Option<Duration>,
    /// Added to its next computation.
    pub backlog: Duration,
}

impl Host {
    pub(super) fn is_frozen(&self) -> bool {
        lock(&self.condition).frozen
    }

    pub(super) async fn thawed(&self) {
        while self.is_frozen() {
            tokio::time::sleep(GLANCE).await;
        }
    }

    /// A rank as it is when its process has just started.
    pub(super) fn boot(self: &Arc<Self>, name: &str, machine: &Machine, device: &Device) -> Rank {
        let mut info = RankInfo {
            device: format!("simulated machine {name}"),
            operations: machine.operations.clone(),
            memory: machine.memory,
            ..describe(device)
        };
        info.mixers.retain(|mixer| !machine.lacks.contains(mixer));
        info.formats
            .retain(|format| !machine.lacks.contains(format));
        info.max_rows = machine.max_rows.unwrap_or(info.max_rows);
        let executor = Arc::new(Processor::new(self.clone(), machine.compute_time));
        Rank::new(
            Placer::new(device.clone(), Default::default()),
            executor,
            info,
        )
    }
}
