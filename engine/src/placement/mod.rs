//! Where and how an operation runs. `docs/placement.md` explains the design.
//!
//! `memory` says what fits on a GPU and `costs` what each device takes. `decide` turns those into
//! a choice, the `placer` carries it out, and the `trace` records it.

mod costs;
mod decide;
mod memory;
mod placer;
mod trace;
mod vocabulary;

pub use costs::{Measurement, Profile, ProfileStore};
pub use memory::{ExpertStatistics, GpuBudget, Offload};
pub(crate) use placer::{BackboneLoader, Outline, PlacedActivations, PlacedBackbone};
pub use placer::{
    Calibration, DecoderSite, ExpertsOn, LoadedHead, LoadedShard, Placer, PlacerOptions, Speeds,
};
pub use trace::{Lap, Recording, Tally, Trace};
pub use vocabulary::{DecisionReason, OpComplexity, Processor, ProviderOperationFamily};
