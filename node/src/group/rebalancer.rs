//! Keeps the weights where the plan for the ranks now present wants them. The first load, a failover
//! and a rank's return are all the same move: the experts unit by unit, and then the backbones.

use std::{ops::ControlFlow, sync::Arc, time::Duration};

use futures::future::join_all;
use kameo::{error::Infallible, prelude::*};

use super::{
    ExpertUsage, Home, Membership, Table, Tables,
    mover::Mover,
    publisher::Publisher,
    reporter::Reporter,
    residents::{self, Residents},
};
use crate::{
    Error, Health, Progress, Result,
    planner::{Capacity, Plan},
    runtime::OwnedActor,
};

/// A move that fails on the coordinator's side, as when a read does, is tried again after a wait
/// that doubles from the first of these to the second.
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(15);

/// The plan for the fullest cluster seen. Losses are patched over it, so a return moves little.
struct Baseline {
    plan: Plan,
    present: Vec<bool>,
    /// The membership's, when it was made.
    revision: u64,
}

/// Whom a start waits for, if the model does not fit without them.
#[derive(Clone, Copy, Default)]
pub(crate) enum Waiting {
    #[default]
    Never,
    ForAbsentRanks,
    /// Also for machines that have yet to join.
    ForAnyone,
}

impl Waiting {
    /// The bytes that are missing, if `cause` is worth waiting out.
    fn missing(self, cause: &Error) -> Option<u64> {
        let Error::DoesNotFit {
            needed,
            available,
            absent,
            ..
        } = cause
        else {
            return None;
        };
        let waits = match self {
            Self::Never => false,
            Self::ForAbsentRanks => !absent.is_empty(),
            Self::ForAnyone => true,
        };
        waits.then(|| needed.saturating_sub(*available).max(1))
    }
}

pub(crate) struct Rebalancer {
    membership: Membership,
    usage: Arc<ExpertUsage>,
    baseline: Option<Arc<Baseline>>,
    table: Table,
    publisher: Publisher,
    reporter: Reporter,
    residents: Residents,
    /// False during the first load, when the table still has holes.
    is_serving: bool,
    /// Present while a move has to be tried again.
    retry: Option<Duration>,
}

impl Rebalancer {
    /// Plans, and loads all weights.
    pub(crate) async fn load(
        membership: Membership,
        usage: Arc<ExpertUsage>,
        waiting: Waiting,
    ) -> Result<Self> {
        let table = Table {
            units: vec![Vec::new(); membership.home().workload.units()],
            ..Table::default()
        };
        let mut rebalancer = Self {
            reporter: Reporter::new(membership.planning().surveys.clone()),
            membership,
            usage,
            baseline: None,
            table,
            publisher: Publisher::new(),
            residents: Residents::default(),
            is_serving: false,
            retry: None,
        };
        let mut told = String::new();
        while let Err(cause) = rebalancer.settle().await {
            let (problem, missing) = (cause.to_string(), waiting.missing(&cause).ok_or(cause)?);
            let membership = &rebalancer.membership;
            if problem != told && !membership.expects_newcomer() {
                tracing::warn!("waiting for a rank: {problem}");
                told = problem;
                let problem = &told;
                (membership.home().monitor).progress(Progress::Waiting { missing, problem });
            }
            membership.set_short_handed(true);
            membership.changed().await;
        }
        Ok(rebalancer)
    }

    pub(crate) fn tables(&self) -> Tables {
        self.publisher.subscribe()
    }

    pub(crate) fn capacity(&self) -> Option<Capacity> {
        self.table.capacity
    }

    /// Answers every change in the membership from now on.
    pub(crate) fn start(self) -> OwnedActor<Self> {
        let actor = Self::spawn(self);
        let _ = actor.tell(Watch).try_send();
        OwnedActor(actor)
    }

    fn home(&self) -> &Arc<Home> {
        self.membership.home()
    }

    /// Moves weights until they match the plan for the ranks present.
    async fn settle(&mut self) -> Result<()> {
        let plan = loop {
            if self.is_serving && !self.table.is_usable() {
                let Some(stages) = Mover(&self.membership).stand_in(&self.table.stages).await?
                else {
                    continue;
                };
                self.table.stages = stages;
                self.publisher
                    .publish_change(&self.membership, &mut self.table);
            }
            let plan = self.target().await?;
            if self.move_to(&plan).await? {
                break plan;
            }
        };
        self.membership.set_short_handed(false);
        let linked = self.membership.link(self.table.pairs(self.home()));
        if !std::mem::replace(&mut self.is_serving, true) {
            linked.await;
        }
        self.publisher
            .publish(&self.membership, &self.table, self.membership.health());
        self.reporter.report(&self.membership, plan.layout).await;
        Ok(())
    }

