//! Who is in each slot now, and the plan that suits them.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use kameo::prelude::*;
use partita_engine::Speeds;
use tokio::{
    sync::{mpsc, watch},
    time::timeout,
};

use super::{
    Change, Home, Planning, Slot, Survey,
    changes::{SlotEditor, Supervisor},
    slot::{Common, Presence, SlotState, Slots},
};
use crate::{
    Error, Health, Result, Split,
    planner::{Candidate, HomeDevices, Pair, Plan, Preferences, Problem},
    protocol::{Address, LinkSpeed},
    rank::RankHandle,
    runtime::Task,
};

/// The links between ranks are timed one at a time, so only in clusters up to this size.
const MAX_MEASURED_PEERS: usize = 8;

/// Two ranks that take longer to find each other begin by way of the coordinator.
const PEER_TIMEOUT: Duration = Duration::from_secs(2);

/// Handshakes between ranks that are in progress at once.
const HANDSHAKES: usize = 16;

pub(crate) struct Membership {
    planning: Planning,
    common: Arc<Common>,
    slots: watch::Receiver<Slots>,
    /// That of the slots at the last [`Membership::problem`].
    revision: u64,
    /// The devices of a coordinator that has no rank.
    home_speeds: Option<Speeds>,
    links: BTreeMap<Pair, Option<LinkSpeed>>,
    linking: Option<Task>,
    editor: SlotEditor,
    editing: Option<Task>,
}

impl Membership {
    /// Tries every slot at once, and waits until each is filled or has failed.
    pub(crate) async fn gather(
        home: Arc<Home>,
        slots: Vec<Slot>,
        planning: Planning,
    ) -> Result<Self> {
        let count = slots.len();
        let slots = Slots {
            by_address: slots.into_iter().map(SlotState::new).map(Some).collect(),
            preferences: planning.preferences,
            revision: 0,
        };
        let measures = planning.needs_speeds(&home, &slots) || planning.reports;
        let (sender, mut slots) = watch::channel(slots);
        let common = Arc::new(Common {
            home: home.clone(),
            measures,
            measuring: ().into(),
            slots: sender,
            short_handed: watch::Sender::new(false),
        });
        let editor = SlotEditor {
            common: common.clone(),
            supervisor: Supervisor::spawn(Supervisor),
        };
        let mut membership = Self {
            planning,
            common,
            slots: slots.clone(),
            revision: 0,
            home_speeds: None,
            links: BTreeMap::new(),
            linking: None,
            editor,
            editing: None,
        };
        for address in 0..count {
            membership.editor.start(address).await;
        }
        slots
            .wait_for(|slots| !has_untried(slots))
            .await
            .map(drop)
            .map_err(|_| Error::Stopped)?;
        if measures && home.address() == count {
            membership.home_speeds =
                Some(home.rank().measure(home.workload.typical_format()).await?);
        }
        Ok(membership)
    }

    /// Adds and removes slots as `changes` say.
    pub(crate) fn follow(&mut self, changes: mpsc::Receiver<Change>) {
        self.editing = Some(Task::spawn(self.editor.clone().follow(changes)));
    }

    pub(super) fn home(&self) -> &Arc<Home> {
        &self.common.home
    }

    pub(super) fn planning(&self) -> &Planning {
        &self.planning
    }

    /// The rank at `address`, if it may be given work.
    pub(crate) fn rank(&self, address: Address) -> Option<Arc<RankHandle>> {
        let slots = self.slots.borrow();
        slots.by_address.get(address)?.as_ref()?.rank().cloned()
    }

    /// The memory that the rank at `address` offers.
    pub(super) fn memory(&self, address: Address) -> Option<u64> {
        let slots = self.slots.borrow();
        let state = slots.by_address.get(address)?.as_ref()?;
        let offered = state.rank()?.info.total_memory();
        Some(offered.min(state.slot.memory.unwrap_or(u64::MAX)))
    }

    /// The number of addresses that slots have or have had.
    pub(super) fn slots(&self) -> usize {
        self.slots.borrow().by_address.len()
    }

    pub(super) fn lasting_slots(&self) -> Vec<Slot> {
        let slots = self.slots.borrow();
        slots.lasting().map(|state| state.slot.clone()).collect()
    }

    pub(super) fn is_complete(&self) -> bool {
        let slots = self.slots.borrow();
        slots.lasting().all(|state| state.rank().is_some())
    }

    /// The job's health while its weights are where they belong.
    pub(super) fn health(&self) -> Health {
        match self.is_complete() {
            true => Health::Healthy,
            false => Health::Degraded,
        }
    }

    /// Whether a slot is new, and its rank may be about to come.
    pub(super) fn expects_newcomer(&self) -> bool {
        has_untried(&self.slots.borrow())
    }

    /// Grows when a plan from before no longer does what the user wants.
    pub(super) fn revision(&self) -> u64 {
        self.revision
    }

    /// Whether a rank has come or gone since [`Membership::problem`].
    pub(super) fn has_changed(&self) -> bool {
        self.slots.has_changed().unwrap_or(false)
    }

    /// Ready when [`Membership::has_changed`].
    pub(super) fn changed(&self) -> impl Future<Output = ()> + use<> {
        let mut slots = self.slots.clone();
        async move { drop(slots.changed().await) }
    }

    /// Says whether even ranks that were left out are needed.
    pub(super) fn set_short_handed(&self, short_handed: bool) {
        self.common.short_handed.send_replace(short_handed);
    }

