//! Failures, in OpenAI's form.

use hyper::StatusCode;
use partita::Error;
use serde_json::{Value, json};

pub(crate) type Result<T, E = ApiError> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub(crate) struct ApiError {
    pub status: StatusCode,
    pub code: &'static str,
    message: String,
    parameter: Option<String>,
}

impl ApiError {
    pub(crate) fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self {
            status,
            code,
            message: message.into(),
            parameter: None,
        }
    }

    pub(crate) fn bad_request(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_request", message)
    }

    pub(crate) fn too_large() -> Self {
        let message = format!(
            "a request may have up to {} MiB",
            super::MAX_REQUEST_BYTES >> 20
        );
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message)
    }

    pub(super) fn invalid(parameter: &str, problem: impl std::fmt::Display) -> Self {
        let error = Self::bad_request(format!("{parameter}: {problem}"));
        Self {
            code: "invalid_value",
            parameter: Some(parameter.into()),
            ..error
        }
    }

    pub(super) fn unsupported(parameter: &str, problem: &str) -> Self {
        Self {
            code: "unsupported_parameter",
            ..Self::invalid(parameter, problem)
        }
    }

    pub(crate) fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        let Self {
            message,
            parameter,
            code,
            ..
        } = self;
        json!({"error": {"message": message, "type": kind, "param": parameter, "code": code}})
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let (status, code) = match error {
            Error::Request(_) => (StatusCode::BAD_REQUEST, "invalid_request"),
            Error::ContextExceeded { .. } => (StatusCode::BAD_REQUEST, "context_length_exceeded"),
            Error::Busy => (StatusCode::TOO_MANY_REQUESTS, "queue_full"),
            Error::Engine(_) | Error::Internal(_) => {
                (StatusCode::INTERNAL_SERVER_ERROR, "internal_error")
            }
            _ => (StatusCode::SERVICE_UNAVAILABLE, "cluster_unavailable"),
        };
        Self::new(status, code, error.to_string())
    }
}
