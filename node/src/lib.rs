//! Partita runs large language models, above all mixtures of experts, across the machines that you
//! already have. Each *rank* holds some of the layers, attention heads or experts, and computes on
//! its CPU or GPU. The [`Coordinator`] plans who holds what, and drives the ranks over QUIC.
//!
//! ```no_run
//! use futures::StreamExt;
//! use partita::{Chat, Coordinator, Message, Request};
//!
//! # async fn ask() -> partita::Result<()> {
//! let coordinator = Coordinator::builder().ranks(3).start().await?;
//! let chat = Chat::new([Message::user("Why is the sky blue?")]);
//! let mut answer = coordinator.generate(Request::new(chat)).await?;
//! while let Some(delta) = answer.next().await {
//!     print!("{}", delta?.text);
//! }
//! # Ok(())
//! # }
//! ```
//!
//! The coordinator runs on a thread of its own, so its handle works from any tokio runtime and
//! never blocks it. The library installs nothing global and prints nothing; it logs through
//! `tracing`. For the grouped operations without a language model, see [`grouped`].

// From the bottom up: each group of modules uses only itself and the groups before it.
mod error;
mod limits;
mod split;

mod hub;
mod protocol;
mod records;
mod runtime;

mod mesh;
mod monitor;

mod planner;
mod rank;
mod speculation;

mod group;

mod pipeline;
mod scheduler;

mod worker;

mod coordinator;

mod cluster;

mod api;

#[cfg(feature = "simulation")]
pub mod simulation;
#[cfg(feature = "testing")]
pub mod testing;

pub use api::{
    Answer, Builder, Completion, Coordinator, DEFAULT_MODEL, Delta, Finish, ModelInfo, PeerCheckup,
    PlanPreview, Prompt, RankCheckup, RankPreview, Request, ScalePreview,
};
pub use cluster::{
    Cluster, ClusterFileError, Description, Invitation, Job, JoinOptions, JoinedMachines,
    LoadSettings, RankOptions, RankSpec, Slurm, create_keys, default_keys, ping,
};
pub use error::{Error, Result};
pub use monitor::{
    Event, Explanation, Health, Placement, Prediction, Progress, RankState, RankStatus, Status,
    Timeline, Wait,
};
#[doc(hidden)]
pub use partita_engine::TextStream;
#[cfg(feature = "gpu")]
pub use partita_engine::{Adapter, adapters};
pub use partita_engine::{
    Calibration, Chat, Cost, DataflowPolicy, DecisionReason, Error as EngineError, ExpertsOn,
    Format, GroupedOperationRequirement, KvFormat, Lap, Measurement, Message, OpComplexity,
    Processor, ProviderOperationFamily, Recording, Sampling, SamplingDefaults, Tally, Tokenizer,
};
pub use partita_transport::{Error as TransportError, Version};
pub use rank::{CheckpointChoice, DeviceChoice, numa_nodes};
pub use scheduler::{Constraint, FinishReason, Score, Token};
pub use speculation::Speculate;
pub use split::{Split, StageInfo};
pub use worker::Listener;

/// The four grouped operations on plain weights: the gated product and ReLU squared, each whole or
/// as a tensor-parallel partial.
///
/// On one device, use [`WholeOperation`](grouped::WholeOperation), or
/// [`ShardOperation`](grouped::ShardOperation) and [`reduce`](grouped::reduce). Over ranks, give
/// layers to [`Builder::layers`] and call [`Coordinator::apply`].
pub mod grouped {
    #[cfg(feature = "gpu")]
    pub use partita_engine::GpuOptions;
    pub use partita_engine::{
        Activation, CpuOptions, Device, Expert, ExpertLayer, Format, Gate, GatedProduct, Linear,
        Matrix, Partial, Piece, PostReduce, Route, Routes, Rows, ShardOperation, WholeOperation,
        reduce,
    };
}
