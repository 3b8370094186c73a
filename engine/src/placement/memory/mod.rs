//! What fits on a GPU, and which weights deserve the room.

mod budget;
mod offload;
mod statistics;

pub use budget::GpuBudget;
pub use offload::Offload;
pub use statistics::ExpertStatistics;
