//! Who holds what, as steps see it.

use std::sync::Arc;

use partita_engine::{Assignment, Offload, Part};
use tokio::sync::{Mutex, watch};

use crate::{
    Result,
    member::{Holding, Member},
    rank::Held,
};

/// A part, loaded on a member. The member frees it when no table has it any more.
pub(super) struct Post {
    pub part: Part,
    pub spill: Offload,
    pub holding: Holding,
}

impl Post {
    pub(super) fn member(&self) -> &Arc<Member> {
        &self.holding.member
    }

    pub(super) fn serves(&self, assignment: &Assignment) -> bool {
        let member = self.member();
        member.seat == assignment.rank && member.loss().is_none() && self.part == assignment.part
    }
}

/// One plan in force. Every change makes a new table, with the next epoch.
#[derive(Clone)]
pub(super) struct Table {
    pub epoch: u64,
    /// Each stage's posts, in rank order.
    pub stages: Vec<Vec<Arc<Post>>>,
}

impl Table {
    /// A stage that lies whole on the decoder's own device, and so needs no exchange.
    pub(super) fn resident(&self, stage: usize) -> Option<&Held> {
        let [only] = &self.stages[stage][..] else {
            return None;
        };
        only.holding
            .resident
            .as_deref()
            .filter(|_| only.member().loss().is_none())
    }

    pub(super) fn is_networked(&self) -> bool {
        self.stages
            .iter()
            .flatten()
            .any(|post| post.holding.resident.is_none())
    }
}

/// Where the keeper and the actor meet.
pub(super) struct Routing {
    /// The current table, or why there can be none.
    pub table: watch::Sender<Result<Arc<Table>>>,
    /// Held during a step, so that the keeper can wait for an old table's memory to be freed.
    pub stepping: Mutex<()>,
}
