//! What opens a channel, and the answers to calls.

use std::{net::SocketAddr, time::Duration};

use partita_engine::{DecoderSite, Format, GroupedOperationRequirement, Offload, Recording};
use serde::{Deserialize, Serialize};

use super::{Address, ModelSource, Secret, ShardId};

/// A long trace is sent in frames of this many spans.
pub(crate) const SPANS_PER_FRAME: usize = 10_000;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Purpose {
    /// The first channel of a coordinator's link. Answered with a [`RankInfo`]; envelopes follow.
    Work(Hello),
    /// The first channel of a link between two ranks. Answered with an empty frame; envelopes follow.
    Peer {
        ticket: Secret,
        from: Address,
        to: Address,
    },
    /// One [`Offer`](super::Offer) follows, as [`Loading`] tells.
    Load { id: ShardId, offload: Offload },
    /// An offer follows for each of the `layers`, as [`Loading`] tells.
    LoadBackbone {
        id: ShardId,
        layers: usize,
        site: DecoderSite,
    },
    /// Answered with the devices' speeds, or why they could not be measured.
    Measure(Format),
    /// Answered with the link's speed if that was asked for, or why there is no link.
    Connect(PeerCall),
    /// Answered, as is each further frame, with an empty frame: for timing the link.
    Echo,
    /// Answered with an empty frame, once the rank has begun a new trace.
    Record(Recording),
    /// Answered with the trace's counters, then lists of its spans, of which the last is empty.
    Trace,
    /// Not answered: the rank at this address has left the job for good, and is to have no link.
    Dismiss(Address),
}

/// The only frame of the only channel that a rank opens: it wants to hand over its work and go.
#[derive(Serialize, Deserialize)]
pub(crate) struct Leaving;

/// What a coordinator tells a rank first.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Hello {
    /// This rank's alone. The tickets with which the job's other ranks call it are made from it.
    pub secret: Secret,
    pub address: Address,
    pub coordinator: Address,
    /// How long either end may be silent.
    pub timeout: Duration,
    /// Smaller ids were given to whoever had this address before.
    pub first_shard: ShardId,
    /// Where the rank may find the model for itself.
    pub model: Option<ModelSource>,
    /// Whether the coordinator only measures, and so may visit a rank that serves another.
    pub only_measures: bool,
}

/// Asks a rank to make a link to another.
#[derive(Serialize, Deserialize)]
pub(crate) struct PeerCall {
    pub peer: Address,
    pub socket: SocketAddr,
    /// The peer's keys if they were made for this job. The cluster's own keys never travel.
    pub keys: Option<String>,
    pub ticket: Secret,
    pub measure: bool,
}

impl std::fmt::Debug for PeerCall {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("PeerCall")
            .field("peer", &self.peer)
            .finish_non_exhaustive()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct LinkSpeed {
    pub round_trip: Duration,
    pub bytes_per_second: f64,
}

/// What a rank says of itself.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct RankInfo {
    pub release: String,
    pub device: String,
    pub operations: Vec<GroupedOperationRequirement>,
    /// The weight formats and kinds of mixer that it has kernels for. They go by name, since
    /// another release may know others.
    pub formats: Vec<String>,
    pub mixers: Vec<String>,
    /// The most rows that it takes in one step.
    pub max_rows: usize,
    /// The bytes of RAM that it may fill. Without a pool, this bounds its GPU's too.
    pub memory: u64,
    /// Ranks that name the same pool have counted the same free memory.
    pub memory_pool: Option<String>,
    pub gpu: Option<GpuOffer>,
    /// Whether it may have weights on disk, so that sending their keys is worth the hashing.
    pub caches: bool,
    /// Whether its device only waits in place of computing, and so needs no weights.
    pub modelled: bool,
    /// The receive buffer that its system granted.
    pub socket_buffer: Option<u64>,
    /// Where it accepts links.
    pub socket: Option<SocketAddr>,
    /// For a visitor: the coordinator that it serves.
    pub serves: Option<SocketAddr>,
}

impl RankInfo {
    /// The job that it serves beside its visitor, in words.
    pub(crate) fn job(&self) -> Option<String> {
        let coordinator = self.serves?.ip().to_canonical();
        Some(format!("the job of the coordinator at {coordinator}"))
    }

    /// Its RAM and its GPU's own memory together.
    pub(crate) fn total_memory(&self) -> u64 {
        let is_apart = |gpu: &&GpuOffer| {
            self.memory_pool.is_some() && !gpu.shares_ram && gpu.memory < u64::MAX
        };
        let gpu = self.gpu.as_ref().filter(is_apart);
        self.memory.saturating_add(gpu.map_or(0, |gpu| gpu.memory))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct GpuOffer {
    /// The bytes that the rank may use in all, or `u64::MAX` if the driver does not say.
    pub memory: u64,
    /// Ranks that name the same pool have counted the same free memory.
    pub pool: String,
    /// Whether that memory is a part of the machine's RAM, as an integrated GPU's is.
    pub shares_ram: bool,
}

/// A rank's answer to an offer of weights, and to the weights themselves.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Loading {
    /// They are not on its disk. The matrices follow in order, band by band.
    Send,
    Loaded,
    Failed(String),
}
