//! A rank on a thread of this process, reached over real QUIC on loopback.

use std::{
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use partita_transport::{Endpoint, Keys, Socket};
use tokio::sync::oneshot;

use crate::{
    Error, Result,
    coordinator::{Connection, Connector},
    protocol::version,
    rank::{Hardware, Rank, serve},
    runtime::{Threads, on_own_thread},
};

const ANY_PORT: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 0);

pub(super) struct Loopback(pub Hardware);

impl Connector for Loopback {
    fn connect(&self, patience: Duration) -> BoxFuture<'_, Result<Connection>> {
        Box::pin(async move {
            let keys = Keys::generate()?;
            let (listening, address) = oneshot::channel();
            // Either end of this learns when the other is dropped.
            let (mut alive, ended) = oneshot::channel::<()>();
            let (hardware, its_keys) = (self.0.clone(), keys.clone());
            on_own_thread("partita-rank", async move {
                match open(&hardware, &its_keys) {
                    Err(cause) => drop(listening.send(Err(cause))),
                    Ok((endpoint, rank)) => {
                        drop(listening.send(endpoint.address().map_err(Error::from)));
                        tokio::select! {
                            () = serve(&endpoint, &rank) => {}
                            () = alive.closed() => {}
                        }
                    }
                }
            })?;
            let address = address.await.map_err(|_| Error::Stopped)??;
            let endpoint = Endpoint::client(Socket::bind(ANY_PORT)?, &keys, version())?;
            let link = endpoint.connect(address, patience).await?;
            Ok(Connection { link, ended: ended.map(|_| "its thread has ended".into()).boxed() })
        })
    }
}

fn open(hardware: &Hardware, keys: &Keys) -> Result<(Endpoint, Rank)> {
    let rank = hardware.open(Threads::start(true, hardware.spin)?)?;
    Ok((Endpoint::server(Socket::bind(ANY_PORT)?, keys, version())?, rank))
}
