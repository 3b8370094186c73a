//! The OpenAI API on top of the library.
//!
//! [`openai`] turns a request's JSON into a reply's, for [`http`] and for batch files alike.
//! [`styles`](crate::styles) knows how each family writes reasoning and tool calls, and [`grammar`] holds a model
//! to a schema.

mod grammar;
pub(crate) mod http;
mod metrics;
pub(crate) mod openai;
