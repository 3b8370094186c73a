//! Failures, in the form of the API that was called.

use std::sync::Arc;

use axum::{
    extract::{Request, State},
    http::{HeaderValue, StatusCode, header},
    middleware::Next,
    response::{IntoResponse, Response},
};

use super::{Server, body::MAX_READ_BYTES, json::Json};
use crate::server::{
    api::{Endpoint, anthropic, json, openai},
    error::ApiError,
};

/// It has no body until [`spell`], which knows the API, gives it one.
impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = self.status.into_response();
        let advice = match self.status {
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
            StatusCode::TOO_MANY_REQUESTS => Some((header::RETRY_AFTER, "1")),
            _ => None,
        };
        let advice = advice.map(|(name, value)| (name, HeaderValue::from_static(value)));
        response.headers_mut().extend(advice);
        response.extensions_mut().insert(self);
        response
    }
}

/// Also counts the responses to requests for an answer.
pub(super) async fn spell(
    State(server): State<Arc<Server>>,
    request: Request,
    next: Next,
) -> Response {
    let path = request.uri().path();
    let generates = Endpoint::at(path).is_some();
    let is_anthropic =
        path.starts_with("/v1/messages") || request.headers().contains_key("anthropic-version");
    let error_body = if is_anthropic {
        anthropic::error_body
    } else {
        openai::error_body
    };

    let (mut head, body) = next.run(request).await.into_parts();
    if generates && let Some(service) = server.service.get() {
        service.generator.metrics.responded(head.status.as_u16());
    }
    let error = match head.extensions.remove::<ApiError>() {
        // tower-http has refused it for its Content-Length.
        None if head.status == StatusCode::PAYLOAD_TOO_LARGE => {
            json::check_length(MAX_READ_BYTES).err()
        }
        error => error,
    };
    let Some(error) = error else {
        return Response::from_parts(head, body);
    };
    head.headers.remove(header::CONTENT_LENGTH);
    head.headers.remove(header::CONTENT_TYPE);
    (head, Json(error_body(&error))).into_response()
}
