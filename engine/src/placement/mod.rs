//! Where and how an operation runs.

mod vocabulary;

pub use vocabulary::{DataflowPolicy, DecisionReason, OpComplexity, ProviderOperationFamily};
