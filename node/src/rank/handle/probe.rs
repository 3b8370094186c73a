//! Calls to a rank that move no weights: timing its devices and links, and fetching its trace.

use std::{net::SocketAddr, time::Duration};

use partita_engine::{Cost, Format, Lap, Recording, Speeds, Trace};
use partita_transport::{FrameReader, Link};
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::{RankHandle, Reach, Remote};
use crate::{
    Error, Result,
    mesh::time_link,
    protocol::{Address, LinkSpeed, PeerCall, Purpose, malformed},
};

/// Enough for a software GPU to compile its kernels.
const CALL_TIMEOUT: Duration = Duration::from_secs(60);

async fn within_timeout<T>(call: impl Future<Output = Result<T>>) -> Result<T> {
    let slow = || {
        Error::Rank(format!(
            "it has not finished a measurement in {CALL_TIMEOUT:?}"
        ))
    };
    timeout(CALL_TIMEOUT, call)
        .await
        .unwrap_or_else(|_| Err(slow()))
}

async fn open(link: &Link, purpose: &Purpose) -> Result<FrameReader> {
    let (mut writer, reader) = link.open().await?;
    writer.send(purpose, &[]).await?;
    Ok(reader)
}

async fn call<T: DeserializeOwned>(link: &Link, purpose: Purpose) -> Result<T> {
    within_timeout(async { Ok(open(link, &purpose).await?.expect().await?.0) }).await
}

impl RankHandle {
    /// Times the rank's devices on weights in `format`.
    pub(crate) async fn measure(&self, format: Format) -> Result<Speeds> {
        let link = match &self.reach {
            Reach::Local(loader) => return loader.rank.measure(format).await,
            Reach::Remote(remote) => &remote.link,
        };
        let speeds: Result<Speeds, String> = call(link, Purpose::Measure(format)).await?;
        let speeds = speeds.map_err(Error::Rank)?;
        let sound = speeds
            .on_gpu
            .iter()
            .chain([&speeds.in_ram])
            .all(Cost::is_sound);
        sound
            .then_some(speeds)
            .ok_or_else(|| malformed(format!("it claims {speeds:?}")))
    }

    /// Times its link to the coordinator, if it has one.
    pub(crate) async fn measure_link(&self) -> Result<Option<LinkSpeed>> {
        let Reach::Remote(remote) = &self.reach else {
            return Ok(None);
        };
        within_timeout(time_link(&remote.link)).await.map(Some)
    }

    /// Has this rank and `other` make a link between them unless they have one, and time it if
    /// `measure` says so. Both must be remote.
    pub(crate) async fn link_with(&self, other: &Self, measure: bool) -> Result<Option<LinkSpeed>> {
        let mut refusal = Error::Rank("they are on different networks".into());
        for (caller, peer) in [(self, other), (other, self)] {
            let (Reach::Remote(from), Reach::Remote(to)) = (&caller.reach, &peer.reach) else {
                break;
            };
            let Some(socket) = peer.socket_for(to, from) else {
                continue;
            };
            let keys = to.job_keys.as_ref().map(|keys| keys.to_pem().into());
            let purpose = Purpose::Connect(PeerCall {
                peer: peer.address(),
                socket,
                keys,
                ticket: peer.admission.secret.ticket_for(caller.address()),
                measure,
            });
            match call::<Result<Option<LinkSpeed>, String>>(&from.link, purpose).await? {
                Ok(speed) => {
                    return Ok(speed.filter(|it| {
                        it.bytes_per_second.is_normal() && it.bytes_per_second > 0.0
                    }));
                }
                Err(cause) => refusal = Error::Rank(cause),
            }
        }
        Err(refusal)
    }

    /// Has this rank end its link to the one at `address`, and never take another from there.
    pub(crate) async fn dismiss(&self, address: Address) {
        if let Reach::Remote(remote) = &self.reach {
            // If this fails, the rank is lost and its links end anyway.
            let _ = within_timeout(open(&remote.link, &Purpose::Dismiss(address))).await;
        }
    }

    /// Where the rank behind `caller` finds this one, if it can have the keys and a route.
    fn socket_for(&self, own: &Remote, caller: &Remote) -> Option<SocketAddr> {
        let mut socket = self.info.socket?;
        if socket.ip().is_unspecified() {
            socket.set_ip(own.link.peer().ip().to_canonical());
        }
        let has_keys = own.job_keys.is_some() || caller.job_keys.is_none();
        let has_route =
            !socket.ip().is_loopback() || caller.link.peer().ip().to_canonical().is_loopback();
        (has_keys && has_route).then_some(socket)
    }

    /// Has the rank begin a new trace.
    pub(crate) async fn record(&self, recording: Recording) -> Result<()> {
        match &self.reach {
            Reach::Local(loader) => loader.rank.placer.record(recording),
            Reach::Remote(remote) => call(&remote.link, Purpose::Record(recording)).await?,
        }
        Ok(())
    }

    pub(crate) async fn trace(&self) -> Result<Trace> {
        match &self.reach {
            Reach::Local(loader) => Ok(loader.rank.placer.trace()),
            Reach::Remote(remote) => within_timeout(fetch_trace(&remote.link)).await,
        }
    }
}

async fn fetch_trace(link: &Link) -> Result<Trace> {
    let mut reader = open(link, &Purpose::Trace).await?;
    let mut trace = Trace {
        tallies: reader.expect().await?.0,
        laps: Vec::new(),
    };
    while trace.laps.len() <= Trace::MAX_LAPS {
        match reader.expect::<Vec<Lap>>().await?.0 {
            spans if spans.is_empty() => return Ok(trace),
            spans => trace.laps.extend(spans),
        }
    }
    Err(malformed("its timeline has no end"))
}
