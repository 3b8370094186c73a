//! How a cluster is doing.

use std::{fmt, time::Duration};

use serde::Serialize;

use crate::StageInfo;

/// A snapshot of a cluster. Counters run from its start.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// Whether it can answer, and at full speed.
    pub health: Health,
    /// Why it cannot answer, if it cannot.
    pub problem: Option<String>,
    /// Every rank, present or not, in the order of the reduce.
    pub ranks: Vec<RankStatus>,
    /// The pipeline as it stands.
    pub stages: Vec<StageInfo>,
    /// Grows whenever weights change hands.
    pub epoch: u64,
    /// How often a rank was lost.
    pub failovers: u64,
    /// How often the coordinator computed a lost rank's part from the checkpoint.
    pub covered_exchanges: u64,
    /// Requests that have not started, or are paused.
    pub waiting: usize,
    /// Requests in progress.
    pub running: usize,
    /// How often a request was paused because the KV cache was full.
    pub pauses: u64,
    /// Pages of the KV cache that requests hold. Pages kept only for reuse count as free.
    pub kv_pages_used: usize,
    /// Pages that the KV cache may grow to.
    pub kv_pages: usize,
    /// Tokens that went through the model, of prompts and of answers.
    pub computed_tokens: u64,
    /// Tokens sampled.
    pub generated_tokens: u64,
    /// Guessed tokens that the model has checked.
    pub drafted_tokens: u64,
    /// Those of them that were right.
    pub accepted_tokens: u64,
    /// What the plan should give, if the ranks were [measured](crate::Builder::long_running).
    pub prediction: Option<Prediction>,
}

/// The speed of one answer, predicted from the ranks' measured speeds.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Prediction {
    /// The time to decode one token.
    pub decode_seconds: f64,
    /// The best single machine, if the model fits on any.
    pub alone_rank: Option<String>,
    /// The time to decode one token there.
    pub alone_decode_seconds: Option<f64>,
}

/// Whether a cluster can answer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Health {
    /// Every rank is present and holds its shard.
    #[default]
    Healthy,
    /// It answers, but a rank is absent or weights are moving.
    Degraded,
    /// Requests fail, because too few ranks are left or the model cannot be read.
    Unavailable,
}

/// One rank's part in a cluster.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct RankStatus {
    /// From the cluster file, or its number.
    pub name: String,
    /// Whether it takes part.
    pub state: RankState,
    /// Why it does not, or is about to stop.
    pub problem: Option<String>,
    /// What it computes on.
    pub device: String,
    /// The size of the experts, and of the part of the output head, that it holds.
    pub shard_bytes: u64,
    /// The size of its other weights: attention heads, routers and the like.
    pub backbone_bytes: u64,
    /// The size of the weights that were sent to it, as opposed to found in its cache.
    pub shipped_bytes: u64,
    /// The partials that it has given, and the batches that it has passed on as a stage. A rank
    /// that runs the whole model inside the coordinator needs neither.
    pub exchanges: u64,
    /// The time that it spent on them.
    pub compute_time: Duration,
    /// The time that the coordinator stood idle, waiting for it.
    pub wait_time: Duration,
    /// The memory that it offers the job.
    pub memory_bytes: u64,
    /// The round trip of its link to the coordinator, if it has one and that was measured.
    pub round_trip_seconds: Option<f64>,
    /// The bandwidth of that link.
    pub link_bytes_per_second: Option<f64>,
}

/// Whether a rank takes part.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum RankState {
    /// It is connected.
    Present,
    /// It is not, and is being tried again.
    #[default]
    Absent,
    /// It was lost too often, and is tried again only after a while or when it is needed.
    LeftOut,
}

/// A change in a cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A rank has connected. It takes work as its weights arrive.
    RankJoined {
        /// Its name.
        rank: String,
    },
    /// A rank could not be reached when the job began.
    RankUnreachable {
        /// Its name.
        rank: String,
        /// Why not.
        cause: String,
    },
    /// A rank was lost.
    RankLost {
        /// Its name.
        rank: String,
        /// How.
        cause: String,
    },
    /// A rank was lost too often. It is tried again only after a while or when it is needed.
    RankLeftOut {
        /// Its name.
        rank: String,
    },
    /// The weights have moved to where the ranks now present need them.
    Settled,
    /// Requests fail until a rank returns, or the model can be read again.
    Unavailable {
        /// Why.
        cause: String,
    },
    /// A rank is handing over its work, and works on until the others have it.
    RankLeaving {
        /// Its name.
        rank: String,
    },
    /// A rank has gone, and nothing relied on it any more.
    RankLeft {
        /// Its name.
        rank: String,
    },
    /// A rank was revoked or taken out of the cluster file, and is not tried again.
    RankRemoved {
        /// Its name.
        rank: String,
    },
}

impl Event {
    /// Whether it is no sign of trouble. The others are logged as warnings.
    pub fn is_routine(&self) -> bool {
        matches!(
            self,
            Self::RankJoined { .. }
                | Self::RankLeaving { .. }
                | Self::RankLeft { .. }
                | Self::RankRemoved { .. }
                | Self::Settled
        )
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::RankJoined { rank } => write!(f, "rank {rank} has joined"),
            Self::RankUnreachable { rank, cause } => {
                write!(f, "rank {rank} is unreachable: {cause}")
            }
            Self::RankLost { rank, cause } => write!(f, "rank {rank} is lost: {cause}"),
            Self::RankLeftOut { rank } => {
                write!(f, "rank {rank} is left out for now: it was lost too often")
            }
            Self::RankLeaving { rank } => write!(f, "rank {rank} is handing over its work"),
            Self::RankLeft { rank } => write!(f, "rank {rank} has left"),
            Self::RankRemoved { rank } => write!(f, "rank {rank} is no longer in the cluster"),
            Self::Settled => f.write_str("all weights are in place"),
            Self::Unavailable { cause } => write!(f, "the cluster cannot answer: {cause}"),
        }
    }
}

/// How far a start has come, in bytes.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Progress<'a> {
    /// A file of the model is being downloaded.
    Downloading {
        /// Its name.
        file: &'a str,
        /// Bytes so far.
        done: u64,
        /// Bytes in all.
        total: u64,
    },
    /// Shards are going to the ranks.
    Loading {
        /// Bytes so far.
        done: u64,
        /// Bytes in all.
        total: u64,
    },
    /// The model does not fit on the ranks so far, and the start waits for more.
    Waiting {
        /// The bytes that are missing.
        missing: u64,
        /// The shortfall in words, with each rank's room.
        problem: &'a str,
    },
}
