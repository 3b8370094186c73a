//! A rank on a thread of this process, reached over real QUIC on loopback.

use std::net::Ipv4Addr;

use futures::future::BoxFuture;
use partita_transport::Keys;

use super::network::{Dialer, bind};
use crate::{
    Listener, Result,
    rank::{Admission, Connector, Hardware, Joined, Loss},
};

pub(super) struct Loopback(pub Hardware);

impl Connector for Loopback {
    fn connect<'a>(&'a self, admission: &'a Admission) -> BoxFuture<'a, Result<Joined>> {
        Box::pin(async move {
            let keys = Keys::generate()?;
            let socket = || bind(Some(Ipv4Addr::LOCALHOST.into()), 0..=0);
            let listener = Listener::start(self.0.clone(), None, keys.clone(), socket).await?;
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
