//! The places in the cluster, and who is in each.

use std::{sync::Arc, time::Duration};

use tokio::sync::{Mutex, SetOnce, watch};

use super::Home;
use crate::{
    planner::{Preferences, Speed},
    rank::{Connector, RankHandle},
};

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
    pub kind: SlotKind,
}

/// How a slot comes to be in the cluster.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum SlotKind {
    /// It comes from flags, or is simulated.
    #[default]
    Fixed,
    /// From a cluster file. The text is all the settings that cannot change while its rank runs.
    Listed(String),
    /// Its machine was invited.
    Joined,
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
    /// It computes with what it has, but is given nothing more.
    Leaving,
    Absent(String),
}

/// The cluster as it stands.
#[derive(Default)]
pub(super) struct Slots {
    /// By address. An address is never used again, so that of a removed rank has `None`.
    pub by_address: Vec<Option<SlotState>>,
    pub preferences: Preferences,
    /// Grows when the user changes what plans are made from.
    pub revision: u64,
}

#[derive(Clone)]
pub(super) struct SlotState {
    pub slot: Slot,
    pub presence: Presence,
    /// Set when the slot is to go, once its rank has handed over its work.
    pub removal: Arc<SetOnce<()>>,
}

impl Slots {
    /// The slots that are not about to go.
    pub(super) fn lasting(&self) -> impl Iterator<Item = &SlotState> + Clone {
        let all = self.by_address.iter().flatten();
        all.filter(|state| !state.removal.initialized())
    }
}

impl SlotState {
    /// Its rank, if that may be given work.
    pub(super) fn rank(&self) -> Option<&Arc<RankHandle>> {
        match &self.presence {
            Presence::Present(handle, _) if !handle.is_lost() && !self.removal.initialized() => {
                Some(handle)
            }
            _ => None,
        }
    }
}

/// What all slots of a job share.
pub(super) struct Common {
    pub home: Arc<Home>,
    pub measures: bool,
    /// Links share the coordinator's port, and some ranks its machine, so those are timed in turn.
    pub measuring: Mutex<()>,
    /// The slots stop when nobody reads this any more.
    pub slots: watch::Sender<Slots>,
    /// Whether the ranks that are present are too few.
    pub short_handed: watch::Sender<bool>,
}
