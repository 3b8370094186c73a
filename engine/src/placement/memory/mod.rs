//! What fits on a GPU, and which weights deserve the room.

mod budget;
pub(super) mod footprint;
mod residency;
mod usage;

pub use budget::GpuBudget;
pub use residency::Offload;
pub use usage::ExpertStatistics;
