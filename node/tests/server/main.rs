//! `partita serve`, `batch` and `launch`, driven as their users drive them. What the replies hold is
//! tested with OpenAI's and Anthropic's own clients, in the workspace's `tests/openai`.

#![cfg(all(unix, feature = "server"))]

mod batch;
mod endurance;
mod formats;
mod harness;
mod limits;
mod schemas;
mod status;
