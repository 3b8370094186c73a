//! What a coordinator and a rank say to each other.
//!
//! The coordinator opens every channel, and its first frame, a [`Purpose`], says what for. Holdings
//! belong to one link, so a rank could serve several coordinators; and a [`Task`] names what
//! is computed, so attention heads could become another.

mod cargo;
mod tensors;

pub(crate) use cargo::{Layout, ShardKey, matrices};
use partita_engine::{Format, GroupedOperationRequirement, Offload, Recording, Speeds};
use partita_transport::Version;
use serde::{Deserialize, Serialize};
pub(crate) use tensors::{Answer, Precision, Work};

/// Raised whenever anything in this module changes its encoding or meaning.
const PROTOCOL: u32 = 1;

pub(crate) fn version() -> Version {
    Version {
        protocol: PROTOCOL,
        release: env!("CARGO_PKG_VERSION").into(),
    }
}

pub(crate) fn malformed(problem: impl ToString) -> crate::Error {
    partita_transport::Error::Malformed(problem.to_string()).into()
}

/// Names a parcel or a part of the head for as long as a link lasts.
pub(crate) type HoldingId = u64;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Purpose {
    /// Answered with a [`RankInfo`]; then [`Order`]s go out and [`Report`]s come back.
    Work,
    /// Answered with a [`Loading`]. After `Send`, the matrices follow in order, band by band.
    Load {
        id: HoldingId,
        layout: Layout,
        spill: Offload,
        key: Option<ShardKey>,
    },
    /// Answered with a [`Measured`].
    Measure(Format),
    /// Answered, as is each further frame, with an empty frame: for timing the link.
    Echo,
    /// Answered with an empty frame, once the rank has begun a new account.
    Record(Recording),
    /// Answered with the account's tallies, then lists of its laps, of which the last is empty.
    Trace,
}

pub(crate) const LAPS_PER_FRAME: usize = 10_000;

pub(crate) type Measured = Result<Speeds, String>;

/// What a rank says of itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RankInfo {
    pub release: String,
    pub device: String,
    pub operations: Vec<GroupedOperationRequirement>,
    /// The bytes of RAM that it may fill with weights. Without a pool, this bounds its GPU's too.
    pub memory: u64,
    /// Ranks that name the same pool have counted the same free memory.
    pub memory_pool: Option<String>,
    pub gpu: Option<GpuOffer>,
    /// Whether it keeps weights on disk, so that sending their keys is worth the hashing.
    pub caches: bool,
    /// The receive buffer that its system granted.
    pub socket_buffer: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct GpuOffer {
    /// The bytes that the rank may use in all, or `u64::MAX` if the driver does not say.
    pub memory: u64,
    /// Ranks that name the same pool have counted the same free memory.
    pub pool: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Loading {
    Send,
    Loaded,
    Failed(String),
}

/// Identifies an exchange. A report repeats its order's ticket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Ticket {
    pub exchange: u64,
    /// Of the plan under which the work was handed out.
    pub epoch: u64,
}

/// Carried out, and reported on, in the order sent. Several may be in flight.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Order {
    /// The payload is the rows, then their routes.
    Compute {
        ticket: Ticket,
        width: usize,
        rows: usize,
        task: Task,
    },
    Release(HoldingId),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Task {
    Partial {
        parcels: Vec<HoldingId>,
        routes_per_row: usize,
        precision: Precision,
    },
    Logits {
        head: HoldingId,
    },
}

/// A rank that cannot go on closes the link instead, with the cause as its reason.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Report {
    /// The payload is the partial or the logits.
    Computed { ticket: Ticket, nanoseconds: u64 },
    /// The computation in hand is advancing.
    Pulse,
}
