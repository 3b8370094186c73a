//! What the coordinator tells the outside world, readable without waiting for a step to end.

use std::sync::{Arc, Mutex, PoisonError};

use partita_engine::Trace;
use tokio::{sync::broadcast, time::Instant};

use crate::{Event, Progress, RankStatus, Status};

/// Events that a slow listener may fall behind by before it misses some.
const EVENT_BACKLOG: usize = 256;

pub(crate) struct Monitor {
    status: Mutex<Status>,
    events: broadcast::Sender<Event>,
    progress: Arc<dyn Fn(Progress) + Send + Sync>,
    /// `None` unless a timeline is wanted.
    waits: Mutex<Option<Vec<Waited>>>,
}

/// A time in which the coordinator had nothing to do but wait for a rank.
#[derive(Clone, Copy)]
pub(super) struct Waited {
    pub seat: usize,
    pub start: Instant,
    pub end: Instant,
}

impl Monitor {
    pub(crate) fn new(
        names: impl IntoIterator<Item = String>,
        progress: Arc<dyn Fn(Progress) + Send + Sync>,
    ) -> Arc<Self> {
        let ranks = names.into_iter().map(|name| RankStatus {
            name,
            ..Default::default()
        });
        let status = Mutex::new(Status {
            ranks: ranks.collect(),
            ..Default::default()
        });
        let events = broadcast::Sender::new(EVENT_BACKLOG);
        Arc::new(Self {
            status,
            events,
            progress,
            waits: Mutex::default(),
        })
    }

    pub(crate) fn update<T>(&self, change: impl FnOnce(&mut Status) -> T) -> T {
        change(&mut self.status.lock().unwrap_or_else(PoisonError::into_inner))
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

    pub(super) fn waited(&self, wait: Waited) {
        self.update(|status| status.ranks[wait.seat].wait_time += wait.end - wait.start);
        let mut waits = self.waits.lock().unwrap_or_else(PoisonError::into_inner);
        waits
            .iter_mut()
            .filter(|all| all.len() < Trace::MAX_LAPS)
            .for_each(|all| all.push(wait));
    }

    /// Forgets the waits so far, and keeps those to come if they are `wanted`.
    pub(super) fn record_waits(&self, wanted: bool) {
        *self.waits.lock().unwrap_or_else(PoisonError::into_inner) = wanted.then(Vec::new);
    }

    pub(super) fn waits(&self) -> Vec<Waited> {
        self.waits
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .clone()
            .unwrap_or_default()
    }

    pub(super) fn progress(&self, progress: Progress) {
        (self.progress)(progress);
    }
}
