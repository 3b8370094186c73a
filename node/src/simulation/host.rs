//! One simulated machine: what ails it, and what outlasts a crash.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use partita_engine::{Device, Placer};

use super::{Machine, disk::MemoryDisk, processor::Processor};
use crate::{protocol::RankInfo, rank::Rank};

/// How often whatever waits on a machine's condition looks at it again.
pub(super) const GLANCE: Duration = Duration::from_millis(50);

/// A run has one thread; its locks are only there because the actors' traits ask for `Sync`.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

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
        let info = RankInfo {
            release: crate::protocol::version().release,
            device: format!("simulated machine {name}"),
            operations: machine.operations.clone(),
            memory: machine.memory,
            memory_pool: None,
            gpu: None,
            caches: false,
            socket_buffer: None,
        };
        let executor = Arc::new(Processor::new(self.clone(), machine.compute_time));
        Rank {
            placer: Placer::new(device.clone(), Default::default()),
            executor,
            disk: None,
            info,
        }
    }
}
