//! The commands that answer OpenAI's requests until they are done or stopped.

pub(super) mod batch;
pub(super) mod launch;
pub(super) mod serve;
