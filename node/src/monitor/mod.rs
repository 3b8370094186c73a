//! What the coordinator tells the outside world, readable without waiting for a step to end. Only
//! the [`Monitor`] writes the [`Status`].

mod explanation;
mod status;

use std::{
    collections::BTreeSet,
    ops::Range,
    sync::{Arc, Mutex},
};

pub use explanation::{Explanation, Placement, Timeline, Wait};
use partita_engine::Trace;
pub use status::{Event, Health, Prediction, Progress, RankState, RankStatus, Status};
use tokio::{sync::broadcast, time::Instant};

use crate::{
    StageInfo,
    protocol::{Address, LinkSpeed, RankWork},
    runtime::lock,
};

/// Events that a slow listener may fall behind by before it misses some.
const EVENT_BACKLOG: usize = 256;

pub(crate) type OnProgress = Arc<dyn Fn(Progress) + Send + Sync>;

pub(crate) struct Monitor {
    state: Mutex<State>,
    events: broadcast::Sender<Event>,
    progress: OnProgress,
}

#[derive(Default)]
struct State {
    /// Its health is that of the weights' placement alone, and its ranks go by address.
    status: Status,
    /// Addresses that belong to no rank.
    vacant: BTreeSet<Address>,
    /// Why the last step failed, if it did.
    failure: Option<String>,
    last_wait: Option<Instant>,
    /// `None` unless a timeline is wanted.
    waits: Option<Vec<Waited>>,
}

/// A time in which the coordinator had nothing to do but wait for a rank.
#[derive(Clone)]
pub(crate) struct Waited {
    pub rank: Address,
    pub time: Range<Instant>,
}

/// The weights that a rank holds, and those that it was sent since the last report.
#[derive(Clone, Copy, Default)]
pub(crate) struct Held {
    pub shard_bytes: u64,
    pub backbone_bytes: u64,
    pub shipped_bytes: u64,
    /// All that it offers.
    pub memory_bytes: u64,
}

/// The scheduler's counters, which [`Status`] describes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Counters {
    pub waiting: usize,
    pub running: usize,
    pub preemptions: u64,
    pub pages_used: usize,
    pub pages: usize,
    pub computed_tokens: u64,
    pub generated_tokens: u64,
    pub drafted_tokens: u64,
    pub accepted_tokens: u64,
}

impl Monitor {
    pub(crate) fn new(names: impl IntoIterator<Item = String>, progress: OnProgress) -> Arc<Self> {
        let ranks = names.into_iter().map(|name| RankStatus {
            name,
            ..Default::default()
        });
        let status = Status {
            ranks: ranks.collect(),
            ..Default::default()
        };
        let state = State {
            status,
            ..Default::default()
        };
        let events = broadcast::Sender::new(EVENT_BACKLOG);
        Arc::new(Self {
            state: state.into(),
            events,
            progress,
        })
    }

    pub(crate) fn status(&self) -> Status {
        let state = lock(&self.state);
        let mut status = state.status.clone();
        for &address in state.vacant.iter().rev() {
            status.ranks.remove(address);
        }
        if let Some(cause) = &state.failure {
            (status.health, status.problem) = (Health::Unavailable, Some(cause.clone()));
        }
        status
    }

    pub(crate) fn rank(&self, rank: Address) -> RankStatus {
        lock(&self.state).status.ranks[rank].clone()
    }

    pub(crate) fn subscribe(&self) -> broadcast::Receiver<Event> {
        self.events.subscribe()
    }

    /// `None` for the address of a coordinator that has no rank.
    pub(crate) fn name(&self, rank: Address) -> Option<String> {
        let state = lock(&self.state);
        let found = state.status.ranks.get(rank)?;
        (!state.vacant.contains(&rank)).then(|| found.name.clone())
    }

    /// Gives the next address to a rank of this name, or leaves it vacant.
    pub(crate) fn add_rank(&self, name: Option<String>) {
        let state = &mut *lock(&self.state);
        if name.is_none() {
            state.vacant.insert(state.status.ranks.len());
        }
        state.status.ranks.push(RankStatus {
            name: name.unwrap_or_default(),
            ..Default::default()
        });
    }

    pub(crate) fn rank_removed(&self, address: Address) {
        let rank = self.rank(address).name;
        lock(&self.state).vacant.insert(address);
        self.announce(Event::RankRemoved { rank });
    }

    pub(crate) fn progress(&self, progress: Progress) {
        (self.progress)(progress);
    }

    fn announce(&self, event: Event) {
        match event {
            _ if event.is_routine() => tracing::info!("{event}"),
            _ => tracing::warn!("{event}"),
        }
        let _ = self.events.send(event);
    }

    /// Changes a rank's entry, and gives its name.
    fn change_rank(&self, rank: Address, change: impl FnOnce(&mut RankStatus)) -> String {
        let status = &mut lock(&self.state).status.ranks[rank];
        change(status);
        status.name.clone()
    }

    pub(crate) fn rank_joined(&self, rank: Address, device: &str, link: Option<LinkSpeed>) {
        let rank = self.change_rank(rank, |it| {
            (it.state, it.problem, it.device) = (RankState::Present, None, device.into());
            it.round_trip_seconds = link.map(|link| link.round_trip.as_secs_f64());
            it.link_bytes_per_second = link.map(|link| link.bytes_per_second);
        });
        self.announce(Event::RankJoined { rank });
    }

