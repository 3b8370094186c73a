//! What a script can do to a simulated cluster.

use std::{fmt, net::SocketAddr, sync::Arc, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use partita_transport::Endpoint;
use tokio::sync::{
    broadcast::{Receiver, error::RecvError},
    watch,
};

use super::{
    Scenario,
    host::{Condition, lock},
    world::{World, host_name, port},
};
use crate::{
    Builder, Coordinator, Error, Event, Result,
    coordinator::{Connection, Connector, Lodging, Monitor, Running, Seat, Setup},
    limits::DEFAULT_PATIENCE,
    protocol::version,
    scheduler::Capacity,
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
        let seat = |rank: usize| Seat {
            name: rank.to_string(),
            share: scenario.ranks[rank].share,
            memory: None,
            patience: DEFAULT_PATIENCE,
            connector: (rank > 0 || !own_rank).then(|| Arc::new(Dial(self.0.clone(), rank)) as _),
        };
        let seats: Vec<_> = (0..ranks).map(seat).collect();
        let loaded = builder.open()?;
        let workload = loaded.workload.clone();
        // A machine's memory bounds its shard alone.
        let lodge = |model| {
            Capacity::new(model, builder.limits, u64::MAX, 0).map(|it| Lodging::in_ram(model, it))
        };
        let lodging = workload.model().map(|model| lodge(model)).transpose()?;
        let setup = Arc::new(Setup {
            monitor: Monitor::new(seats.iter().map(|seat| seat.name.clone()), builder.progress),
            lodging,
            habits: Default::default(),
            always_measure: false,
            plans: None,
            faults: builder.faults,
            workload,
            seats,
            home,
        });
        tokio::spawn(record(self.0.clone(), setup.monitor.subscribe()));
        let running = Running::start(setup.clone()).await?;
        let (stop, mut stopping) = watch::channel(false);
        let handle = Coordinator::new(&setup, &running, loaded, builder.queue, stop);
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
            Fault::Crash | Fault::Partition | Fault::Mute | Fault::Deaf => {}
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

/// Reaches the listening rank with this index.
struct Dial(Arc<World>, usize);

impl Connector for Dial {
    fn connect(&self, patience: Duration) -> BoxFuture<'_, Result<Connection>> {
        let Self(world, rank) = self;
        Box::pin(async move {
            let socket = world.wire.bind(&world.coordinator, 0).await;
            let socket = socket.map_err(|cause| Error::Internal(cause.to_string()))?;
            let address = SocketAddr::new(turmoil::lookup(host_name(*rank)), port(*rank));
            let endpoint = Endpoint::client(socket, &world.keys, version())?;
            let link = endpoint.connect(address, patience).await?;
            Ok(Connection {
                link,
                ended: std::future::pending().boxed(),
            })
        })
    }
}
