//! Keeps the weights where the plan for the ranks now present wants them. The first load, a
//! failover and a rank's return are all the same move, made stage by stage.

use std::sync::Arc;

use futures::{FutureExt, StreamExt, future::join_all, stream::FuturesOrdered};
use partita_engine::{Assignment, Division, ExpertPlan, Offload};
use tokio::sync::watch;

use super::{
    Roster, Setup, spilling,
    table::{Post, Routing, Table},
};
use crate::{Error, Event, Health, Progress, Result, planner::Planner};

/// One stage is sent while the one before is packed; more would only take memory.
const STAGES_IN_FLIGHT: usize = 2;

/// The plan for the fullest cluster seen. Losses are patched over it, so a return moves little.
struct Home {
    division: Division,
    plan: ExpertPlan,
    present: Vec<bool>,
}

pub(super) struct Keeper {
    roster: Roster,
    home: Option<Arc<Home>>,
    table: Table,
    routing: Arc<Routing>,
    /// False during the first load, when the table still has holes.
    serving: bool,
}

impl Keeper {
    pub(super) fn new(roster: Roster) -> Self {
        let table = Table {
            epoch: 0,
            stages: vec![Vec::new(); roster.setup.workload.units()],
        };
        let routing = Routing {
            table: watch::Sender::new(Err(Error::Stopped)),
            stepping: ().into(),
        };
        Self {
            roster,
            home: None,
            table,
            routing: Arc::new(routing),
            serving: false,
        }
    }

    pub(super) fn routing(&self) -> Arc<Routing> {
        self.routing.clone()
    }

    /// Answers every change in the roster, for as long as the job lasts.
    pub(super) async fn keep(mut self) {
        let monitor = self.roster.setup.monitor.clone();
        while self.roster.changed().await {
            monitor.update(|status| status.health = status.health.max(Health::Degraded));
            match self.settle().await {
                Ok(()) => monitor.announce(Event::Settled),
                Err(cause) => {
                    monitor.update(|status| status.health = Health::Unavailable);
                    monitor.announce(Event::Unavailable {
                        cause: cause.to_string(),
                    });
                    drop(self.routing.table.send_replace(Err(cause)));
                }
            }
        }
        // No rank can return, but those that are left must keep what they hold.
        std::future::pending().await
    }

    /// Moves weights until they match the plan for the ranks present.
    pub(super) async fn settle(&mut self) -> Result<()> {
        loop {
            self.roster.catch_up();
            let plan = self.target().await?;
            if self.move_to(&plan).await? {
                break;
            }
        }
        self.serving = true;
        let health = if self.roster.is_complete() {
            Health::Healthy
        } else {
            Health::Degraded
        };
        publish(&self.roster, &self.routing, &self.table, health);
        Ok(())
    }

    pub(super) async fn target(&mut self) -> Result<ExpertPlan> {
        let ranks = self.roster.candidates();
        let present: Vec<_> = ranks.iter().map(|rank| rank.absence.is_none()).collect();
        let knows_all = |home: &Arc<Home>| {
            present
                .iter()
                .zip(&home.present)
                .all(|(now, then)| now <= then)
        };
        let home = match self.home.clone() {
            Some(home) if knows_all(&home) => home,
            known => match (self.roster.choose(ranks.clone(), true).await, known) {
                (Ok((division, plan)), _) => {
                    self.home = Some(Arc::new(Home {
                        division,
                        plan: plan.clone(),
                        present,
                    }));
                    return Ok(plan);
                }
                // A newcomer whose share does not fit must not stop a job that works without it.
                (Err(cause), Some(home)) => {
                    tracing::warn!("the plan stays as it is: {cause}");
                    home
                }
                (Err(cause), None) => return Err(cause),
            },
        };
        let setup = self.roster.setup.clone();
        let cover = move || {
            Planner {
                workload: &setup.workload,
                ranks: &ranks,
            }
            .cover(&home.division, &home.plan)
        };
        self.roster.setup.home.executor.aside(cover).await
    }

