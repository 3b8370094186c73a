//! The stages in order, and what passes between them.
//!
//! The coordinator *installs* a table: it tells each rank which stages it runs, and so begins an
//! epoch. It then sends batches to the first stage, several at once. Each stage hands its rows
//! straight to the next, and the last one sends them back. A loss ends the epoch, and with it every
//! batch in flight.

mod actor;
mod installed;
mod pass;
mod stage;

pub(crate) use actor::{Arrival, Install, PipelineActor};
pub(crate) use installed::{Computed, Installed};