    pub(crate) fn rank_leaving(&self, rank: Address) {
        let rank = self.change_rank(rank, |it| {
            it.problem = Some("it is handing over its work".into())
        });
        self.announce(Event::RankLeaving { rank });
    }

    pub(crate) fn rank_left(&self, rank: Address, cause: String) {
        let rank = self.rank_absent(rank, cause);
        self.announce(Event::RankLeft { rank });
    }

    fn rank_absent(&self, rank: Address, cause: String) -> String {
        self.change_rank(rank, |it| {
            (it.state, it.problem) = (RankState::Absent, Some(cause));
            (it.shard_bytes, it.backbone_bytes) = (0, 0);
        })
    }

    pub(crate) fn rank_unreachable(&self, rank: Address, cause: String) {
        let rank = self.change_rank(rank, |it| it.problem = Some(cause.clone()));
        self.announce(Event::RankUnreachable { rank, cause });
    }

    pub(crate) fn rank_lost(&self, rank: Address, cause: String) {
        let rank = self.rank_absent(rank, cause.clone());
        lock(&self.state).status.failovers += 1;
        self.weights_are_moving();
        self.announce(Event::RankLost { rank, cause });
    }

    pub(crate) fn rank_left_out(&self, rank: Address) {
        let rank = self.change_rank(rank, |it| it.state = RankState::LeftOut);
        self.announce(Event::RankLeftOut { rank });
    }

    pub(crate) fn weights_are_moving(&self) {
        let status = &mut lock(&self.state).status;
        status.health = status.health.max(Health::Degraded);
    }

    /// A new table is in force, under which requests are answered.
    pub(crate) fn placed(
        &self,
        health: Health,
        version: u64,
        stages: Vec<StageInfo>,
        held: &[Held],
    ) {
        let status = &mut lock(&self.state).status;
        (status.health, status.problem, status.epoch, status.stages) =
            (health, None, version, stages);
        for (rank, held) in status.ranks.iter_mut().zip(held) {
            (rank.shard_bytes, rank.backbone_bytes) = (held.shard_bytes, held.backbone_bytes);
            rank.memory_bytes = held.memory_bytes;
            rank.shipped_bytes += held.shipped_bytes;
        }
    }

    pub(crate) fn predicted(&self, prediction: Option<Prediction>) {
        lock(&self.state).status.prediction = prediction;
    }

    pub(crate) fn settled(&self) {
        self.announce(Event::Settled);
    }

    /// No table can be made.
    pub(crate) fn unavailable(&self, cause: String) {
        let known = {
            let status = &mut lock(&self.state).status;
            status.health = Health::Unavailable;
            status.problem.replace(cause.clone())
        };
        if known.as_ref() != Some(&cause) {
            self.announce(Event::Unavailable { cause });
        }
    }

    /// Takes note of how a step ended: with this `failure`, or well.
    pub(crate) fn step_ended(&self, failure: Option<String>) {
        let before = std::mem::replace(&mut lock(&self.state).failure, failure.clone());
        match (before, failure) {
            (None, Some(cause)) => self.announce(Event::Unavailable { cause }),
            (Some(_), None) => self.settled(),
            _ => {}
        }
    }

    pub(crate) fn is_failing(&self) -> bool {
        lock(&self.state).failure.is_some()
    }

    pub(crate) fn scheduled(&self, counters: Counters) {
        let status = &mut lock(&self.state).status;
        (status.waiting, status.running, status.pauses) =
            (counters.waiting, counters.running, counters.preemptions);
        (status.kv_pages_used, status.kv_pages) = (counters.pages_used, counters.pages);
        (status.computed_tokens, status.generated_tokens) =
            (counters.computed_tokens, counters.generated_tokens);
        (status.drafted_tokens, status.accepted_tokens) =
            (counters.drafted_tokens, counters.accepted_tokens);
    }

    pub(crate) fn worked(&self, work: &[RankWork]) {
        let ranks = &mut lock(&self.state).status.ranks;
        for work in work {
            if let Some(rank) = ranks.get_mut(work.rank) {
                rank.exchanges = rank.exchanges.saturating_add(work.exchanges);
                rank.compute_time = rank.compute_time.saturating_add(work.time);
            }
        }
    }

    pub(crate) fn count_covered_exchange(&self) {
        lock(&self.state).status.covered_exchanges += 1;
    }

    /// The coordinator has been idle since `start`, until `rank` answered just now.
    pub(crate) fn waited(&self, rank: Address, start: Instant) {
        let (state, end) = (&mut *lock(&self.state), Instant::now());
        // Several batches may wait at once, and that counts once.
        let start = state
            .last_wait
            .replace(end)
            .map_or(start, |last| last.max(start));
        state.status.ranks[rank].wait_time += end - start;
        if let Some(waits) = state
            .waits
            .as_mut()
            .filter(|all| all.len() < Trace::MAX_LAPS)
        {
            waits.push(Waited {
                rank,
                time: start..end,
            });
        }
    }

    /// Forgets the waits so far, and keeps those to come if they are `wanted`.
    pub(crate) fn record_waits(&self, wanted: bool) {
        lock(&self.state).waits = wanted.then(Vec::new);
    }

    pub(crate) fn waits(&self) -> Vec<Waited> {
        lock(&self.state).waits.clone().unwrap_or_default()
    }
}
