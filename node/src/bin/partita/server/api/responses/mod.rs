//! OpenAI's `/v1/responses`.

mod input;
mod output;
mod reply;
mod request;
mod store;
mod tools;

pub(super) use self::request::{count_tokens, read};
pub(in crate::server) use self::store::Store;
