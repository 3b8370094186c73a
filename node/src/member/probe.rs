//! Timing a remote rank's devices and link, and asking for its own timings.

use std::time::Duration;

use bytes::Bytes;
use partita_engine::{Cost, Format, Lap, Recording, Speeds, Trace};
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
    let slow = || {
        Error::Rank(format!(
            "it has not finished a measurement in {PROBE_PATIENCE:?}"
        ))
    };
    timeout(PROBE_PATIENCE, probe)
        .await
        .unwrap_or_else(|_| Err(slow()))
}

pub(super) async fn device(link: &Link, format: Format) -> Result<Speeds> {
    patiently(async {
        let (mut writer, mut reader) = link.open().await?;
        writer.send(&Purpose::Measure(format), &[]).await?;
        let speeds = reader.expect::<Measured>().await?.0.map_err(Error::Rank)?;
        let sound = speeds
            .on_gpu
            .iter()
            .chain([&speeds.in_ram])
            .all(Cost::is_sound);
        sound
            .then_some(speeds)
            .ok_or_else(|| malformed(format!("it claims {speeds:?}")))
    })
    .await
}

pub(super) async fn record(link: &Link, recording: Recording) -> Result<()> {
    patiently(async {
        let (mut writer, mut reader) = link.open().await?;
        writer.send(&Purpose::Record(recording), &[]).await?;
        Ok(reader.expect::<()>().await.map(drop)?)
    })
    .await
}

pub(super) async fn account(link: &Link) -> Result<Trace> {
    patiently(async {
        let (mut writer, mut reader) = link.open().await?;
        writer.send(&Purpose::Trace, &[]).await?;
        let mut account = Trace {
            tallies: reader.expect().await?.0,
            laps: Vec::new(),
        };
        while account.laps.len() <= Trace::MAX_LAPS {
            match reader.expect::<Vec<Lap>>().await?.0 {
                laps if laps.is_empty() => return Ok(account),
                laps => account.laps.extend(laps),
            }
        }
        Err(malformed("its timeline has no end"))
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
            let sending = whole
                .saturating_sub(round_trip)
                .max(whole / 2)
                .max(Duration::from_micros(1));
            best = best.max(bytes as f64 / sending.as_secs_f64());
            if sending >= ENOUGH_TIME || bytes >= ENOUGH_BYTES {
                return Ok(LinkSpeed {
                    round_trip,
                    bytes_per_second: best,
                });
            }
            bytes *= 2;
        }
    })
    .await
}
