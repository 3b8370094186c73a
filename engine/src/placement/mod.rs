//! Where and how an operation runs. `docs/placement.md` explains the design.
//!
//! `memory` says what fits on a GPU and `costs` what each device takes. `decide` turns those into
//! a choice, the `placer` carries it out, and the `ledger` keeps the account.

mod costs;
mod decide;
mod ledger;
mod memory;
mod placer;
mod vocabulary;

pub use costs::{Cost, Measurement, Profile, ProfileStore};
pub use ledger::{Lap, Recording, Tally, Trace};
#[cfg(feature = "gpu")]
pub(crate) use memory::footprint::*;
pub use memory::{ExpertStatistics, GpuBudget, Offload};
pub use placer::{Calibration, DecoderSite, ExpertsOn, Placer, PlacerOptions, Speeds};
pub use vocabulary::{
    DataflowPolicy, DecisionReason, OpComplexity, Processor, ProviderOperationFamily,
};