    /// Says `false` if the roster changed on the way. Loads in flight are never abandoned.
    async fn move_to(&mut self, plan: &ExpertPlan) -> Result<bool> {
        let Self {
            roster,
            table,
            routing,
            serving,
            ..
        } = self;
        let (
            roster,
            routing,
            Setup {
                workload, monitor, ..
            },
        ) = (&*roster, &**routing, &*roster.setup);
        let spills = spilling::spills(roster, table, plan)?;
        let (mut moves, mut next) = (FuturesOrdered::new(), 0);
        let (mut arrived, mut done, total) = (0, 0, workload.total_bytes());
        loop {
            while moves.len() < STAGES_IN_FLIGHT && next < workload.units() && !roster.has_news() {
                let held = table.stages[next].clone();
                moves.push_back(
                    fill(roster, next, (&plan.units()[next], &spills[next]), held).boxed(),
                );
                next += 1;
            }
            let Some(filled) = moves.next().await else {
                return Ok(arrived == workload.units());
            };
            if filled.is_err() {
                moves.by_ref().count().await;
            }
            let Some((stage, posts)) = filled? else {
                continue;
            };
            arrived += 1;
            let mut displaced = std::mem::replace(&mut table.stages[stage], posts);
            displaced.retain(|old| !table.stages[stage].iter().any(|new| Arc::ptr_eq(new, old)));
            if !*serving {
                done += workload.bytes(stage, &workload.whole(stage));
                monitor.progress(Progress::Loading { done, total });
            } else if !displaced.is_empty() {
                table.epoch += 1;
                publish(roster, routing, table, Health::Degraded);
                if displaced.iter().any(|post| post.member().loss().is_none()) {
                    // They take memory until the step ends, and so count as a stage in flight.
                    moves.push_back(routing.stepping.lock().map(|_| Ok(None)).boxed());
                }
            }
        }
    }
}

fn publish(roster: &Roster, routing: &Routing, table: &Table, health: Health) {
    let Setup {
        workload,
        monitor,
        seats,
        ..
    } = &*roster.setup;
    let mut held = vec![0; seats.len()];
    for (stage, posts) in table.stages.iter().enumerate() {
        for post in posts.iter().filter(|post| post.member().loss().is_none()) {
            held[post.member().seat] += workload.bytes(stage, &post.part);
        }
    }
    monitor.update(|status| {
        (status.health, status.epoch) = (health, table.epoch);
        for (seat, rank) in status.ranks.iter_mut().enumerate() {
            rank.shard_bytes = held[seat];
            rank.shipped_bytes += roster
                .member(seat)
                .map_or(0, |member| member.take_shipped());
        }
    });
    drop(routing.table.send_replace(Ok(Arc::new(table.clone()))));
}

/// The posts that serve a stage: those `held` already, and new ones, loaded on all ranks at once.
/// `None` if one of the ranks is lost.
async fn fill(
    roster: &Roster,
    stage: usize,
    (wanted, spills): (&[Assignment], &[Offload]),
    held: Vec<Arc<Post>>,
) -> Result<Option<(usize, Vec<Arc<Post>>)>> {
    let post = async |wanted: &Assignment, spill: &Offload| {
        if let Some(post) = held.iter().find(|post| post.serves(wanted)) {
            return Ok::<_, Error>(Some(post.clone()));
        }
        let Some(member) = roster.member(wanted.rank) else {
            return Ok(None);
        };
        let cargo = roster.setup.workload.weights(stage, &wanted.part)?;
        let holding = member
            .load(cargo, spill.clone(), &*roster.setup.home.executor)
            .await?;
        Ok(holding.map(|holding| {
            Arc::new(Post {
                part: wanted.part.clone(),
                spill: spill.clone(),
                holding,
            })
        }))
    };
    let posts = join_all((0..wanted.len()).map(|index| post(&wanted[index], &spills[index]))).await;
    let posts = posts.into_iter().collect::<Result<Vec<_>>>()?;
    Ok(posts
        .into_iter()
        .collect::<Option<_>>()
        .map(|posts| (stage, posts)))
}
