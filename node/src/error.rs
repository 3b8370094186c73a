//! Everything that can go wrong, as users of the library see it.

use std::sync::Arc;

use bytesize::ByteSize;
use partita_engine::GroupedOperationRequirement;

/// A result whose error is Partita's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why something was refused or failed. Each message names its cause in full.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A checkpoint, an operand or a device is at fault.
    #[error(transparent)]
    Engine(Arc<partita_engine::Error>),
    /// A socket, a link or a key is at fault.
    #[error(transparent)]
    Transport(Arc<partita_transport::Error>),
    /// A model could not be found or downloaded.
    #[error("{0}")]
    Download(String),
    /// A setting is out of range, or settings contradict each other.
    #[error("{0}")]
    Settings(String),
    /// A request cannot be answered as it stands.
    #[error("{0}")]
    Request(String),
    /// A prompt leaves no room in the context.
    #[error(
        "the prompt exceeds the available context size: it has at least {tokens} tokens, but \
         the context has room for {room}; shorten it, or raise --context or --kv-memory"
    )]
    ContextExceeded {
        /// The prompt's length. For a long text, it is as far as the count had come.
        tokens: usize,
        /// The longest prompt that fits.
        room: usize,
    },
    /// Too many requests are waiting already.
    #[error("the queue is full; try again later")]
    Busy,
    /// Some ranks lack operations that the model needs.
    #[error("some ranks cannot compute this model: {}", list_missing(.0))]
    MissingOperations(Vec<(String, Vec<GroupedOperationRequirement>)>),
    /// The ranks that are present have too little memory.
    #[error(
        "the model does not fit: {what} {}, which is {} short{}; add a machine (--invite), or try a \
         smaller format (--quantize q4_k) or a shorter --context",
        ByteSize(*needed), ByteSize(needed.saturating_sub(*available).max(1)), list_absent(absent)
    )]
    DoesNotFit {
        /// Who needs the memory, with a verb.
        what: String,
        /// Bytes needed.
        needed: u64,
        /// Bytes that there are.
        available: u64,
        /// The name of each rank that is absent, and why.
        absent: Vec<(String, String)>,
    },
    /// A rank could not be started or reached, or it failed.
    #[error("{0}")]
    Rank(String),
    /// The coordinator has stopped.
    #[error("the coordinator has stopped")]
    Stopped,
    /// The system refused a thread or a runtime, or Partita has a bug.
    #[error("internal error: {0}")]
    Internal(String),
}

impl Error {
    /// Whether the operands of a computation are at fault, rather than its device.
    pub(crate) fn is_bad_operand(&self) -> bool {
        use partita_engine::Error::{Input, Shape};
        matches!(self, Self::Engine(cause) if matches!(**cause, Input(_) | Shape { .. }))
    }
}

impl<M> From<kameo::error::SendError<M, Error>> for Error {
    fn from(error: kameo::error::SendError<M, Error>) -> Self {
        error.err().unwrap_or(Self::Stopped)
    }
}

fn list_missing(ranks: &[(String, Vec<GroupedOperationRequirement>)]) -> String {
    let lacks = ranks
        .iter()
        .map(|(rank, missing)| format!("{rank} lacks {missing:?}"));
    lacks.collect::<Vec<_>>().join("; ")
}

fn list_absent(ranks: &[(String, String)]) -> String {
    ranks
        .iter()
        .map(|(rank, cause)| format!("; rank {rank} is absent: {cause}"))
        .collect()
}

impl From<partita_engine::Error> for Error {
    fn from(error: partita_engine::Error) -> Self {
        Self::Engine(Arc::new(error))
    }
}

impl From<partita_transport::Error> for Error {
    fn from(error: partita_transport::Error) -> Self {
        Self::Transport(Arc::new(error))
    }
}