    async fn target(&mut self) -> Result<Plan> {
        let problem = self.membership.problem()?;
        let is_known = |baseline: &Baseline| {
            let was_there = |rank| baseline.present.get(rank) == Some(&true);
            let mut ranks = problem.ranks.iter().enumerate();
            baseline.revision == self.membership.revision()
                && ranks.all(|(rank, now)| was_there(rank) || now.absence.is_some())
        };
        let baseline = match self.baseline.clone() {
            Some(baseline) if is_known(&baseline) => baseline,
            known => match (self.membership.plan().await, known) {
                (Ok((problem, plan)), _) => {
                    let present = problem
                        .ranks
                        .iter()
                        .map(|rank| rank.absence.is_none())
                        .collect();
                    self.baseline = Some(Arc::new(Baseline {
                        plan: plan.clone(),
                        present,
                        revision: self.membership.revision(),
                    }));
                    return Ok(plan);
                }
                // A newcomer whose share does not fit must not stop a job that works without it.
                (Err(cause), Some(baseline)) => {
                    tracing::warn!("the plan stays as it is: {cause}");
                    baseline
                }
                (Err(cause), None) => return Err(cause),
            },
        };
        let problem = self.membership.problem()?;
        self.home()
            .executor()
            .aside(move || problem.mend(&baseline.plan))
            .await
    }

    /// Says `false` if the membership changed on the way.
    async fn move_to(&mut self, plan: &Plan) -> Result<bool> {
        let keeps_stages = self
            .table
            .stages
            .iter()
            .map(|stage| &stage.plan)
            .eq(&plan.stages);
        let offloads = self.usage.offloads(&self.membership, &self.table, plan)?;
        let (mover, home) = (Mover(&self.membership), self.membership.home());
        let mut held_back = None;
        let has_moved = if !self.is_serving {
            let (mut done, total) = (0, home.workload.total_bytes());
            let report = |_: &mut Table, unit: usize| {
                done += home.workload.bytes(unit, &home.workload.whole(unit));
                home.monitor.progress(Progress::Loading { done, total });
            };
            let stages = mover.stages(&plan.stages, self.table.stages.clone());
            let (stages, has_moved) = futures::join!(
                stages,
                mover.units(plan, &offloads, &mut self.table, false, report)
            );
            self.table.stages = stages?.unwrap_or_default();
            has_moved?
        } else if !keeps_stages && !self.table.has_lost_experts() && self.has_room_for_both(plan) {
            // Experts that moved ahead of their layers would cost a round trip each until those follow.
            mover
                .units(
                    plan,
                    &offloads,
                    held_back.insert(self.table.clone()),
                    false,
                    |_, _| {},
                )
                .await?
        } else {
            let publish =
                |table: &mut Table, _| self.publisher.publish_change(&self.membership, table);
            mover
                .units(plan, &offloads, &mut self.table, true, publish)
                .await?
        };
        let units = held_back.map(|table| table.units);
        if !has_moved
            || (self.is_serving && self.must_free_gpu_for(plan) && !self.withdraw_stages().await)
        {
            return Ok(false);
        }
        // A stage that stayed could not fill a new KV cache while it answers from the old one.
        let renews_all = self.is_serving && !keeps_stages && !self.table.uses_gpu();
        let reused = match renews_all {
            true => Vec::new(),
            false => self.table.stages.clone(),
        };
        let Some(stages) = Mover(&self.membership).stages(&plan.stages, reused).await? else {
            return Ok(false);
        };
        (self.table.stages, self.table.capacity) = (stages, plan.capacity);
        self.table.units = units.unwrap_or(std::mem::take(&mut self.table.units));
        self.table.version += u64::from(self.is_serving && !keeps_stages);
        Ok(!self.membership.has_changed())
    }

    /// Whether every rank can hold its experts under `plan` beside those that it has.
    fn has_room_for_both(&self, plan: &Plan) -> bool {
        let workload = &self.home().workload;
        let (mut held, mut arriving) = (vec![0; plan.rooms.len()], vec![0; plan.rooms.len()]);
        for (unit, (holdings, wanted)) in self
            .table
            .units
            .iter()
            .zip(plan.experts.units())
            .enumerate()
        {
            for holding in holdings {
                held[holding.rank()] += workload.bytes(unit, &holding.part);
            }
            for new in wanted
                .iter()
                .filter(|wanted| !holdings.iter().any(|it| it.serves(wanted)))
            {
                arriving[new.rank] += workload.bytes(unit, &new.part);
            }
        }
        (0..held.len()).all(|rank| {
            arriving[rank] == 0 || held[rank] + arriving[rank] <= plan.rooms[rank].total
        })
    }

