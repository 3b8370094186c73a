//! Examining each rank and link, without a model.

use std::net::{Ipv4Addr, SocketAddr};

use bytesize::ByteSize;
use futures::future::join_all;
use partita_engine::{Format, Speeds};
use partita_transport::{SOCKET_BUFFER_BYTES, Socket};
use serde::Serialize;

use super::{launch::running_job, preview::briefly};
use crate::{
    Builder, Error, Result,
    cluster::Ranks,
    group::{Slot, Survey},
    limits::MAX_RANKS,
    mesh::{Mesh, Port},
    protocol::{LinkSpeed, RankInfo, version},
    rank::{Admission, JobTerms, Joined, Loader, RankHandle},
    worker::Worker,
};

/// Each rank's links to so many of the ranks after it are checked.
const MAX_PEERS: usize = 8;

/// Wired Ethernet takes a fifth of this.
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
    /// The job that it is at work for, if any. Its memory then counts as it was before that job.
    pub running_job: Option<String>,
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
    /// Its links to the ranks after it. Rows pass over them between stages and within a group.
    pub peers: Vec<PeerCheckup>,
    /// What would make it faster.
    pub advice: Vec<String>,
}

/// What was found out about the link from one rank to another.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct PeerCheckup {
    /// The other rank's name.
    pub name: String,
    /// Why there is no link, if so. Their rows then pass by the coordinator.
    pub problem: Option<String>,
    /// Its round trip.
    pub round_trip_seconds: Option<f64>,
    /// Its bandwidth.
    pub link_bytes_per_second: Option<f64>,
}

impl Builder {
    /// Starts or reaches every rank, measures it and its link, and stops it again. Beside a
    /// [long-running](Builder::long_running) job on the same ranks, it reports what that job has found.
    pub async fn check(self) -> Result<Vec<RankCheckup>> {
        briefly(async move {
            let mut ranks = self.topology.ranks(self.machine)?;
            if let Some(survey) = running_job(&ranks) {
                return report_on(&survey);
            }
            let (changes, _ignored) = tokio::sync::mpsc::channel(MAX_RANKS);
            let _reception = self.open_reception(&mut ranks, changes)?;
            let Ranks { home, slots, .. } = ranks;
            let port = Port::new(Mesh::new(slots.len()), slots.len());
            let worker = Worker::start(home.open(true)?, port.clone(), 0, None);
            let terms = JobTerms {
                only_measures: true,
                ..JobTerms::default()
            };
            let own = Admission::of_coordinator(port, terms);
            let reaching = (0..slots.len()).map(|address| {
                reach(
                    &slots[address],
                    own.at(address, slots[address].timeout),
                    &worker.loader,
                )
            });
            let (mut reached, mut running) = (Vec::new(), Vec::new());
            for joined in join_all(reaching).await {
                reached.push(joined.map(|Joined { handle, ended }| {
                    running.push(ended);
                    handle
                }));
            }
            let mut checkups = Vec::new();
            // One at a time, since ranks share machines and links share the coordinator's port.
            for address in 0..slots.len() {
                let mut checkup = RankCheckup {
                    name: slots[address].name.clone(),
                    ..Default::default()
                };
                let examined = match &reached[address] {
                    Ok(rank) => checkup.examine(rank).await,
                    Err(cause) => Err(cause.clone()),
                };
                checkup.problem = examined.err().map(|cause| cause.to_string());
                for other in (address + 1..slots.len()).take(MAX_PEERS) {
                    if let Some((rank, peer)) =
                        remote(&reached[address]).zip(remote(&reached[other]))
                    {
                        checkup.note_link(&slots[other].name, rank.link_with(peer, true).await);
                    }
                }
                checkups.push(checkup);
            }
            Ok(checkups)
        })
        .await
    }
}

fn report_on(survey: &Survey) -> Result<Vec<RankCheckup>> {
    let mut checkups = Vec::new();
    for (address, rank) in survey
        .ranks
        .iter()
        .enumerate()
        .filter(|(_, it)| !it.is_vacant)
    {
        let checkup = checkups.push_mut(RankCheckup {
            name: rank.name.clone(),
            problem: rank.absence.clone(),
            ..Default::default()
        });
        let Some(speed) = rank.speed.filter(|_| rank.absence.is_none()) else {
            continue;
        };
        checkup.note_rank(&rank.info);
        checkup.running_job = Some(survey.job());
        checkup.note_speeds(&rank.info, speed.devices, speed.link)?;
        for &([_, other], link) in survey.links.iter().filter(|(pair, _)| pair[0] == address) {
            let peer = &survey.ranks[other];
            if peer.absence.is_none() {
                let unlinked = || Error::Rank("they have not reached each other".into());
                checkup.note_link(&peer.name, link.map(Some).ok_or_else(unlinked));
            }
        }
    }
    Ok(checkups)
}

fn remote(reached: &Result<RankHandle>) -> Option<&RankHandle> {
    reached.as_ref().ok().filter(|it| it.is_remote())
}

async fn reach(slot: &Slot, admission: Admission, home: &Loader) -> Result<Joined> {
    match &slot.connector {
        Some(connector) => connector.connect(&admission).await,
        None => Ok(Joined {
            handle: admission.local(home.clone()),
            ended: Box::pin(std::future::pending()),
        }),
    }
}

impl RankCheckup {
    fn note_link(&mut self, name: &str, link: Result<Option<LinkSpeed>>) {
        let checkup = self.peers.push_mut(PeerCheckup {
            name: name.into(),
            ..Default::default()
        });
        match link {
            Ok(speed) => {
                checkup.round_trip_seconds = speed.map(|it| it.round_trip.as_secs_f64());
                checkup.link_bytes_per_second = speed.map(|it| it.bytes_per_second);
            }
            Err(cause) => {
                checkup.problem = Some(cause.to_string());
                self.advice.push(format!("it has no link to rank {name} ({cause}), so their rows pass by the coordinator: open UDP between them"));
            }
        }
    }

    async fn examine(&mut self, rank: &RankHandle) -> Result<()> {
        self.note_rank(&rank.info);
        let speeds = rank.measure(Format::Q8_0).await?;
        self.note_speeds(&rank.info, speeds, rank.measure_link().await?)
    }

    fn note_rank(&mut self, info: &RankInfo) {
        (self.version, self.running_job) = (Some(info.release.clone()), info.job());
        (self.device, self.free_memory) = (Some(info.device.clone()), Some(info.memory));
        let ours = version().release;
        if info.release != ours {
            self.advice.push(format!(
                "it runs {}, and the coordinator {ours}",
                info.release
            ));
        }
    }

    fn note_speeds(
        &mut self,
        info: &RankInfo,
        speeds: Speeds,
        link: Option<LinkSpeed>,
    ) -> Result<()> {
        self.weight_bytes_per_second = Some(1.0 / speeds.on_gpu.unwrap_or(speeds.in_ram).per_byte);
        let Some(link) = link else {
            return Ok(());
        };
        let round_trip = link.round_trip.as_secs_f64();
        self.round_trip_seconds = Some(round_trip);
        self.link_bytes_per_second = Some(link.bytes_per_second);
        if round_trip > SLOW_ROUND_TRIP_SECONDS || link.bytes_per_second < SLOW_BYTES_PER_SECOND {
            self.advice.push(
                "its link is slow, so it can run a stage but not speed up a single answer: use a cable \
                 of 1 Gbit/s or more instead of Wi-Fi or a VPN, or choose a faster `interface`"
                    .into(),
            );
        }
        let here = Socket::bind(SocketAddr::from((Ipv4Addr::LOCALHOST, 0)))?.buffer_bytes() as u64;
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
