//! Why a request failed. Each API spells it in its own way.

use std::fmt::Display;

use axum::http::StatusCode;
use partita::Error;

pub(crate) type Result<T, E = ApiError> = std::result::Result<T, E>;

pub(super) const CONTEXT_EXCEEDED: &str = "context_length_exceeded";

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub(crate) struct ApiError {
    pub status: StatusCode,
    pub code: &'static str,
    pub message: String,
    pub parameter: Option<String>,
}

impl ApiError {
    pub(super) fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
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

    pub(super) fn not_found(message: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_FOUND, "not_found", message)
    }

    pub(super) fn too_large(message: impl Into<String>) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message)
    }

    pub(super) fn internal(cause: impl Display) -> Self {
        Error::Internal(cause.to_string()).into()
    }

    pub(super) fn invalid(parameter: &str, problem: impl Display) -> Self {
        // A problem may quote a value of any length.
        let error = Self::bad_request(format!("{parameter}: {:.1000}", problem.to_string()));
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
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let (status, code) = match error {
            Error::Request(_) => (StatusCode::BAD_REQUEST, "invalid_request"),
            Error::ContextExceeded { .. } => (StatusCode::BAD_REQUEST, CONTEXT_EXCEEDED),
            Error::Busy => (StatusCode::TOO_MANY_REQUESTS, "queue_full"),
            Error::Engine(_) | Error::Internal(_) => {
                (StatusCode::INTERNAL_SERVER_ERROR, "internal_error")
            }
            _ => (StatusCode::SERVICE_UNAVAILABLE, "cluster_unavailable"),
        };
        Self::new(status, code, error.to_string())
    }
}
