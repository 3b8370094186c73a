//! What a script can do to a simulated cluster.

use std::{fmt, sync::Arc, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use tokio::sync::{
    broadcast::{Receiver, error::RecvError},
    watch,
};

use super::{
    Scenario,
    host::Condition,
    world::{World, socket_address},
};
use crate::{
    Builder, Coordinator, Error, Event, Result,
    coordinator::{Launch, Options},
    group::{Planning, Slot},
    limits::DEFAULT_TIMEOUT,
    planner::Preferences,
    rank::{Admission, Connector, Joined},
    runtime::lock,
};

/// What can befall a rank. It lasts until [`Cluster::heal`], unless it says otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// Its process is killed. Only its disk is left when it starts again.
    Crash,
    /// Its process is stopped: it neither computes nor answers, and packets wait for it.
    Freeze,
    /// No packet passes either way.
    Partition,
    /// Nothing that it sends arrives.
    Mute,
    /// Nothing that is sent to it arrives.
    Deaf,
    /// Its computations stand still, while its network lives.
    Hang,
    /// Its computations fail.
    BrokenDevice,
    /// Its next computation takes this much longer and advances all the while, as a long prefill does.
    Busy(Duration),
    /// Every entry that is now in its cache is spoilt.
    DamagedDisk,
    /// It reaches the coordinator, but no other rank.
    NoPeers,
}

/// The machines of a [`Scenario`] that is running. Its ranks are listening from the start.
#[derive(Clone)]
pub struct Cluster(pub(super) Arc<World>);

impl Cluster {
    /// Starts a coordinator on these machines, with `builder`'s model and limits.
    pub async fn start(&self, builder: Builder) -> Result<Coordinator> {
        self.start_on(
            builder,
            self.0.scenario.ranks.len(),
            self.0.scenario.own_rank,
        )
        .await
    }

    /// As [`Cluster::start`], on the first `ranks` machines.
    pub(super) async fn start_on(
        &self,
        builder: Builder,
        ranks: usize,
        own_rank: bool,
    ) -> Result<Coordinator> {
        let World {
            scenario,
            device,
            coordinator,
            ..
        } = &*self.0;
        let none = || Error::Settings("a cluster has at least one rank".into());
        let home = coordinator.boot("0", scenario.ranks.first().ok_or_else(none)?, device);
        let slot = |rank: usize| Slot {
            name: rank.to_string(),
            share: scenario.ranks[rank].share,
            memory: None,
            timeout: DEFAULT_TIMEOUT,
            speed: None,
            connector: (rank > 0 || !own_rank).then(|| Arc::new(Listening(self.0.clone())) as _),
            kind: Default::default(),
        };
        let loaded = builder.open()?;
        let launch = Launch::new(
            loaded.workload.clone(),
            home,
            (0..ranks).map(slot).collect(),
            builder.progress.clone(),
            Default::default(),
        );
        tokio::spawn(record(self.0.clone(), launch.home.monitor.subscribe()));
        let preferences = Preferences {
            split: builder.split.unwrap_or(scenario.split),
            stages: builder
                .stages
                .or(scenario.stages.map(|stages| stages.min(ranks))),
            limits: builder.limits,
        };
        let planning = Planning {
            preferences,
            ..Planning::default()
        };
        let options = Options {
            planning,
            speculator: builder.load_drafts(None, &launch.home).await?,
            waiting: builder.waiting,
            faults: builder.faults.clone(),
            ..Options::default()
        };
        let running = launch.start(options).await?;
        let (stop, mut stopping) = watch::channel(false);
        let handle = Coordinator::new(&running, loaded, &builder, stop, None);
        tokio::spawn(async move {
            drop(stopping.wait_for(|stop| *stop).await);
            running.stop().await;
        });
        Ok(handle)
    }

    /// Strikes a rank, within 5 ms.
    ///
    /// # Panics
    /// If there is no such rank, or it lives inside the coordinator.
    pub fn inject(&self, rank: usize, fault: Fault) {
        self.change(rank, Some(fault));
        self.0.tell(format_args!("fault on rank {rank}: {fault:?}"));
        let host = &self.0.hosts[rank];
        let mut condition = lock(&host.condition);
        match fault {
            Fault::Freeze => condition.frozen = true,
            Fault::Hang => condition.hung = true,
            Fault::BrokenDevice => condition.broken = true,
            Fault::Busy(time) => condition.backlog += time,
            Fault::DamagedDisk => host.disk.damage(),
            Fault::Crash | Fault::Partition | Fault::Mute | Fault::Deaf | Fault::NoPeers => {}
        }
    }

    /// Ends all faults of a rank, and starts it again if it has crashed.
    ///
    /// # Panics
    /// As [`Cluster::inject`] does.
    pub fn heal(&self, rank: usize) {
        self.change(rank, None);
        self.0.tell(format_args!("rank {rank} is healed"));
        *lock(&self.0.hosts[rank].condition) = Condition::default();
    }

    /// Stops the coordinator's network and devices for a while, as a laptop's lid does.
    pub async fn pause_coordinator(&self, time: Duration) {
        self.0
            .tell(format_args!("the coordinator pauses for {time:?}"));
        lock(&self.0.coordinator.condition).frozen = true;
        tokio::time::sleep(time).await;
        let mut condition = lock(&self.0.coordinator.condition);
        (condition.frozen, condition.woke) = (false, Some(self.now()));
    }

    /// Sets whether the coordinator's reads fail when it loads or sends weights.
    pub fn fail_reads(&self, fail: bool) {
        self.0
            .tell(format_args!("reads {}", if fail { "fail" } else { "work" }));
        lock(&self.0.coordinator.condition).fails_reads = fail;
    }

    fn change(&self, rank: usize, change: Option<Fault>) {
        assert!(
            self.0.scenario.is_remote(rank),
            "no rank {rank} is on a machine of its own"
        );
        lock(&self.0.pending).push((rank, change));
    }

    /// The simulated time since the run began.
    pub fn now(&self) -> Duration {
        turmoil::elapsed()
    }

    /// All that its coordinators have announced, during their starts too, and when.
    pub fn events(&self) -> Vec<(Duration, Event)> {
        lock(&self.0.events).clone()
    }

    pub(super) fn scenario(&self) -> &Scenario {
        &self.0.scenario
    }
}

impl fmt::Debug for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Cluster").field(self.scenario()).finish()
    }
}

async fn record(world: Arc<World>, mut events: Receiver<Event>) {
    loop {
        match events.recv().await {
            Ok(event) => {
                world.tell(format_args!("{event}"));
                lock(&world.events).push((turmoil::elapsed(), event));
            }
            Err(RecvError::Lagged(_)) => {}
            Err(RecvError::Closed) => return,
        }
    }
}

/// Reaches a listening rank.
struct Listening(Arc<World>);

impl Connector for Listening {
    fn connect<'a>(&'a self, admission: &'a Admission) -> BoxFuture<'a, Result<Joined>> {
        Box::pin(async move {
            let link = self
                .0
                .dial(
                    &self.0.coordinator,
                    socket_address(admission.address),
                    admission.timeout,
                )
                .await?;
            Ok(Joined {
                handle: admission.greet(link, None).await?,
                ended: std::future::pending().boxed(),
            })
        })
    }
}
