//! A rank on a thread of its own, behind a real socket.

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use futures::{
    FutureExt,
    future::{BoxFuture, OptionFuture},
};
use partita_transport::{Endpoint, Keys, Link, Socket};
use tokio::sync::{SetOnce, oneshot, watch};

use super::{
    listen::{Callers, Door, Host},
    peers::Dial,
};
use crate::{
    Error, Result,
    protocol::version,
    rank::{Cache, CheckpointChoice, Hardware, Loss, Rank, free_memory, return_memory},
    runtime::on_own_thread,
};

/// Time for the actor and its last computation to let go of a shard.
const RELEASE_TIME: Duration = Duration::from_millis(250);

/// Time for the last packet of a link that the rank has made itself.
const FAREWELL: Duration = Duration::from_millis(20);

/// A rank that serves one coordinator after another, until this is dropped.
#[derive(Debug)]
pub struct Listener {
    address: SocketAddr,
    stop: watch::Sender<bool>,
    visits: watch::Receiver<Visits>,
    departure: Arc<SetOnce<()>>,
    failure: Arc<SetOnce<Error>>,
}

// Released so. A `SetOnce` is whole or empty after any panic, though it does not say so.
impl std::panic::UnwindSafe for Listener {}
impl std::panic::RefUnwindSafe for Listener {}

/// What a rank has to work with.
pub(crate) struct RankSetup {
    pub hardware: Hardware,
    pub cache: Option<Cache>,
    pub checkpoint: CheckpointChoice,
}

/// Makes the links of a rank that goes to its coordinator, instead of waiting for it.
pub(crate) trait Caller: Send {
    /// Tries until it has a link. It fails only if the coordinator will not have the rank.
    fn call(&mut self) -> BoxFuture<'_, Result<Link>>;
}

#[derive(Clone, Copy, Debug, Default)]
struct Visits {
    begun: u64,
    ended: u64,
}

impl Listener {
    /// `bind` is called on the rank's own runtime. With a `caller`, only other ranks may come to
    /// that socket.
    pub(crate) async fn start(
        setup: RankSetup,
        keys: Keys,
        bind: impl FnOnce() -> Result<Socket> + Send + 'static,
        caller: Option<Box<dyn Caller>>,
    ) -> Result<Self> {
        let departure = Arc::<SetOnce<()>>::default();
        let failure = Arc::<SetOnce<Error>>::default();
        let (departing, failing) = (departure.clone(), failure.clone());
        let (opened, address) = oneshot::channel::<Result<SocketAddr>>();
        let (stop, mut stopping) = watch::channel(false);
        let (counter, visits) = watch::channel(Visits::default());
        let open = move || -> Result<(Endpoint, Station)> {
            let socket = bind()?;
            let mut rank = setup.hardware.open(true)?;
            rank.info.socket_buffer = Some(socket.buffer_bytes() as u64);
            let endpoint = Endpoint::server(socket, &keys, version())?;
            let address = endpoint.address()?;
            rank.info.socket = Some(address);
            Ok((
                endpoint,
                Station {
                    rank,
                    setup,
                    keys,
                    address,
                    departure: departing,
                    visits: counter,
                },
            ))
        };
        on_own_thread("partita-rank", async move {
            match open() {
                Err(cause) => drop(opened.send(Err(cause))),
                Ok((endpoint, station)) => {
                    drop(opened.send(Ok(station.address)));
                    // The sessions must outlive the closing, or their links would end without a cause.
                    let mut serving = Box::pin(serve(&endpoint, station, caller));
                    tokio::select! {
                        Err(cause) = &mut serving => drop(failing.set(cause)),
                        _ = stopping.changed() => {}
                    }
                    endpoint.close(Loss::STOPPED).await;
                    drop(serving);
                    tokio::time::sleep(FAREWELL).await;
                }
            }
            drop(stopping);
        })?;
        Ok(Self {
            address: address.await.map_err(|_| Error::Stopped)??,
            stop,
            visits,
            departure,
            failure,
        })
    }

    /// Where it listens, with the port that the system chose if 0 was asked for.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Has its coordinator, if it has one, move this rank's work to the others, and waits until it
    /// has. The rank works on meanwhile. [`Listener::stop`] then keeps no request waiting.
    pub async fn hand_over(&self) {
        let _ = self.departure.set(());
        let mut visits = self.visits.clone();
        drop(visits.wait_for(|visits| visits.ended == visits.begun).await);
    }

