//! Examining each rank and link, without a model.

use bytesize::ByteSize;
use futures::future::{BoxFuture, join_all};
use partita_engine::Format;
use partita_transport::SOCKET_BUFFER_BYTES;
use serde::Serialize;

use super::{Seating, network::bind, preview::briefly};
use crate::{
    Builder, Result,
    coordinator::{Connection, Seat},
    member::Member,
    protocol::version,
    rank::Rank,
    runtime::Threads,
};

/// Wired Ethernet takes a fifth of this, and every layer of every token pays it.
const SLOW_ROUND_TRIP_SECONDS: f64 = 1e-3;

/// Half of what Gigabit Ethernet carries.
const SLOW_BYTES_PER_SECOND: f64 = 60e6;

/// What was found out about one rank. A figure is `None` where it could not be had.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct RankCheckup {
    /// Its name.
    pub name: String,
    /// Why it cannot be used, if so.
    pub problem: Option<String>,
    /// The release of Partita that it runs.
    pub version: Option<String>,
    /// What it computes on.
    pub device: Option<String>,
    /// The memory that it offers.
    pub free_memory: Option<u64>,
    /// How fast its device goes through weights.
    pub weight_bytes_per_second: Option<f64>,
    /// The round trip of its link.
    pub round_trip_seconds: Option<f64>,
    /// The bandwidth of its link.
    pub link_bytes_per_second: Option<f64>,
    /// What would make it faster.
    pub advice: Vec<String>,
}

impl Builder {
    /// Starts or reaches every rank, measures it and its link, and stops it again.
    pub async fn check(self) -> Result<Vec<RankCheckup>> {
        briefly(async move {
            let Seating { home, seats, .. } = self.topology.seating(self.machine)?;
            let home = home.open(Threads::start(true, false)?)?;
            let reached = join_all((0..seats.len()).map(|at| reach(at, &seats[at], &home))).await;
            let mut checkups = Vec::new();
            // One at a time, since ranks share machines and links share the coordinator's port.
            for (seat, reached) in seats.iter().zip(reached) {
                let mut checkup = RankCheckup {
                    name: seat.name.clone(),
                    ..Default::default()
                };
                let examined = match reached {
                    Ok((member, _running)) => checkup.examine(&member).await,
                    Err(cause) => Err(cause),
                };
                checkup.problem = examined.err().map(|cause| cause.to_string());
                checkups.push(checkup);
            }
            Ok(checkups)
        })
        .await
    }
}

async fn reach(
    index: usize,
    seat: &Seat,
    home: &Rank,
) -> Result<(Member, Option<BoxFuture<'static, String>>)> {
    let Some(connector) = &seat.connector else {
        return Ok((Member::own(index, home.clone()), None));
    };
    let Connection { link, ended } = connector.connect(seat.patience).await?;
    Ok((
        Member::remote(index, link, seat.patience).await?,
        Some(ended),
    ))
}

impl RankCheckup {
    async fn examine(&mut self, member: &Member) -> Result<()> {
        let (info, ours) = (&member.info, version().release);
        self.version = Some(info.release.clone());
        (self.device, self.free_memory) = (Some(info.device.clone()), Some(info.memory));
        let speeds = member.measure(Format::Q8_0).await?;
        self.weight_bytes_per_second = Some(1.0 / speeds.on_gpu.unwrap_or(speeds.in_ram).per_byte);
        if info.release != ours {
            self.advice.push(format!(
                "it runs {}, and the coordinator {ours}",
                info.release
            ));
        }
        let Some(link) = member.measure_link().await? else {
            return Ok(());
        };
        let round_trip = link.round_trip.as_secs_f64();
        self.round_trip_seconds = Some(round_trip);
        self.link_bytes_per_second = Some(link.bytes_per_second);
        if round_trip > SLOW_ROUND_TRIP_SECONDS || link.bytes_per_second < SLOW_BYTES_PER_SECOND {
            self.advice.push(
                "its link is slow, and every layer waits for it: use a cable of 1 Gbit/s or more \
                 instead of Wi-Fi or a VPN, or choose a faster `interface`"
                    .into(),
            );
        }
        let here = bind(Some(std::net::Ipv4Addr::LOCALHOST.into()), 0..=0)?.buffer_bytes() as u64;
        self.advice.extend(
            info.socket_buffer
                .and_then(|bytes| small_buffer("its", bytes)),
        );
        self.advice.extend(small_buffer("the coordinator's", here));
        Ok(())
    }
}

fn small_buffer(whose: &str, bytes: u64) -> Option<String> {
    (bytes < SOCKET_BUFFER_BYTES as u64).then(|| {
        format!(
            "{whose} socket buffer of {} drops packets in prefill: on that machine run `sysctl -w \
             net.core.rmem_max={SOCKET_BUFFER_BYTES} net.core.wmem_max={SOCKET_BUFFER_BYTES}` \
             (macOS: kern.ipc.maxsockbuf={})",
            ByteSize(bytes),
            2 * SOCKET_BUFFER_BYTES
        )
    })
}
