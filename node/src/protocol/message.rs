//! The messages that pass between the coordinator and its ranks, and from rank to rank.

use std::time::Duration;

use bytes::Bytes;
use partita_engine::{Batch, CacheSize, Partial, Routes, Rows};
use serde::{Deserialize, Serialize};

use super::{Address, Epoch, ShardId, Tensor, malformed, tensor::Payload};
use crate::Result;

/// One frame of a work channel. Its tensors' values travel as the frame's payload.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Envelope {
    pub from: Address,
    pub to: Address,
    pub epoch: Epoch,
    pub message: Message,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Message {
    /// From the coordinator: the stages that the rank runs in this epoch, in place of any before.
    Install(Vec<StageSpec>),
    /// From the coordinator: a shard is no longer needed.
    Release(ShardId),
    /// A batch for one of the rank's stages.
    Forward(Forward),
    /// Answered with mail under the same tag.
    Compute(Tag, Work),
    /// Something that its recipient waits for, or soon will.
    Mail(Tag, Mail),
    /// To the coordinator: the rank's device is idle or advancing.
    Heartbeat,
    /// To the coordinator: the link to this rank has ended, and messages may have been lost with it.
    PeerLost(Address),
}

/// A stage, as one of the ranks that hold its attention heads sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct StageSpec {
    /// The stage's place in the pipeline.
    pub index: usize,
    pub backbone: ShardId,
    /// The ranks that hold heads, in the order of the reduce. The first leads.
    pub members: Vec<Address>,
    /// For each feed-forward block, the ranks whose partials this member gathers.
    pub feed_forwards: Vec<Vec<Holder>>,
    /// The output head, if it is whole on the last stage's leader.
    pub head: Option<ShardId>,
    /// Whether the last stage sends back the head's input for every row, which an MTP layer needs.
    pub returns_final_rows: bool,
    /// The next stage's members. After the last stage, rows go back to the coordinator.
    pub next: Vec<Address>,
    /// The pages of KV cache and the recurrent states that the plan has left room for.
    pub cache: CacheSize,
    /// Whether rows travel in full precision, however many they are.
    pub exact: bool,
    /// Whether rows leave the rank within the stage, so that halving a batch hides their travel.
    pub exchanges: bool,
}

/// A rank with shards of one feed-forward block.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Holder {
    pub rank: Address,
    pub shards: Vec<ShardId>,
    /// For each expert of the block, whether the shards have a slice of it.
    pub experts: Vec<bool>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Forward {
    pub stage: usize,
    /// Counts from 0 in each epoch. A stage takes batches in this order, however they arrive.
    pub number: u64,
    pub batch: Batch,
    /// The embeddings, or the residual stream after the stage before.
    pub rows: Tensor<Rows>,
    /// What the earlier stages did for this batch.
    pub work: Vec<RankWork>,
}

/// What one rank did for one batch, for the coordinator's counters.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct RankWork {
    pub rank: Address,
    pub exchanges: u64,
    pub time: Duration,
}

/// What a rank computes from shards that hold no state.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Work {
    /// The partial travels back as precisely as the rows came.
    Partial {
        shards: Vec<ShardId>,
        rows: Tensor<Rows>,
        routes: Tensor<Routes>,
    },
    Logits {
        head: ShardId,
        rows: Tensor<Rows>,
    },
}

/// Tells apart the messages that one rank sends another in an epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Tag {
    /// The answer to its recipient's request with this number.
    Reply(u64),
    /// The members of a stage number the rounds of each half of a batch alike.
    Round {
        stage: usize,
        batch: u64,
        half: usize,
        round: u32,
    },
    /// What the last stage made of this batch.
    Output(u64),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Mail {
    /// With the time that its sender computed for it.
    Partial(Tensor<Partial>, Duration),
    Rows(Tensor<Rows>, Duration),
    Routes(Tensor<Routes>),
    /// A member's partial, with the routes that it was computed for.
    Routed(Tensor<Partial>, Tensor<Routes>, Duration),
    Output(Output, Vec<RankWork>),
}

