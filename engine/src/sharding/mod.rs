//! Cutting a model's layers and output head into parts for any number of ranks.

mod divide;
mod piece;
mod plan;
mod workload;

pub use divide::ExpertCut;
pub use piece::Piece;
pub(crate) use piece::bundle;
pub use plan::{Assignment, Division, Plan};
pub use workload::{Part, ShardWeights, Workload};
