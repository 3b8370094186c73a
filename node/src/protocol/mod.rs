//! What the coordinator and its ranks say to each other.
//!
//! Whoever makes a link opens its channels, and the first frame of each, a [`Purpose`], says what it
//! is for. One channel carries [`Envelope`]s both ways for as long as the link lasts. Each of the
//! others serves one call, such as loading a shard. A machine that joins makes its own link, and
//! begins with a [`JoinRequest`]; the coordinator then goes on as if it had made the link.

mod calls;
mod joining;
mod message;
mod secret;
mod tensor;
mod weights;

pub(crate) use calls::{
    GpuOffer, Hello, Leaving, LinkSpeed, Loading, PeerCall, Purpose, RankInfo, SPANS_PER_FRAME,
};
pub(crate) use joining::{JoinAnswer, JoinRequest};
pub(crate) use message::{
    Envelope, Forward, Holder, Mail, Message, Output, RankWork, StageSpec, Tag, Work,
};
use partita_transport::Version;
pub(crate) use secret::Secret;
pub(crate) use tensor::{Precision, Tensor};
#[cfg(feature = "testing")]
pub(crate) use weights::Description;
pub(crate) use weights::{ModelSource, Offer, Origin, ShardKey, Weights};

/// Raised whenever anything in this module changes its encoding or meaning.
const PROTOCOL: u32 = 3;

/// A rank's place in the cluster's list. The coordinator has the address of its own rank or, if it
/// has none, the one after the last rank's.
pub(crate) type Address = usize;

/// Names a shard for as long as the job lasts. Later shards have larger ids.
pub(crate) type ShardId = u64;

/// Counts the times that the coordinator has installed its stages. Messages of an earlier epoch
/// belong to batches that were abandoned.
pub(crate) type Epoch = u64;

pub(crate) fn version() -> Version {
    Version {
        protocol: PROTOCOL,
        release: env!("CARGO_PKG_VERSION").into(),
    }
}

pub(crate) fn malformed(problem: impl ToString) -> crate::Error {
    partita_transport::Error::Malformed(problem.to_string()).into()
}
