//! A rank on a thread of this process, reached over real QUIC on loopback.

use std::{net::Ipv4Addr, time::Duration};

use futures::future::BoxFuture;
use partita_transport::Keys;

use super::network::{Dialer, bind};
use crate::{
    Result,
    coordinator::{Connection, Connector},
    rank::{Hardware, Listener},
};

/// A thread of this process falls silent only when the whole process is stopped or starved.
pub(super) const PATIENCE: Duration = Duration::from_secs(600);

pub(super) struct Loopback(pub Hardware);

impl Connector for Loopback {
    fn connect(&self, patience: Duration) -> BoxFuture<'_, Result<Connection>> {
        Box::pin(async move {
            let keys = Keys::generate()?;
            let socket = || bind(Some(Ipv4Addr::LOCALHOST.into()), 0..=0);
            let listener = Listener::start(self.0.clone(), None, keys.clone(), socket).await?;
            let link = Dialer {
                keys,
                interface: None,
            }
            .dial(listener.address(), patience)
            .await?;
            let ended = async move {
                listener.ended().await;
                "its thread has ended".into()
            };
            Ok(Connection {
                link,
                ended: Box::pin(ended),
            })
        })
    }
}
