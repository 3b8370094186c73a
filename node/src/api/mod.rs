//! The library's front: a builder, the handle that it starts, and what passes through that.

mod answer;
mod builder;
mod explanation;
mod handle;
mod launch;
mod places;
mod request;
mod status;
mod stops;
mod tokenize;

pub use answer::{Answer, Completion, Delta, Finish, FinishReason, Score, Token};
pub(crate) use builder::Source;
pub use builder::{Builder, DEFAULT_MODEL};
pub use explanation::{Explanation, Placement, Timeline, Wait};
pub use handle::{Coordinator, ModelInfo};
pub(crate) use launch::Loaded;
pub use request::{Constraint, Prompt, Request};
pub use status::{Event, Health, Progress, RankState, RankStatus, Status};
