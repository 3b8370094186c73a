//! A rank on a thread of its own, behind a real socket.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use partita_transport::{Endpoint, Keys, Socket};
use tokio::sync::{oneshot, watch};

use super::{
    Cache, Hardware, Rank,
    listen::Host,
    machine::{free_memory, return_memory},
    serve,
};
use crate::{
    Error, Result,
    protocol::version,
    runtime::{Threads, on_own_thread},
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
        let (opened, address) = oneshot::channel();
        let (stop, mut stopping) = watch::channel(false);
        let (counter, visits) = watch::channel(Visits::default());
        let open = move || {
            let socket = bind()?;
            let mut rank = hardware.open(Threads::start(true, hardware.spin)?)?;
            rank.info.socket_buffer = Some(socket.buffer_bytes() as u64);
            let recounts = hardware.memory.is_none();
            let endpoint = Endpoint::server(socket, &keys, version())?;
            Ok((
                endpoint,
                Station {
                    rank,
                    cache,
                    recounts,
                    visits: counter,
                },
            ))
        };
        on_own_thread("partita-rank", async move {
            match open() {
                Err(cause) => drop(opened.send(Err(cause))),
                Ok((endpoint, station)) => {
                    drop(opened.send(endpoint.address().map_err(Error::from)));
                    tokio::select! {
                        () = serve(&endpoint, &station) => {}
                        _ = stopping.changed() => {}
                    }
                    endpoint.close("it was stopped").await;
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

    /// Waits for the first coordinator to come, at most for `patience`, and then for it to go.
    pub(crate) async fn one_visit(&self, patience: Duration) {
        let mut visits = self.visits.clone();
        let arrival = visits.wait_for(|visits| visits.begun > 0);
        if tokio::time::timeout(patience, arrival).await.is_ok() {
            drop(visits.wait_for(|visits| visits.ended > 0).await);
        }
    }
}

#[derive(Clone)]
struct Station {
    rank: Rank,
    cache: Option<Cache>,
    /// Whether it offers the RAM that is free, which changes while it waits.
    recounts: bool,
    visits: watch::Sender<Visits>,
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
