//! Where and how an operation runs.

mod cost;
mod vocabulary;

pub use cost::Cost;
pub use vocabulary::{DataflowPolicy, DecisionReason, OpComplexity, ProviderOperationFamily};
