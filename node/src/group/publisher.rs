//! Handing tables to the coordinator, and telling the monitor of them.

use std::sync::Arc;

use tokio::sync::watch;

use super::{Membership, Table};
use crate::{Error, Health, Result, monitor::Held};

/// The latest table, or why there can be none.
pub(crate) type Tables = watch::Receiver<Result<Arc<Table>>>;

pub(super) struct Publisher(watch::Sender<Result<Arc<Table>>>);

impl Publisher {
    pub(super) fn new() -> Self {
        Self(watch::Sender::new(Err(Error::Stopped)))
    }

    pub(super) fn subscribe(&self) -> Tables {
        self.0.subscribe()
    }

    /// Publishes a step on the way to a plan.
    pub(super) fn publish_change(&self, membership: &Membership, table: &mut Table) {
        table.version += 1;
        self.publish(membership, table, Health::Degraded);
    }

    pub(super) fn publish(&self, membership: &Membership, table: &Table, health: Health) {
        let home = membership.home();
        let mut held = vec![Held::default(); membership.slots() + 1];
        for (unit, holdings) in table.units.iter().enumerate() {
            for holding in holdings.iter().filter(|holding| !holding.is_lost()) {
                held[holding.rank()].shard_bytes += home.workload.bytes(unit, &holding.part);
            }
        }
        for stage in table.stages.iter().filter(|stage| stage.is_intact()) {
            for (member, bytes) in stage.plan.members.iter().zip(&stage.weight_bytes) {
                held[member.rank].backbone_bytes += bytes;
            }
        }
        for (address, held) in held.iter_mut().enumerate() {
            held.memory_bytes = membership.memory(address).unwrap_or(0);
            held.shipped_bytes = membership
                .rank(address)
                .map_or(0, |rank| rank.take_shipped());
        }
        home.monitor
            .placed(health, table.version, table.describe(home), &held);
        drop(self.0.send_replace(Ok(Arc::new(table.clone()))));
    }

    /// Lets requests fail with `cause`, until the next table.
    pub(super) fn give_up(&self, membership: &Membership, cause: Error) {
        membership.home().monitor.unavailable(cause.to_string());
        drop(self.0.send_replace(Err(cause)));
    }
}
