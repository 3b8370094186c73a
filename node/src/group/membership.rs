//! Who is in each slot now, and the plan that suits them.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use kameo::{prelude::*, supervision::RestartPolicy};
use partita_engine::Speeds;
use tokio::{sync::watch, time::timeout};

use super::{
    Described, Home, Slot,
    slot::{Common, Presence, SlotActor},
};
use crate::{
    Error, Result, Split,
    planner::{Candidate, HomeDevices, Pair, Plan, Preferences, Problem, Remembered},
    protocol::{Address, LinkSpeed, RankInfo},
    rank::RankHandle,
    runtime::Task,
};

/// The links between ranks are timed one at a time, so only in clusters up to this size.
const MAX_MEASURED_PEERS: usize = 8;

/// Two ranks that take longer to find each other begin by way of the coordinator.
const PEER_TIMEOUT: Duration = Duration::from_secs(2);

/// Handshakes between ranks that are in progress at once.
const HANDSHAKES: usize = 16;

/// How plans are made.
#[derive(Clone, Default)]
pub(crate) struct Planning {
    pub preferences: Preferences,
    /// Where plans are remembered between runs.
    pub folder: Option<PathBuf>,
    /// Whether to measure the ranks even where shares leave nothing to decide.
    pub always_measures: bool,
    /// Machines to plan with as if they were there.
    pub described: Vec<Described>,
}

/// Restarts a slot that panics. It lives as long as any slot does.
#[derive(Actor)]
struct Supervisor;

pub(crate) struct Membership {
    slots: Vec<Slot>,
    planning: Planning,
    common: Arc<Common>,
    presences: watch::Receiver<Vec<Presence>>,
    /// The devices of a coordinator that has no rank.
    home_speeds: Option<Speeds>,
    links: BTreeMap<Pair, Option<LinkSpeed>>,
    linking: Option<Task>,
    supervisor: ActorRef<Supervisor>,
}

impl Membership {
    /// Tries every slot at once, and waits until each is filled or has failed.
    pub(crate) async fn gather(
        home: Arc<Home>,
        slots: Vec<Slot>,
        planning: Planning,
    ) -> Result<Self> {
        let chooses_split =
            planning.preferences.split == Split::Auto && home.workload.model().is_some();
        let has_choice =
            slots.len() > 1 && (chooses_split || slots.iter().any(|slot| slot.share.is_none()));
        let has_no_rank = home.address() == slots.len();
        let measures = has_choice || planning.always_measures || (chooses_split && has_no_rank);
        let (sender, mut presences) = watch::channel(vec![Presence::Unknown; slots.len()]);
        let common = Arc::new(Common {
            home: home.clone(),
            measures,
            measuring: ().into(),
            presences: sender,
            short_handed: watch::Sender::new(false),
        });
        let supervisor = Supervisor::spawn(Supervisor);
        for (address, slot) in slots.iter().enumerate() {
            let slot = SlotActor::supervise(
                &supervisor,
                SlotActor::new(address, slot.clone(), common.clone()),
            );
            slot.restart_policy(RestartPolicy::Transient).spawn().await;
        }
        let mut membership = Self {
            slots,
            planning,
            common,
            presences: presences.clone(),
            home_speeds: None,
            links: BTreeMap::new(),
            linking: None,
            supervisor,
        };
        let is_known = |presence: &Presence| !matches!(presence, Presence::Unknown);
        presences
            .wait_for(|all| all.iter().all(is_known))
            .await
            .map(drop)
            .map_err(|_| Error::Stopped)?;
        if measures && has_no_rank {
            membership.home_speeds =
                Some(home.rank().measure(home.workload.typical_format()).await?);
        }
        Ok(membership)
    }

    pub(super) fn home(&self) -> &Arc<Home> {
        &self.common.home
    }

    pub(crate) fn rank(&self, address: Address) -> Option<Arc<RankHandle>> {
        match self.presences.borrow().get(address)? {
            Presence::Present(handle, _) if !handle.is_lost() => Some(handle.clone()),
            _ => None,
        }
    }