/// What the last stage gives for a batch: at least one of the two.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Output {
    /// The output head's input, for the rows that need logits or, if the stage
    /// [returns final rows](StageSpec::returns_final_rows), for all.
    pub hidden: Option<Tensor<Rows>>,
    pub logits: Option<Tensor<Rows>>,
}

impl Envelope {
    /// The values of its tensors, which its serialised form leaves out.
    pub(crate) fn payload(&mut self) -> Vec<Bytes> {
        self.message
            .tensors()
            .into_iter()
            .map(|tensor| tensor.bytes())
            .collect()
    }

    /// Gives the tensors of an envelope that has just arrived their values.
    pub(crate) fn with_payload(mut self, mut payload: Bytes) -> Result<Self> {
        let mismatch = || malformed("its payload is not the rows that it announces");
        for tensor in self.message.tensors() {
            let length = tensor
                .length()
                .filter(|&it| it <= payload.len())
                .ok_or_else(mismatch)?;
            tensor.fill(payload.split_to(length));
        }
        if payload.is_empty() {
            Ok(self)
        } else {
            Err(mismatch())
        }
    }
}

impl Message {
    fn tensors(&mut self) -> Vec<&mut dyn Payload> {
        match self {
            Self::Compute(_, Work::Partial { rows, routes, .. }) => vec![rows, routes],
            Self::Forward(Forward { rows, .. })
            | Self::Compute(_, Work::Logits { rows, .. })
            | Self::Mail(_, Mail::Rows(rows, _)) => vec![rows],
            Self::Mail(_, Mail::Output(Output { hidden, logits }, _)) => {
                hidden.iter_mut().chain(logits).map(|it| it as _).collect()
            }
            Self::Mail(_, Mail::Partial(partial, _)) => vec![partial],
            Self::Mail(_, Mail::Routes(routes)) => vec![routes],
            Self::Mail(_, Mail::Routed(partial, routes, _)) => vec![partial, routes],
            Self::Install(_) | Self::Release(_) | Self::Heartbeat | Self::PeerLost(_) => Vec::new(),
        }
    }
}

impl Work {
    pub(crate) fn rows(&self) -> &Tensor<Rows> {
        let (Self::Partial { rows, .. } | Self::Logits { rows, .. }) = self;
        rows
    }

    pub(crate) fn shards(&self) -> &[ShardId] {
        match self {
            Self::Partial { shards, .. } => shards,
            Self::Logits { head, .. } => std::slice::from_ref(head),
        }
    }
}

impl Mail {
    /// The time that its sender computed for it.
    pub(crate) fn time(&self) -> Duration {
        match self {
            Self::Partial(_, time) | Self::Rows(_, time) | Self::Routed(.., time) => *time,
            Self::Routes(_) | Self::Output(..) => Duration::ZERO,
        }
    }

    /// The partial that it must be, with `count` rows of `width`.
    pub(crate) fn into_partial(self, count: usize, width: usize) -> Result<Partial> {
        let Self::Partial(partial, _) = self else {
            return Err(malformed("a partial was due"));
        };
        partial.expect(count, width)
    }

    /// The partial and the routes that it must be, with as many rows and routes as `like`.
    pub(crate) fn into_routed(self, width: usize, like: &Routes) -> Result<(Partial, Routes)> {
        let Self::Routed(partial, routes, _) = self else {
            return Err(malformed("a partial and its routes were due"));
        };
        Ok((
            partial.expect(like.count(), width)?,
            routes.expect(like.count(), like.per_row())?,
        ))
    }

    /// The rows that it must be, `count` of `width`.
    pub(crate) fn into_rows(self, count: usize, width: usize) -> Result<Rows> {
        let Self::Rows(rows, _) = self else {
            return Err(malformed("rows were due"));
        };
        rows.expect(count, width)
    }

    /// The routes that it must be, `per_row` for each of `count` rows.
    pub(crate) fn into_routes(self, count: usize, per_row: usize) -> Result<Routes> {
        let Self::Routes(routes) = self else {
            return Err(malformed("routes were due"));
        };
        routes.expect(count, per_row)
    }
}
