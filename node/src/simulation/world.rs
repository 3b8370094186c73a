//! Running a scenario: a turmoil host for each machine, stepped until the script ends.

use std::{
    cell::Cell,
    error::Error,
    net::SocketAddr,
    rc::Rc,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::future::BoxFuture;
use partita_engine::{CpuOptions, Device};
use partita_transport::{Endpoint, Keys, Link};

use super::{Cluster, Failure, Fault, Scenario, host::Host, scenario::Chance, wire::Wire};
use crate::{
    Error as PartitaError, Event,
    protocol::version,
    rank::Rank,
    runtime::lock,
    worker::{self, Dial, serve},
};

/// Packets are delivered this often. A finer clock makes every run slower.
const TICK: Duration = Duration::from_millis(5);

/// What a socket queues before it drops packets.
const SOCKET_PACKETS: usize = 1024;

const COORDINATOR: &str = "coordinator";

fn host_name(rank: usize) -> String {
    format!("rank-{rank}")
}

/// Each rank has a port of its own, so that ports alone tell packets' destinations apart.
fn port(rank: usize) -> u16 {
    7000 + rank as u16
}

pub(super) fn socket_address(rank: usize) -> SocketAddr {
    SocketAddr::new(turmoil::lookup(host_name(rank)), port(rank))
}

/// What the script, the ranks and the loop that steps them share.
pub(super) struct World {
    pub scenario: Scenario,
    pub keys: Keys,
    /// Does the arithmetic of all machines.
    pub device: Device,
    pub wire: Arc<Wire>,
    /// One for each rank.
    pub hosts: Vec<Arc<Host>>,
    pub coordinator: Arc<Host>,
    /// Faults and, as `None`, cures that take effect between two steps.
    pub pending: Mutex<Vec<(usize, Option<Fault>)>>,
    pub events: Mutex<Vec<(Duration, Event)>>,
    pub story: Mutex<Vec<String>>,
}

impl World {
    fn new(scenario: &Scenario) -> crate::Result<Self> {
        let network = scenario.network.clone();
        let rng = scenario.rng(Chance::Packets).into();
        Ok(Self {
            scenario: scenario.clone(),
            keys: Keys::generate()?,
            device: Device::cpu(CpuOptions::new(1, false))?,
            wire: Arc::new(Wire {
                network,
                rng,
                fingerprint: Mutex::default(),
            }),
            hosts: scenario.ranks.iter().map(|_| Arc::default()).collect(),
            coordinator: Arc::default(),
            pending: Mutex::default(),
            events: Mutex::default(),
            story: Mutex::default(),
        })
    }

    pub(super) fn tell(&self, what: std::fmt::Arguments) {
        lock(&self.story).push(format!(
            "{:9.3} s  {what}",
            turmoil::elapsed().as_secs_f64()
        ));
    }

    pub(super) fn failure(&self, problem: &dyn std::fmt::Display) -> Failure {
        let problem = format!("{problem}\n{}", lock(&self.story).join("\n"));
        Failure {
            seed: self.scenario.seed,
            problem,
        }
    }

    /// A listening rank, from its start to its crash.
    async fn listen(self: Arc<Self>, index: usize) -> turmoil::Result {
        let host = &self.hosts[index];
        let mut rank = host.boot(
            &index.to_string(),
            &self.scenario.ranks[index],
            &self.device,
        );
        let socket = self.wire.bind(host, port(index)).await?;
        let endpoint = Endpoint::server(socket, &self.keys, version())?;
        rank.info.socket = Some(socket_address(index));
        let (rank, host) = (rank.with_disk(host.disk.clone()), host.clone());
        serve(
            &endpoint,
            Station {
                world: self.clone(),
                host,
                rank,
            },
        )
        .await;
        Ok(())
    }

    /// Makes a link from `host`, which must be the turmoil host that is running.
    pub(super) async fn dial(
        &self,
        host: &Arc<Host>,
        peer: SocketAddr,
        timeout: Duration,
    ) -> crate::Result<Link> {
        let socket = self
            .wire
            .bind(host, 0)
            .await
            .map_err(|cause| PartitaError::Internal(cause.to_string()))?;
        Ok(Endpoint::client(socket, &self.keys, version())?
            .connect(peer, timeout)
            .await?)
    }

    fn play(self: &Arc<Self>, script: impl Future<Output = ()> + 'static) -> turmoil::Result {
        let Scenario {
            seed,
            network,
            time_limit,
            ranks,
            ..
        } = &self.scenario;
        let mut simulation = turmoil::Builder::new()
            .rng_seed(*seed)
            .tick_duration(TICK)
            .simulation_duration(Duration::MAX)
            .min_message_latency(network.delay)
            .max_message_latency(network.delay + network.jitter)
            .udp_capacity(SOCKET_PACKETS)
            .build();
        for rank in (0..ranks.len()).filter(|&rank| self.scenario.is_remote(rank)) {
            let world = self.clone();
            simulation.host(host_name(rank), move || world.clone().listen(rank));
        }
        simulation.client(COORDINATOR, async {
            script.await;
            Ok(())
        });
        while !simulation.step()? {
            if simulation.elapsed() > *time_limit {
                return Err(format!("it has hung: {time_limit:?} have passed").into());
            }
            for (rank, change) in std::mem::take(&mut *lock(&self.pending)) {
                let is_peer = |&other: &usize| other != rank && self.scenario.is_remote(other);
                let peers: Vec<_> = (0..ranks.len()).filter(is_peer).map(host_name).collect();
                apply(&mut simulation, &host_name(rank), &peers, change);
            }
        }
        Ok(())
    }
}

/// A listening rank.
struct Station {
    world: Arc<World>,
    host: Arc<Host>,
    rank: Rank,
}

impl worker::Host for Station {
    fn arrive(&self) -> Rank {
        self.rank.clone()
    }
}

impl Dial for Station {
    fn dial(
        &self,
        peer: SocketAddr,
        _: Option<Keys>,
        timeout: Duration,
    ) -> BoxFuture<'_, crate::Result<Link>> {
        Box::pin(self.world.dial(&self.host, peer, timeout))
    }
}