    /// Whether a GPU would hold an old and a new backbone at once, for which no plan leaves room.
    fn must_free_gpu_for(&self, plan: &Plan) -> bool {
        let old: Vec<_> = self.table.stages.iter().map(|stage| &stage.plan).collect();
        let leaves = |rank| {
            old.iter()
                .any(|stage| !plan.stages.contains(stage) && stage.is_on_gpu_of(rank))
        };
        let arrives = |rank| {
            plan.stages
                .iter()
                .any(|stage| !old.contains(&stage) && stage.is_on_gpu_of(rank))
        };
        (0..plan.rooms.len()).any(|rank| leaves(rank) && arrives(rank))
    }

    /// Has the pipeline stop, and waits until its backbones are freed. Says `false` if the
    /// membership changes first.
    async fn withdraw_stages(&mut self) -> bool {
        let backbones = self.table.stages.iter().flat_map(|stage| &stage.backbones);
        let released = join_all(Vec::from_iter(
            backbones.map(|backbone| backbone.released()),
        ));
        self.table.stages.clear();
        self.publisher
            .publish_change(&self.membership, &mut self.table);
        tokio::select! {
            biased;
            () = self.membership.changed() => false,
            _ = released => true,
        }
    }

    /// Until the membership changes, keeps the most used experts on a GPU that is full.
    async fn follow_until_change(&mut self) {
        while self.usage.matters() && self.table.is_usable() {
            if tokio::time::timeout(residents::INTERVAL, self.membership.changed())
                .await
                .is_ok()
            {
                return;
            }
            let following = self.residents.follow(
                &self.usage,
                &self.membership,
                &mut self.table,
                &self.publisher,
            );
            if let Err(cause) = following.await {
                tracing::warn!("the experts stay where they are: {cause}");
                break;
            }
        }
        self.membership.changed().await;
    }

    /// Goes on with the table as it is if that can answer, and otherwise lets requests fail.
    fn cope_with(&mut self, cause: Error) {
        let is_short = matches!(cause, Error::DoesNotFit { .. });
        // A rank that is leaving stays for one that is about to take its place.
        if is_short && self.table.is_usable() && self.membership.expects_newcomer() {
            return;
        }
        self.membership.set_short_handed(is_short);
        self.retry = (!is_short).then(|| {
            self.retry
                .map_or(FIRST_RETRY, |last| LONGEST_RETRY.min(2 * last))
        });
        // Where other ranks only lend their memory, a coordinator that is left without it says so.
        let is_central = self
            .baseline
            .as_ref()
            .is_some_and(|it| it.plan.layout.is_central(self.home().address()));
        if self.table.is_usable() && !(is_short && is_central) {
            tracing::warn!("the weights stay where they are for now: {cause}");
            self.publisher
                .publish(&self.membership, &self.table, Health::Degraded);
        } else {
            self.publisher.give_up(&self.membership, cause);
        }
    }
}

impl Actor for Rebalancer {
    type Args = Self;
    type Error = Infallible;

    async fn on_start(rebalancer: Self, _: ActorRef<Self>) -> Result<Self, Infallible> {
        Ok(rebalancer)
    }

    async fn on_panic(
        &mut self,
        myself: WeakActorRef<Self>,
        panic: PanicError,
    ) -> Result<ControlFlow<ActorStopReason>, Infallible> {
        self.cope_with(Error::Internal(panic.to_string()));
        myself.upgrade().map(|myself| myself.tell(Watch).try_send());
        Ok(ControlFlow::Continue(()))
    }
}

/// Waits for one change, or for the time to try again, and settles.
struct Watch;

impl Message<Watch> for Rebalancer {
    type Reply = ();

    async fn handle(&mut self, _: Watch, context: &mut Context<Self, ()>) {
        match self.retry {
            Some(wait) => drop(tokio::time::timeout(wait, self.membership.changed()).await),
            None => self.follow_until_change().await,
        }
        self.home().monitor.weights_are_moving();
        match self.settle().await {
            Ok(()) => {
                self.retry = None;
                self.home().monitor.settled();
            }
            Err(cause) => self.cope_with(cause),
        }
        let _ = context.actor_ref().tell(Watch).try_send();
    }
}
