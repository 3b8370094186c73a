//! Timing a remote rank's device and link.

use std::time::Duration;

use bytes::Bytes;
use partita_engine::{Cost, Format};
use partita_transport::Link;
use tokio::time::{Instant, timeout};

use crate::{Error, Result, protocol::*};

/// Enough for a software GPU to compile its kernels.
const PROBE_PATIENCE: Duration = Duration::from_secs(60);

/// Messages double in size until one takes this long, or reaches the size of a large prefill's.
const ENOUGH_TIME: Duration = Duration::from_millis(40);
const ENOUGH_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, Debug)]
pub(crate) struct LinkSpeed {
    pub round_trip: Duration,
    pub bytes_per_second: f64,
}

async fn patiently<T>(probe: impl Future<Output = Result<T>>) -> Result<T> {
    let slow = || Error::Rank(format!("it has not finished a measurement in {PROBE_PATIENCE:?}"));
    timeout(PROBE_PATIENCE, probe).await.unwrap_or_else(|_| Err(slow()))
}

pub(super) async fn device(link: &Link, format: Format) -> Result<Cost> {
    patiently(async {
        let (mut writer, mut reader) = link.open().await?;
        writer.send(&Purpose::Measure(format), &[]).await?;
        let cost = reader.expect::<Measured>().await?.0.map_err(Error::Rank)?;
        let sane =
            [cost.fixed, cost.per_byte, cost.per_operation].iter().all(|x| (0.0..60.0).contains(x));
        sane.then_some(cost).ok_or_else(|| malformed(format!("it claims {cost:?}")))
    })
    .await
}

pub(super) async fn link(link: &Link) -> Result<LinkSpeed> {
    patiently(async {
        let (mut writer, mut reader) = link.open().await?;
        writer.send(&Purpose::Echo, &[]).await?;
        reader.expect::<()>().await?;
        let mut echo = async |bytes: usize| {
            let (payload, start) = (Bytes::from(vec![0; bytes]), Instant::now());
            writer.send(&(), &[payload]).await?;
            reader.expect::<()>().await?;
            Ok::<_, Error>(start.elapsed())
        };
        let mut trips = [Duration::ZERO; 7];
        for trip in &mut trips {
            *trip = echo(0).await?;
        }
        trips.sort();
        let round_trip = trips[trips.len() / 2];

        let (mut bytes, mut best) = (64 << 10, 0.0f64);
        loop {
            let whole = echo(bytes).await?;
            let sending =
                whole.saturating_sub(round_trip).max(whole / 2).max(Duration::from_micros(1));
            best = best.max(bytes as f64 / sending.as_secs_f64());
            if sending >= ENOUGH_TIME || bytes >= ENOUGH_BYTES {
                return Ok(LinkSpeed { round_trip, bytes_per_second: best });
            }
            bytes *= 2;
        }
    })
    .await
}
