//! A rank on a thread of this process, reached over real QUIC on loopback.

use std::net::Ipv4Addr;

use futures::future::BoxFuture;
use partita_transport::Keys;

use super::network::{Dialer, bind};
use crate::{
    CheckpointChoice, Listener, Result,
    rank::{Admission, Connector, Hardware, Joined, Loss},
    worker::RankSetup,
};

pub(super) struct Loopback(pub Hardware);

impl Connector for Loopback {
    fn connect<'a>(&'a self, admission: &'a Admission) -> BoxFuture<'a, Result<Joined>> {
        Box::pin(async move {
            let keys = Keys::generate()?;
            let socket = || bind(Some(Ipv4Addr::LOCALHOST.into()), 0..=0);
            let setup = RankSetup {
                hardware: self.0.clone(),
                cache: None,
                checkpoint: CheckpointChoice::Off,
            };
            let listener = Listener::start(setup, keys.clone(), socket, None).await?;
            let dialer = Dialer {
                keys: keys.clone(),
                interface: None,
            };
            let link = dialer.dial(listener.address(), admission.timeout).await?;
            let ended = async move {
                listener.ended().await;
                Loss::fault(&"its thread has ended")
            };
            Ok(Joined {
                handle: admission.greet(link, Some(keys)).await?,
                ended: Box::pin(ended),
            })
        })
    }
}
