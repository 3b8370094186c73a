//! The arithmetic of Partita. It has no async code and opens no socket.
//!
//! - The four grouped operations work on plain weights: start at [`WholeOperation`].
//! - A [`Model`] describes a checkpoint, and a [`Decoder`] runs some of its layers on the devices of
//!   a [`Placer`].
//!
//! Programs should depend on `partita`. What that does not re-export may change in any release.

// From the bottom up: each group of modules uses only itself and the groups before it.
mod error;
mod limits;
mod sync;

mod weights;

mod cost;
mod footprint;
mod sampling;

mod checkpoint;
mod grouped;
mod text;

mod model;

mod device;
mod sharding;

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;
mod modelled;
mod placement;

mod decoder;

#[cfg(test)]
mod conformance;

pub use checkpoint::{OpenOptions, RemoteFiles, SamplingDefaults};
pub use cost::{BatchShape, Cost, Demand};
pub use cpu::CpuOptions;
pub use decoder::{Decoder, DecoderLoader, DraftDecoder, DraftOutput, Step, Stop};
pub use device::{DataflowPolicy, Device, DeviceHead, DeviceShard, ShardOperation, WholeOperation};
pub use error::{Error, Result};
#[cfg(feature = "gpu")]
pub use gpu::{Adapter, GpuOptions, adapters, default_adapter};
pub use grouped::{
    Activation, Expert, ExpertLayer, Gate, GatedProduct, GroupedOperationRequirement, LayerShard,
    Partial, Piece, PostReduce, Route, Routes, Rows, reduce,
};
pub use limits::{MAX_PAGES, MAX_STEP_ROWS, PAGE_TOKENS, SHORT_SPAN_ROWS};
pub use model::{Backbone, Batch, CacheSize, DraftModel, KvFormat, Model, Span};
pub use placement::{
    Calibration, DecisionReason, DecoderSite, ExpertStatistics, ExpertsOn, GpuBudget, Lap,
    LoadedHead, LoadedShard, Measurement, Offload, OpComplexity, Placer, PlacerOptions, Processor,
    Profile, ProfileStore, ProviderOperationFamily, Recording, Speeds, Tally, Trace,
};
pub use sampling::{Sampler, Sampling, argmax, log_sum_exp, top_tokens};
pub use sharding::{Assignment, Division, ExpertCut, ExpertPlan, Part, ShardWeights, Workload};
pub use text::{Chat, Message, TextStream, Tokenizer};
pub use weights::{Format, Linear, Matrix};

const _: () = assert!(
    cfg!(target_endian = "little"),
    "tensors are read and sent as they lie"
);
