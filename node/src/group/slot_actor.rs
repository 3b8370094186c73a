//! The actor of one slot: its rank is reached, serves, leaves or is lost, and is reached again.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use futures::{
    FutureExt,
    future::{OptionFuture, join_all},
};
use kameo::{error::Infallible, prelude::*};
use tokio::{
    sync::SetOnce,
    time::{Instant, sleep, timeout},
};

use super::slot::{Common, Presence, Slot, SlotState};
use crate::{
    Error, Result,
    planner::Speed,
    protocol::Address,
    rank::{Joined, Loss, RankHandle},
};

const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(15);

/// Each loss stalls every request. So a rank that is lost this often within [`PROBATION`] is left
/// out for that long, unless the cluster cannot do without it.
const MAX_LOSSES: usize = 4;
const PROBATION: Duration = Duration::from_secs(600);

/// A rank that takes longer to hand over its work is let go, and counts as lost.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(600);

/// The reason with which the link of a removed rank is closed.
const REMOVED: &str = "it is no longer in the cluster";

/// It is supervised: after a panic it starts afresh, and reaches its rank again.
#[derive(Clone)]
pub(super) struct SlotActor {
    address: Address,
    slot: Slot,
    removal: Arc<SetOnce<()>>,
    common: Arc<Common>,
    /// A slot is measured once, so that a rank that returns gets the shard that it has cached.
    speed: Option<Speed>,
    losses: VecDeque<Instant>,
    /// The wait before the next attempt. `None` before the first.
    retry: Option<Duration>,
}

impl SlotActor {
    pub(super) fn new(address: Address, state: SlotState, common: Arc<Common>) -> Self {
        let SlotState { slot, removal, .. } = state;
        Self {
            address,
            speed: slot.speed,
            slot,
            removal,
            common,
            losses: VecDeque::new(),
            retry: None,
        }
    }

    /// Reaches the rank and keeps it until it is gone, then waits until it may be tried again. It
    /// ends early if the slot is removed.
    async fn attempt(&mut self) {
        let (monitor, removal) = (self.common.home.monitor.clone(), self.removal.clone());
        let reached = tokio::select! {
            biased;
            _ = removal.wait() => return,
            reached = self.reach() => reached,
        };
        match reached {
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
        tokio::select! {
            biased;
            _ = removal.wait() => {}
            () = self.back_off() => {}
        }
    }

    async fn back_off(&mut self) {
        let monitor = self.common.home.monitor.clone();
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

    /// Waits until the rank has left or is lost.
    async fn keep(&self, Joined { handle, mut ended }: Joined) -> Loss {
        let (handle, monitor) = (Arc::new(handle), &self.common.home.monitor);
        let link = self.speed.and_then(|speed| speed.link);
        monitor.rank_joined(self.address, &handle.info.device, link);
        self.publish(Presence::Present(handle.clone(), self.speed));
        let Departure { loss, is_relieved } = tokio::select! {
            biased;
            loss = &mut ended => Departure::sudden(loss),
            loss = handle.lost() => Departure::sudden(loss.clone()),
            departure = self.hand_over(&handle) => departure,
        };
        handle.lose(loss.clone());
        if is_relieved {
            monitor.rank_left(self.address, loss.cause.clone());
        } else {
            monitor.rank_lost(self.address, loss.cause.clone());
        }
        self.publish(Presence::Absent(loss.cause.clone()));
        loss
    }

    /// Waits until the rank wants to go or is removed, and then until the others have its work.
    async fn hand_over(&self, handle: &RankHandle) -> Departure {
        let cause = tokio::select! {
            biased;
            () = handle.leaving() => Loss::STOPPED,
            _ = self.removal.wait() => REMOVED,
        };
        self.common.home.monitor.rank_leaving(self.address);
        self.publish(Presence::Leaving);
        let mut short_handed = self.common.short_handed.subscribe();
        let is_relieved = tokio::select! {
            biased;
            () = handle.emptied() => true,
            // The others have no room for its work, so waiting would not help.
            () = short_handed.wait_for(|&short| short).map(drop) => false,
            () = sleep(HANDOVER_TIMEOUT) => false,
        };
        let loss = Loss {
            cause: cause.into(),
            clean: true,
        };
        Departure { loss, is_relieved }
    }

    /// Gives up the slot's address, and has the other ranks close their links to it.
    async fn vacate(&self) {
        let Common { slots, home, .. } = &*self.common;
        slots.send_modify(|slots| slots.by_address[self.address] = None);
        home.monitor.rank_removed(self.address);
        let others = Vec::from_iter(slots.borrow().lasting().filter_map(|it| it.rank().cloned()));
        join_all(others.iter().map(|rank| rank.dismiss(self.address))).await;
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
        self.common.slots.send_modify(|slots| {
            if let Some(Some(state)) = slots.by_address.get_mut(self.address) {
                state.presence = presence;
            }
        });
    }
}

struct Departure {
    loss: Loss,
    /// Whether the others had taken over all of its work.
    is_relieved: bool,
}

impl Departure {
    fn sudden(loss: Loss) -> Self {
        Self {
            loss,
            is_relieved: false,
        }
    }
}

impl Actor for SlotActor {
    type Args = Self;
    type Error = Infallible;

    async fn on_start(mut slot: Self, myself: ActorRef<Self>) -> Result<Self, Infallible> {
        let before = slot
            .common
            .slots
            .borrow()
            .by_address
            .get(slot.address)
            .cloned();
        if let Some(Presence::Present(handle, _)) = before.flatten().map(|it| it.presence) {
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
            () = common.slots.closed() => return context.stop(),
            () = self.attempt() => {}
        }
        if self.removal.initialized() {
            self.vacate().await;
            context.stop();
        } else {
            let _ = context.actor_ref().tell(Attempt).try_send();
        }
    }
}
