//! What the coordinator tells the outside world, readable without waiting for a step to end.

use std::sync::{Arc, Mutex};

use tokio::sync::broadcast;

use crate::{Event, Progress, RankStatus, Status};

/// Events that a slow listener may fall behind by before it misses some.
const EVENT_BACKLOG: usize = 256;

pub(crate) struct Monitor {
    status: Mutex<Status>,
    events: broadcast::Sender<Event>,
    progress: Arc<dyn Fn(Progress) + Send + Sync>,
}

impl Monitor {
    pub(crate) fn new(
        names: impl IntoIterator<Item = String>,
        progress: Arc<dyn Fn(Progress) + Send + Sync>,
    ) -> Arc<Self> {
        let ranks = names.into_iter().map(|name| RankStatus { name, ..Default::default() });
        let status = Mutex::new(Status { ranks: ranks.collect(), ..Default::default() });
        Arc::new(Self { status, events: broadcast::Sender::new(EVENT_BACKLOG), progress })
    }

    pub(crate) fn update<T>(&self, change: impl FnOnce(&mut Status) -> T) -> T {
        change(&mut self.status.lock().unwrap_or_else(|poisoned| poisoned.into_inner()))
    }

    pub(crate) fn status(&self) -> Status {
        self.update(|status| status.clone())
    }

    pub(crate) fn subscribe(&self) -> broadcast::Receiver<Event> {
        self.events.subscribe()
    }

    pub(super) fn announce(&self, event: Event) {
        match event {
            Event::RankJoined { .. } | Event::Settled => tracing::info!("{event}"),
            _ => tracing::warn!("{event}"),
        }
        let _ = self.events.send(event);
    }

    pub(super) fn progress(&self, progress: Progress) {
        (self.progress)(progress);
    }
}