fn apply(simulation: &mut turmoil::Sim, host: &str, peers: &[String], change: Option<Fault>) {
    for other in peers.iter().map(String::as_str).chain([COORDINATOR]) {
        match change {
            Some(Fault::NoPeers) if other == COORDINATOR => {}
            Some(Fault::Partition | Fault::NoPeers) => simulation.partition(other, host),
            Some(Fault::Mute) => simulation.partition_oneway(host, other),
            Some(Fault::Deaf) => simulation.partition_oneway(other, host),
            Some(_) => {}
            None => simulation.repair(other, host),
        }
    }
    match change {
        Some(Fault::Crash) => simulation.crash(host),
        None if !simulation.is_host_running(host) => simulation.bounce(host),
        _ => {}
    }
}

impl Scenario {
    /// Plays `script` on the coordinator's machine, where tokio's timers follow the simulated
    /// clock. It fails if the script panics or hangs. Call it outside any tokio runtime.
    pub fn run<T: 'static>(
        &self,
        script: impl AsyncFnOnce(Cluster) -> T + 'static,
    ) -> Result<T, Failure> {
        let early = |cause: crate::Error| Failure {
            seed: self.seed,
            problem: cause.to_string(),
        };
        let world = Arc::new(World::new(self).map_err(early)?);
        let outcome = Rc::new(Cell::new(None));
        let (cluster, slot) = (Cluster(world.clone()), outcome.clone());
        let played = world.play(async move { slot.set(Some(script(cluster).await)) });
        let unfinished = || Box::<dyn Error>::from("the script did not finish");
        played
            .and_then(|()| outcome.take().ok_or_else(unfinished))
            .map_err(|e| world.failure(&e))
    }
}
