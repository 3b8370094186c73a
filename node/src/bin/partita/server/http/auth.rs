//! The API key, in OpenAI's header or in Anthropic's.

use std::sync::Arc;

use axum::{
    extract::{Request, State},
    http::{HeaderValue, StatusCode, header::AUTHORIZATION},
};

use super::Server;
use crate::server::error::{ApiError, Result};

pub(super) async fn require_key(
    State(server): State<Arc<Server>>,
    request: Request,
) -> Result<Request> {
    let Some(key) = &server.settings.api_key else {
        return Ok(request);
    };
    let header = |name| request.headers().get(name).map(HeaderValue::as_bytes);
    let sent = [
        header(AUTHORIZATION.as_str()).and_then(bearer_token),
        header("x-api-key"),
    ];
    // Hashes compare in constant time, so not even the key's length shows.
    let key = blake3::hash(key.as_bytes());
    if sent
        .into_iter()
        .flatten()
        .any(|sent| blake3::hash(sent) == key)
    {
        return Ok(request);
    }
    Err(ApiError::new(
        StatusCode::UNAUTHORIZED,
        "invalid_api_key",
        "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`",
    ))
}

fn bearer_token(header: &[u8]) -> Option<&[u8]> {
    let (scheme, token) = header.split_at_checked("Bearer ".len())?;
    scheme.eq_ignore_ascii_case(b"Bearer ").then_some(token)
}
