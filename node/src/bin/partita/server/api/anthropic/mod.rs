//! Anthropic's `/v1/messages`.

mod blocks;
mod reply;
mod request;

use axum::http::StatusCode;
use serde_json::{Value, json};

pub(super) use self::request::{count_tokens, read};
use crate::server::error::{ApiError, CONTEXT_EXCEEDED};

pub(in crate::server) fn error_body(error: &ApiError) -> Value {
    let kind = match error.status {
        StatusCode::UNAUTHORIZED => "authentication_error",
        StatusCode::NOT_FOUND => "not_found_error",
        StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
        StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
        StatusCode::SERVICE_UNAVAILABLE => "overloaded_error",
        status if status.is_server_error() => "api_error",
        _ => "invalid_request_error",
    };
    let message = match error.code {
        // Clients look for Anthropic's own words, and then shorten the conversation.
        CONTEXT_EXCEEDED => format!("prompt is too long: {error}"),
        _ => error.to_string(),
    };
    json!({"type": "error", "error": {"type": kind, "message": message}})
}
