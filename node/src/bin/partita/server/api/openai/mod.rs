//! OpenAI's `/v1/chat/completions` and `/v1/completions`.

mod chunks;
mod logprobs;
mod messages;
mod request;

use axum::http::StatusCode;
use serde_json::{Value, json};

pub(super) use self::{
    logprobs::for_chat as chat_logprobs,
    messages::take_chat,
    request::{read_chat, read_completion, take_tools},
};
use crate::server::error::ApiError;

pub(in crate::server) fn error_body(error: &ApiError) -> Value {
    let kind = match error.status {
        StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
        status if status.is_server_error() => "server_error",
        _ => "invalid_request_error",
    };
    json!({"error": {
        "message": error.message,
        "type": kind,
        "param": error.parameter,
        "code": error.code,
    }})
}
