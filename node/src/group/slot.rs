//! One place in the cluster: its rank is reached, serves, is lost, and is reached again.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use futures::{FutureExt, future::OptionFuture};
use kameo::{error::Infallible, prelude::*};
use tokio::{
    sync::{Mutex, watch},
    time::{Instant, sleep, timeout},
};

use super::Home;
use crate::{
    Error, Result,
    planner::Speed,
    protocol::Address,
    rank::{Connector, Joined, Loss, RankHandle},
};

const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(15);

/// Each loss stalls every request. So a rank that is lost this often within [`PROBATION`] is left
/// out for that long, unless the cluster cannot do without it.
const MAX_LOSSES: usize = 4;
const PROBATION: Duration = Duration::from_secs(600);

/// A place in the cluster, which one rank after another may fill.
#[derive(Clone)]
pub(crate) struct Slot {
    pub name: String,
    pub share: Option<f64>,
    /// A bound on what it holds, beside the one that the rank itself reports.
    pub memory: Option<u64>,
    /// How long the rank may be silent.
    pub timeout: Duration,
    /// Its speed, if that is known without measuring.
    pub speed: Option<Speed>,
    /// `None` for the coordinator's own rank, of which there is at most one.
    pub connector: Option<Arc<dyn Connector>>,
}

/// A machine that exists only on paper, for `plan`.
#[derive(Clone)]
pub(crate) struct Described {
    pub name: String,
    pub share: Option<f64>,
    pub memory: u64,
    pub speed: Speed,
}

#[derive(Clone, Default)]
pub(super) enum Presence {
    /// The first attempt to reach the rank has not ended.
    #[default]
    Unknown,
    Present(Arc<RankHandle>, Option<Speed>),
    Absent(String),
}

/// What all slots of a job share.
pub(super) struct Common {
    pub home: Arc<Home>,
    pub measures: bool,
    /// Links share the coordinator's port, and some ranks its machine, so those are timed in turn.
    pub measuring: Mutex<()>,
    /// The slots stop when nobody reads this any more.
    pub presences: watch::Sender<Vec<Presence>>,
    /// Whether the ranks that are present are too few.
    pub short_handed: watch::Sender<bool>,
}

/// It is supervised: after a panic it starts afresh, and reaches its rank again.
#[derive(Clone)]
pub(super) struct SlotActor {
    address: Address,
    slot: Slot,
    common: Arc<Common>,
    /// A slot is measured once, so that a rank that returns gets the shard that it has cached.
    speed: Option<Speed>,
    losses: VecDeque<Instant>,
    /// The wait before the next attempt. `None` before the first.
    retry: Option<Duration>,
}

impl SlotActor {
    pub(super) fn new(address: Address, slot: Slot, common: Arc<Common>) -> Self {
        Self {
            address,
            speed: slot.speed,
            slot,
            common,
            losses: VecDeque::new(),
            retry: None,
        }
    }

    /// Reaches the rank and keeps it until it is lost, then waits until it may be tried again.
    async fn attempt(&mut self) {
        let monitor = self.common.home.monitor.clone();
        match self.reach().await {
            Ok(joined) => {
                let loss = self.keep(joined).await;
                self.count(&loss);
            }
            Err(cause) if self.retry.is_none() => {
                monitor.rank_unreachable(self.address, cause.to_string());
                self.publish(Presence::Absent(cause.to_string()));
                self.retry = Some(FIRST_RETRY);
            }
            Err(cause) => {
                tracing::debug!("rank {} is still absent: {cause}", self.slot.name);
                self.retry = self.retry.map(|last| LONGEST_RETRY.min(2 * last));
            }
        }
        if self.slot.connector.is_none() {
            monitor.rank_left_out(self.address);
            return std::future::pending().await;
        }
        let is_left_out = self.losses.len() >= MAX_LOSSES;
        if is_left_out {
            monitor.rank_left_out(self.address);
        }
        sleep(self.retry.unwrap_or_default()).await;
        if is_left_out {
            let mut short_handed = self.common.short_handed.subscribe();
            let _ = timeout(PROBATION, short_handed.wait_for(|&short| short).map(drop)).await;
            self.losses.pop_front();
        }
    }