    /// Waits until the cluster that this rank has joined refuses it, and says why. Any other rank
    /// waits for ever.
    pub async fn refusal(&self) -> Error {
        self.failure.wait().await.clone()
    }

    /// Tells its coordinator, if it has one, and stops.
    pub async fn stop(self) {
        self.stop.send_replace(true);
        self.ended().await;
    }

    pub(crate) async fn ended(&self) {
        self.stop.closed().await;
    }

    /// Waits for the first coordinator to come, at most for `timeout`, and then for it to go.
    pub(crate) async fn one_visit(&self, timeout: Duration) {
        let mut visits = self.visits.clone();
        let arrival = visits.wait_for(|visits| visits.begun > 0);
        if tokio::time::timeout(timeout, arrival).await.is_ok() {
            drop(visits.wait_for(|visits| visits.ended > 0).await);
        }
    }
}

async fn serve(
    endpoint: &Endpoint,
    station: Station,
    caller: Option<Box<dyn Caller>>,
) -> Result<()> {
    let (departure, door) = (station.departure.clone(), Door::new(station));
    let callers = match caller {
        Some(_) => Callers::PeersOnly,
        None => Callers::Any,
    };
    let calling = caller.map(|caller| keep_calling(&door, caller, &departure));
    tokio::select! {
        () = door.clone().serve(endpoint, callers) => Ok(()),
        Some(failed) = OptionFuture::from(calling) => failed,
    }
}

/// Goes back to the coordinator whenever the link ends, unless the rank has handed over its work.
async fn keep_calling(
    door: &Door<Station>,
    mut caller: Box<dyn Caller>,
    departure: &SetOnce<()>,
) -> Result<()> {
    while !departure.initialized() {
        let link = Outgoing(caller.call().await?);
        if let Err(cause) = door.attend(&link.0).await {
            tracing::info!("the link to the coordinator has ended: {cause}");
        }
    }
    std::future::pending().await
}

/// Tells the coordinator when the rank is stopped.
struct Outgoing(Link);

impl Drop for Outgoing {
    fn drop(&mut self) {
        self.0.close(Loss::STOPPED);
    }
}

struct Station {
    rank: Rank,
    setup: RankSetup,
    keys: Keys,
    address: SocketAddr,
    departure: Arc<SetOnce<()>>,
    visits: watch::Sender<Visits>,
}

impl Dial for Station {
    fn dial(
        &self,
        peer: SocketAddr,
        keys: Option<Keys>,
        timeout: Duration,
    ) -> BoxFuture<'_, Result<Link>> {
        Box::pin(async move {
            let ip = match (self.address.ip(), peer.is_ipv4()) {
                (own, is_ipv4) if own.is_ipv4() == is_ipv4 => own,
                (_, true) => Ipv4Addr::UNSPECIFIED.into(),
                (_, false) => Ipv6Addr::UNSPECIFIED.into(),
            };
            let socket = Socket::bind(SocketAddr::new(ip, 0))?;
            let endpoint =
                Endpoint::client(socket, keys.as_ref().unwrap_or(&self.keys), version())?;
            Ok(endpoint.connect(peer, timeout).await?)
        })
    }
}

impl Host for Station {
    fn arrive(&self) -> Rank {
        self.visits.send_modify(|visits| visits.begun += 1);
        let mut rank = self.rank.clone();
        // What is free changes while the rank waits.
        if self.setup.hardware.memory.is_none() {
            return_memory();
            rank.info.memory = free_memory();
        }
        match &self.setup.cache {
            Some(cache) => rank.with_disk(Arc::new(cache.open())),
            None => rank,
        }
    }

    fn leave(&self) {
        self.visits.send_modify(|visits| visits.ended += 1);
        tokio::spawn(async {
            tokio::time::sleep(RELEASE_TIME).await;
            return_memory();
        });
    }

    fn checkpoint(&self) -> CheckpointChoice {
        self.setup.checkpoint.clone()
    }

    fn departure(&self) -> BoxFuture<'_, ()> {
        self.departure.wait().map(drop).boxed()
    }
}
