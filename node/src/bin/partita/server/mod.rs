//! OpenAI's and Anthropic's APIs on top of the library.
//!
//! [`http`] carries requests, as batch files do. [`api`] translates each API's JSON into the one
//! kind of request that [`generation`] answers, and the answer back. [`grammar`] holds a model
//! to a schema.

pub(crate) mod api;
pub(crate) mod error;
mod generation;
mod grammar;
pub(crate) mod http;
mod metrics;