    pub(super) fn slots(&self) -> usize {
        self.slots.len()
    }

    pub(super) fn is_complete(&self) -> bool {
        (0..self.slots.len()).all(|address| self.rank(address).is_some())
    }

    /// Whether a rank has come or gone since [`Membership::problem`].
    pub(super) fn has_changed(&self) -> bool {
        self.presences.has_changed().unwrap_or(false)
    }

    /// Ready when [`Membership::has_changed`].
    pub(super) fn changed(&self) -> impl Future<Output = ()> + use<> {
        let mut presences = self.presences.clone();
        async move { drop(presences.changed().await) }
    }

    /// Says whether even ranks that were left out are needed.
    pub(super) fn set_short_handed(&self, short_handed: bool) {
        self.common.short_handed.send_replace(short_handed);
    }

    /// The cluster as the planner sees it now.
    pub(crate) fn problem(&mut self) -> Result<Problem> {
        let candidate = |(slot, presence): (&Slot, &Presence)| {
            let named = Candidate {
                name: slot.name.clone(),
                share: slot.share,
                bound: slot.memory,
                ..Default::default()
            };
            match presence {
                Presence::Unknown => Candidate {
                    absence: Some("it has not been tried yet".into()),
                    ..named
                },
                Presence::Absent(cause) => Candidate {
                    absence: Some(cause.clone()),
                    ..named
                },
                Presence::Present(handle, speed) => {
                    let absence = handle.loss().map(|loss| loss.cause.clone());
                    Candidate {
                        info: handle.info.clone(),
                        speed: *speed,
                        absence,
                        ..named
                    }
                }
            }
        };
        let mut ranks: Vec<_> = self
            .slots
            .iter()
            .zip(&*self.presences.borrow_and_update())
            .map(candidate)
            .collect();
        let home = self.home();
        let imagine = |it: &Described| Candidate {
            name: it.name.clone(),
            share: it.share,
            info: RankInfo {
                device: format!("described: {}", it.name),
                memory: it.memory,
                memory_pool: None,
                gpu: None,
                ..home.rank().info.clone()
            },
            speed: Some(it.speed),
            ..Default::default()
        };
        ranks.extend(self.planning.described.iter().map(imagine));
        let address = if home.address() < self.slots.len() {
            home.address()
        } else {
            ranks.len()
        };
        let devices = HomeDevices {
            address,
            info: home.rank().info.clone(),
            speeds: self.home_speeds,
        };
        let mut problem = Problem::new(
            (*home.workload).clone(),
            self.planning.preferences,
            ranks,
            devices,
        )?;
        problem.links = self.links.clone();
        Ok(problem.without_noise())
    }

    /// A fresh plan for the ranks now present, unless the remembered one will do.
    pub(crate) async fn plan(&mut self) -> Result<(Problem, Plan)> {
        self.measure_links().await;
        let problem = self.problem()?;
        let folder = self
            .planning
            .folder
            .clone()
            .filter(|_| self.planning.described.is_empty());
        let solve = move || {
            let plan = match folder {
                Some(folder) => Remembered::new(&folder, &problem).solve(&problem),
                None => problem.solve(),
            };
            Ok((problem, plan?))
        };
        self.home().executor().aside(solve).await
    }

    /// Times the links between remote ranks, where a plan could use them.
    async fn measure_links(&mut self) {
        let remote: Vec<_> = (0..self.slots.len())
            .filter_map(|it| self.rank(it))
            .filter(|it| it.is_remote())
            .collect();
        let Preferences { split, stages, .. } = self.planning.preferences;
        let is_central = split == Split::Experts && stages.is_none_or(|stages| stages == 1);
        let is_known = self.slots.iter().all(|slot| slot.speed.is_some());
        if !self.common.measures || is_known || is_central || remote.len() > MAX_MEASURED_PEERS {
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
        self.common
            .presences
            .send_modify(|all| all.fill(Presence::Unknown));
        self.supervisor.kill();
    }
}