    /// All that is known of the ranks.
    pub(super) fn survey(&self) -> Survey {
        let (home, slots) = (self.home(), self.slots.borrow());
        let candidate =
            |state: &Option<SlotState>| state.as_ref().map_or_else(Candidate::vacant, candidate);
        Survey {
            process: std::process::id(),
            ranks: slots.by_address.iter().map(candidate).collect(),
            home: HomeDevices {
                address: home.address(),
                info: home.rank().info.clone(),
                speeds: self.home_speeds,
            },
            links: self.links.clone().into_iter().collect(),
        }
    }

    fn needs_speeds(&self) -> bool {
        self.planning
            .needs_speeds(self.home(), &self.slots.borrow())
    }

    /// The cluster as the planner sees it now.
    pub(crate) fn problem(&mut self) -> Result<Problem> {
        {
            let slots = self.slots.borrow_and_update();
            (self.planning.preferences, self.revision) = (slots.preferences, slots.revision);
        }
        let mut survey = self.survey();
        // What was measured only for the status must not sway a plan that the user has fixed.
        if self.planning.reports && !self.needs_speeds() {
            survey.home.speeds = None;
            survey.ranks.iter_mut().for_each(|rank| rank.speed = None);
        }
        self.planning.problem(self.home(), survey)
    }

    /// A fresh plan for the ranks now present, unless the remembered one will do.
    pub(crate) async fn plan(&mut self) -> Result<(Problem, Plan)> {
        self.measure_links().await;
        let problem = self.problem()?;
        self.planning.solve(self.home(), problem).await
    }

    /// Times the links between remote ranks, where a plan could use them.
    async fn measure_links(&mut self) {
        let remote: Vec<_> = (0..self.slots())
            .filter_map(|it| self.rank(it))
            .filter(|it| it.is_remote())
            .collect();
        let Preferences { split, stages, .. } = self.planning.preferences;
        let is_central = split == Split::Experts && stages.is_none_or(|stages| stages == 1);
        let is_known = self.lasting_slots().iter().all(|slot| slot.speed.is_some());
        if !self.needs_speeds() || is_known || is_central || remote.len() > MAX_MEASURED_PEERS {
            return;
        }
        let pairs = remote
            .iter()
            .enumerate()
            .flat_map(|(index, one)| remote[index + 1..].iter().map(move |other| (one, other)));
        let unknown = |(one, other): &(&Arc<RankHandle>, &Arc<RankHandle>)| {
            !self.links.contains_key(&[one.address(), other.address()])
        };
        let pairs: Vec<_> = pairs.filter(unknown).collect();
        let linked = pairs
            .iter()
            .map(|(one, other)| timeout(PEER_TIMEOUT, one.link_with(other, false)));
        let linked = futures::future::join_all(Vec::from_iter(linked)).await;
        for ((one, other), linked) in pairs.into_iter().zip(linked) {
            let speed = match linked {
                Ok(Ok(_)) => one.link_with(other, true).await.ok().flatten(),
                _ => None,
            };
            if !one.is_lost() && !other.is_lost() {
                self.links.insert([one.address(), other.address()], speed);
            }
        }
    }

    /// Has these pairs make links between them. Until they have, their rows pass by the coordinator.
    /// The future is ready when all have tried, or after a moment.
    pub(super) fn link(
        &mut self,
        pairs: impl IntoIterator<Item = Pair>,
    ) -> impl Future<Output = ()> + 'static {
        let remote = |address| self.rank(address).filter(|rank| rank.is_remote());
        let pairs: Vec<_> = pairs
            .into_iter()
            .filter_map(|[one, other]| Some([remote(one)?, remote(other)?]))
            .collect();
        let (home, (done, finished)) = (self.home().clone(), tokio::sync::oneshot::channel::<()>());
        self.linking = Some(Task::spawn(async move {
            stream::iter(pairs)
                .for_each_concurrent(HANDSHAKES, |pair| link(home.clone(), pair))
                .await;
            drop(done);
        }));
        async move { drop(timeout(PEER_TIMEOUT, finished).await) }
    }
}

fn has_untried(slots: &Slots) -> bool {
    let mut all = slots.lasting();
    all.any(|state| matches!(state.presence, Presence::Unknown))
}

fn candidate(state: &SlotState) -> Candidate {
    let named = Candidate {
        name: state.slot.name.clone(),
        share: state.slot.share,
        bound: state.slot.memory,
        ..Default::default()
    };
    let absence = match &state.presence {
        _ if state.removal.initialized() => return Candidate::vacant(),
        Presence::Unknown => "it has not been tried yet",
        Presence::Leaving => "it is leaving",
        Presence::Absent(cause) => cause,
        Presence::Present(handle, speed) => {
            return Candidate {
                info: handle.info.clone(),
                speed: *speed,
                absence: handle.loss().map(|loss| loss.cause.clone()),
                ..named
            };
        }
    };
    Candidate {
        absence: Some(absence.into()),
        ..named
    }
}

async fn link(home: Arc<Home>, [one, other]: [Arc<RankHandle>; 2]) {
    if let Err(cause) = one.link_with(&other, false).await
        && !(one.is_lost() || other.is_lost())
    {
        let [one, other] =
            [one, other].map(|rank| home.monitor.name(rank.address()).unwrap_or_default());
        tracing::warn!("rows between ranks {one} and {other} pass by the coordinator: {cause}");
    }
}

impl Drop for Membership {
    /// Ends every link at once, so that listening ranks are free for their next coordinator.
    fn drop(&mut self) {
        (self.common.slots).send_modify(|slots| slots.by_address.fill(None));
        self.editor.supervisor.kill();
    }
}