    async fn reach(&mut self) -> Result<Joined> {
        let home = &self.common.home;
        let joined = match &self.slot.connector {
            None => Joined {
                handle: home.own_rank(),
                ended: std::future::pending().boxed(),
            },
            Some(connector) => {
                connector
                    .connect(&home.admission.at(self.address, self.slot.timeout))
                    .await?
            }
        };
        if self.common.measures && self.speed.is_none() {
            let speed = self.measure(&joined.handle).await;
            // If the link has ended, the reason for that says more.
            let lost = |loss: &Loss| Error::Rank(loss.cause.clone());
            self.speed = Some(speed.map_err(|cause| joined.handle.loss().map_or(cause, lost))?);
        }
        Ok(joined)
    }

    async fn measure(&self, rank: &RankHandle) -> Result<Speed> {
        let Common {
            home, measuring, ..
        } = &*self.common;
        let is_here = rank.info.memory_pool == home.rank().info.memory_pool;
        let turn = OptionFuture::from(is_here.then(|| measuring.lock())).await;
        let devices = rank.measure(home.workload.typical_format()).await?;
        drop(turn);
        let _turn = measuring.lock().await;
        Ok(Speed {
            devices,
            link: rank.measure_link().await?,
        })
    }

    /// Waits for the rank's loss.
    async fn keep(&self, Joined { handle, ended }: Joined) -> Loss {
        let (handle, monitor) = (Arc::new(handle), &self.common.home.monitor);
        monitor.rank_joined(self.address, &handle.info.device);
        self.publish(Presence::Present(handle.clone(), self.speed));
        let loss = tokio::select! {
            biased;
            loss = ended => loss,
            loss = handle.lost() => loss.clone(),
        };
        handle.lose(loss.clone());
        monitor.rank_lost(self.address, loss.cause.clone());
        self.publish(Presence::Absent(loss.cause.clone()));
        loss
    }

    /// Neither a clean stop nor the coordinator's own pause counts against a rank.
    fn count(&mut self, loss: &Loss) {
        self.losses.retain(|lost| lost.elapsed() < PROBATION);
        if loss.clean || self.common.home.executor().was_just_paused() {
            self.retry = Some(FIRST_RETRY);
        } else {
            self.retry = Some(FIRST_RETRY * (1 << self.losses.len()));
            self.losses.push_back(Instant::now());
        }
    }

    fn publish(&self, presence: Presence) {
        self.common
            .presences
            .send_modify(|all| all[self.address] = presence);
    }
}

impl Actor for SlotActor {
    type Args = Self;
    type Error = Infallible;

    async fn on_start(mut slot: Self, myself: ActorRef<Self>) -> Result<Self, Infallible> {
        let before = slot.common.presences.borrow()[slot.address].clone();
        if let Presence::Present(handle, _) = before {
            let loss = Loss::fault(&"the actor that watched it has failed");
            slot.common
                .home
                .monitor
                .rank_lost(slot.address, loss.cause.clone());
            slot.publish(Presence::Absent(loss.cause.clone()));
            handle.lose(loss);
            slot.retry = Some(FIRST_RETRY);
        }
        let _ = myself.tell(Attempt).try_send();
        Ok(slot)
    }
}

struct Attempt;

impl Message<Attempt> for SlotActor {
    type Reply = ();

    async fn handle(&mut self, _: Attempt, context: &mut Context<Self, ()>) {
        let common = self.common.clone();
        tokio::select! {
            biased;
            () = common.presences.closed() => context.stop(),
            () = self.attempt() => drop(context.actor_ref().tell(Attempt).try_send()),
        }
    }
}
