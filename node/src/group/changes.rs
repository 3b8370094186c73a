//! Adding and removing slots while a job runs.

use std::sync::Arc;

use kameo::{prelude::*, supervision::RestartPolicy};
use tokio::sync::{mpsc, oneshot};

use super::{
    Slot, SlotKind,
    slot::{Common, Presence, SlotState, Slots},
    slot_actor::SlotActor,
};
use crate::{Error, Result, limits::MAX_RANKS, planner::Preferences, protocol::Address};

pub(crate) enum Change {
    /// A machine has joined. If it has a slot already, that takes the new share.
    Join(Slot),
    /// The joined machine of this name is no longer welcome.
    Revoke(String),
    /// These slots take the place of all but the joined ones.
    Reload {
        slots: Vec<Slot>,
        preferences: Preferences,
        reply: oneshot::Sender<Result<()>>,
    },
}

/// Restarts a slot that panics. It lives as long as any slot does.
#[derive(Actor)]
pub(super) struct Supervisor;

#[derive(Clone)]
pub(super) struct SlotEditor {
    pub common: Arc<Common>,
    pub supervisor: ActorRef<Supervisor>,
}

impl SlotEditor {
    /// Starts following the rank at `address`, which is in the list already.
    pub(super) async fn start(&self, address: Address) {
        let Some(state) = self.common.slots.borrow().by_address[address].clone() else {
            return;
        };
        let actor = SlotActor::new(address, state, self.common.clone());
        let supervised = SlotActor::supervise(&self.supervisor, actor);
        supervised
            .restart_policy(RestartPolicy::Transient)
            .spawn()
            .await;
    }

    pub(super) async fn follow(self, mut changes: mpsc::Receiver<Change>) {
        while let Some(change) = changes.recv().await {
            let mut added = Vec::new();
            self.common.slots.send_modify(|slots| {
                let first_new = slots.by_address.len();
                self.apply(change, slots);
                added.extend(first_new..slots.by_address.len());
            });
            for address in added {
                self.start(address).await;
            }
        }
    }

    fn apply(&self, change: Change, slots: &mut Slots) {
        match change {
            Change::Join(slot) => {
                let name = slot.name.clone();
                if let Err(cause) = self.check_room(slots, std::slice::from_ref(&slot)) {
                    return tracing::warn!("rank {name} cannot join: {cause}");
                }
                self.put(slots, slot);
            }
            Change::Revoke(name) => remove(slots, |slot| {
                slot.kind == SlotKind::Joined && slot.name == name
            }),
            Change::Reload {
                slots: listed,
                preferences,
                reply,
            } => drop(reply.send(self.reload(slots, listed, preferences))),
        }
    }

    /// Changes nothing if it fails.
    fn reload(&self, slots: &mut Slots, listed: Vec<Slot>, preferences: Preferences) -> Result<()> {
        let current = slots.lasting().map(|state| &state.slot);
        let own = current.clone().find(|slot| slot.connector.is_none());
        let own_is_kept = match (own, listed.iter().find(|slot| slot.connector.is_none())) {
            (Some(old), Some(new)) => is_same_rank(old, new),
            (old, new) => old.is_none() && new.is_none(),
        };
        if !own_is_kept {
            return Err(Error::Settings(
                "of the coordinator's own rank, only `share` and `memory` can change while it runs"
                    .into(),
            ));
        }
        let joined = Vec::from_iter(current.filter(|slot| slot.kind == SlotKind::Joined));
        if let Some(twin) = joined
            .iter()
            .find(|it| listed.iter().any(|new| new.name == it.name))
        {
            let name = &twin.name;
            return Err(Error::Settings(format!(
                "a machine has joined as `{name}`: give the file's rank another name"
            )));
        }
        let ranks = listed.len() + joined.len();
        if let Some(stages) = preferences.stages.filter(|&stages| stages > ranks) {
            return Err(Error::Settings(format!(
                "each stage needs a rank, so there can be 1 to {ranks} stages, not {stages}"
            )));
        }
        self.check_room(slots, &listed)?;

        remove(slots, |old| {
            old.kind != SlotKind::Joined && !listed.iter().any(|new| is_same_rank(old, new))
        });
        listed.into_iter().for_each(|slot| self.put(slots, slot));
        let old = std::mem::replace(&mut slots.preferences, preferences);
        if (old.split, old.stages) != (preferences.split, preferences.stages) {
            slots.revision += 1;
        }
        Ok(())
    }

    fn check_room(&self, slots: &Slots, wanted: &[Slot]) -> Result<()> {
        let is_new = |slot: &&Slot| !slots.lasting().any(|it| is_same_rank(&it.slot, slot));
        match wanted.iter().filter(is_new).count() {
            new if new > 0 && slots.by_address.len() + new > MAX_RANKS => Err(Error::Settings(
                format!("a job has at most {MAX_RANKS} ranks, those that were removed included"),
            )),
            _ => Ok(()),
        }
    }

    /// Adds `slot`, or gives its share and memory to the one that has the same rank.
    fn put(&self, slots: &mut Slots, slot: Slot) {
        let mut all = slots.by_address.iter_mut().flatten();
        let known = all.find(|it| !it.removal.initialized() && is_same_rank(&it.slot, &slot));
        if let Some(SlotState { slot: known, .. }) = known {
            if (known.share, known.memory) != (slot.share, slot.memory) {
                (known.share, known.memory) = (slot.share, slot.memory);
                slots.revision += 1;
            }
            return;
        }
        let home = &self.common.home;
        // A coordinator that has no rank keeps its address.
        if slots.by_address.len() == home.address() {
            slots.by_address.push(None);
            home.monitor.add_rank(None);
        }
        home.monitor.add_rank(Some(slot.name.clone()));
        slots.by_address.push(Some(SlotState::new(slot)));
    }
}

impl SlotState {
    pub(super) fn new(slot: Slot) -> Self {
        Self {
            slot,
            presence: Presence::Unknown,
            removal: Arc::default(),
        }
    }
}

fn is_same_rank(one: &Slot, other: &Slot) -> bool {
    one.name == other.name && one.kind == other.kind
}

fn remove(slots: &mut Slots, is_unwanted: impl Fn(&Slot) -> bool) {
    let unwanted = slots.lasting().filter(|state| is_unwanted(&state.slot));
    let removed = unwanted.filter(|state| state.removal.set(()).is_ok());
    slots.revision += removed.count() as u64;
}
