//! Cutting a model's layers and output head into parts for any number of ranks.

mod divide;
mod plan;
mod workload;

pub use divide::ExpertCut;
pub use plan::{Assignment, Division, ExpertPlan};
pub use workload::{Part, ShardWeights, Workload};
