//! A rank on a thread of its own, behind a real socket.

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use futures::future::BoxFuture;
use partita_transport::{Endpoint, Keys, Link, Socket};
use tokio::sync::{oneshot, watch};

use super::{
    listen::{Host, serve},
    peers::Dial,
};
use crate::{
    Error, Result,
    protocol::version,
    rank::{Cache, Hardware, Loss, Rank, free_memory, return_memory},
    runtime::on_own_thread,
};

/// Time for the actor and its last computation to let go of a shard.
const RELEASE_TIME: Duration = Duration::from_millis(250);

/// A rank that serves one coordinator after another, until this is dropped.
#[derive(Debug)]
pub struct Listener {
    address: SocketAddr,
    stop: watch::Sender<bool>,
    visits: watch::Receiver<Visits>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Visits {
    begun: u64,
    ended: u64,
}

impl Listener {
    /// `bind` is called on the rank's own runtime.
    pub(crate) async fn start(
        hardware: Hardware,
        cache: Option<Cache>,
        keys: Keys,
        bind: impl FnOnce() -> Result<Socket> + Send + 'static,
    ) -> Result<Self> {
        let (opened, address) = oneshot::channel::<Result<SocketAddr>>();
        let (stop, mut stopping) = watch::channel(false);
        let (counter, visits) = watch::channel(Visits::default());
        let open = move || -> Result<(Endpoint, Station)> {
            let socket = bind()?;
            let mut rank = hardware.open(true)?;
            rank.info.socket_buffer = Some(socket.buffer_bytes() as u64);
            let endpoint = Endpoint::server(socket, &keys, version())?;
            let address = endpoint.address()?;
            rank.info.socket = Some(address);
            let recounts = hardware.memory.is_none();
            Ok((
                endpoint,
                Station {
                    rank,
                    cache,
                    keys,
                    address,
                    recounts,
                    visits: counter,
                },
            ))
        };
        on_own_thread("partita-rank", async move {
            match open() {
                Err(cause) => drop(opened.send(Err(cause))),
                Ok((endpoint, station)) => {
                    drop(opened.send(Ok(station.address)));
                    // The session must outlive the closing, or its links would end without a cause.
                    let mut serving = Box::pin(serve(&endpoint, station));
                    tokio::select! {
                        () = &mut serving => {}
                        _ = stopping.changed() => {}
                    }
                    endpoint.close(Loss::STOPPED).await;
                }
            }
            drop(stopping);
        })?;
        Ok(Self {
            address: address.await.map_err(|_| Error::Stopped)??,
            stop,
            visits,
        })
    }

    /// Where it listens, with the port that the system chose if 0 was asked for.
    pub fn address(&self) -> SocketAddr {
        self.address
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

struct Station {
    rank: Rank,
    cache: Option<Cache>,
    keys: Keys,
    address: SocketAddr,
    /// Whether it offers the RAM that is free, which changes while it waits.
    recounts: bool,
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
        if self.recounts {
            return_memory();
            rank.info.memory = free_memory();
        }
        match &self.cache {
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
}
