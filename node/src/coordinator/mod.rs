//! The job's coordinator: schedules batches, sends them through the pipeline, and samples.
//!
//! Two actors run side by side. The [`CoordinatorActor`] takes steps under one table of who holds
//! what. The [`Rebalancer`] follows ranks as they come and go, moves weights, and publishes new
//! tables. Steps wait for it only after the loss of a stage, until a stand-in is loaded.

mod actor;
mod epochs;
mod recorder;
mod warm_up;

use std::{sync::Arc, time::Duration};

pub(crate) use actor::{Apply, CoordinatorActor, Explain, Record, Submit};
use kameo::actor::ActorRef;
use partita_engine::Workload;
use tokio::sync::mpsc;
use tracing::Instrument;

use crate::{
    Result,
    group::{
        Change, Exchanger, ExpertUsage, Home, Membership, Planning, Rebalancer, Slot, Waiting,
    },
    mesh::{Mesh, Port},
    monitor::{Monitor, OnProgress},
    planner::Capacity,
    protocol::Address,
    rank::{Admission, JobTerms, Rank},
    runtime::{OwnedActor, Task},
    scheduler::Scheduler,
    speculation::Speculator,
    worker::Worker,
};

/// Time for the closing packets to leave, so that listening ranks are free at once.
const FAREWELL: Duration = Duration::from_millis(20);

/// A scripted loss, for tests.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Fault {
    pub rank: Address,
    /// Counted over all requests.
    pub after_tokens: u64,
}

/// A coordinator that has its own devices, and has not yet reached any rank.
pub(crate) struct Launch {
    pub home: Arc<Home>,
    slots: Vec<Slot>,
    worker: Worker,
    port: Port,
}

/// How a job starts and runs, beside its model and its ranks.
#[derive(Default)]
pub(crate) struct Options {
    pub planning: Planning,
    pub usage: Arc<ExpertUsage>,
    pub waiting: Waiting,
    /// Slots that come and go while it runs.
    pub changes: Option<mpsc::Receiver<Change>>,
    pub faults: Vec<Fault>,
    pub speculator: Speculator,
}

/// A coordinator at work on the current runtime.
pub(crate) struct Running {
    pub home: Arc<Home>,
    /// At the start. `None` without a model.
    pub capacity: Option<Capacity>,
    actor: OwnedActor<CoordinatorActor>,
    rebalancer: OwnedActor<Rebalancer>,
    usage: Arc<ExpertUsage>,
    _saving: Task,
}

impl Launch {
    /// It must run on the thread that the coordinator is to have, which `rank` was opened on.
    pub(crate) fn new(
        workload: Workload,
        rank: Rank,
        slots: Vec<Slot>,
        progress: OnProgress,
        terms: JobTerms,
    ) -> Self {
        let monitor = Monitor::new(slots.iter().map(|slot| slot.name.clone()), progress);
        let address = slots
            .iter()
            .position(|slot| slot.connector.is_none())
            .unwrap_or(slots.len());
        let port = Port::new(Mesh::new(address), address);
        let worker = Worker::start(rank, port.clone(), 0, Some(monitor.clone()));
        let home = Home::new(
            workload,
            monitor,
            Admission::of_coordinator(port.clone(), terms),
            worker.loader.clone(),
        );
        Self {
            home,
            slots,
            worker,
            port,
        }
    }

    /// Tries to reach every rank.
    pub(crate) async fn gather(&self, planning: Planning) -> Result<Membership> {
        Membership::gather(self.home.clone(), self.slots.clone(), planning).await
    }

    /// Reaches the ranks, plans, and loads the weights.
    pub(crate) async fn start(self, options: Options) -> Result<Running> {
        let Options {
            planning,
            usage,
            waiting,
            changes,
            faults,
            speculator,
        } = options;
        let mut membership = self.gather(planning).await?;
        if let Some(changes) = changes {
            membership.follow(changes);
        }
        let rebalancer = Rebalancer::load(membership, usage.clone(), waiting);
        let rebalancer = rebalancer.instrument(tracing::info_span!("load")).await?;
        let Self {
            home, worker, port, ..
        } = self;
        let exchanger = Exchanger {
            rank: home.rank().clone(),
            port,
            monitor: Some(home.monitor.clone()),
        };
        let epochs = epochs::Epochs::new(home.clone(), exchanger, rebalancer.tables());
        let capacity = rebalancer.capacity();
        let scheduler = capacity.map(|capacity| Scheduler::new(capacity, speculator));
        Ok(Running {
            actor: CoordinatorActor::start(home.clone(), worker, epochs, scheduler, faults),
            rebalancer: rebalancer.start(),
            _saving: Task::spawn(usage.clone().save_regularly(home.clone())),
            usage,
            capacity,
            home,
        })
    }
}

impl Running {
    pub(crate) fn actor(&self) -> ActorRef<CoordinatorActor> {
        self.actor.0.clone()
    }

    /// Ends every request and every link.
    pub(crate) async fn stop(self) {
        self.actor.stop().await;
        self.rebalancer.stop().await;
        self.usage.save(&self.home).await;
        if self.home.has_links() {
            Self::farewell().await;
        }
    }

    /// Lets the runtime drop what was abandoned, and tell the ranks.
    pub(crate) async fn farewell() {
        tokio::time::sleep(FAREWELL).await;
    }
}
