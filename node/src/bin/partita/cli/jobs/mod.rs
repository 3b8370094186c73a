//! The commands that answer the APIs' requests until they are done or stopped, and `status`.

pub(super) mod batch;
pub(super) mod launch;
mod reload;
pub(super) mod serve;
mod served;
pub(super) mod status;
