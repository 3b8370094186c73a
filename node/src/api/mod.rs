//! The library's front: a builder, the handle that it starts, and what passes through that.

mod answer;
mod builder;
mod checkup;
mod drafts;
mod handle;
mod launch;
mod open;
mod places;
mod preview;
mod reload;
mod request;
mod scale;
mod stops;
mod tokenize;

pub use answer::{Answer, Completion, Delta, Finish};
pub(crate) use builder::Source;
pub use builder::{Builder, DEFAULT_MODEL};
pub use checkup::{PeerCheckup, RankCheckup};
pub use handle::{Coordinator, ModelInfo};
pub(crate) use open::Loaded;
pub use preview::{PlanPreview, RankPreview};
pub use request::{Prompt, Request};
pub use scale::ScalePreview;
