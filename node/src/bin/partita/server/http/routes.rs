//! What each path answers.

use std::convert::Infallible;

use bytes::Bytes;
use futures::StreamExt;
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::{
    Method, StatusCode,
    body::{Body, Frame, Incoming},
    header::{self, HeaderValue},
};
use partita::Health;
use serde_json::{Value, json};
use subtle::ConstantTimeEq;
use tokio::time::timeout;

use super::{Server, events};
use crate::server::{
    metrics::Metrics,
    openai::{ApiError, Endpoint, MAX_REQUEST_BYTES, Result},
};

type Request = hyper::Request<Incoming>;
type Response = hyper::Response<UnsyncBoxBody<Bytes, Infallible>>;

impl Server {
    pub(super) async fn respond(&self, request: Request) -> Response {
        let asks = Endpoint::at(request.uri().path()).is_some();
        let response = self
            .route(request)
            .await
            .unwrap_or_else(|error| refusal(&error));
        if asks {
            self.service.metrics.responded(response.status().as_u16());
        }
        response
    }

    async fn route(&self, request: Request) -> Result<Response> {
        let path = request.uri().path();
        // Probes have no key.
        if path != "/health" {
            self.authorise(&request)?;
        }
        let service = &self.service;
        if let Some(endpoint) = Endpoint::at(path) {
            expect_method(&request, Method::POST)?;
            return self.answer(endpoint, request.into_body()).await;
        }
        let decoded = percent_encoding::percent_decode_str(path).decode_utf8_lossy();
        let response = match path {
            "/health" => self.health(),
            "/metrics" => {
                let text = service.metrics.render(&service.coordinator.status());
                typed(Metrics::CONTENT_TYPE, Full::from(text))
            }
            "/v1/models" => with_json(
                StatusCode::OK,
                &json!({"object": "list", "data": [service.model_card()]}),
            ),
            _ if decoded.strip_prefix("/v1/models/") == Some(&service.model.name) => {
                with_json(StatusCode::OK, &service.model_card())
            }
            _ => {
                let message = format!(
                    "there is nothing at {path}; this server has /v1/chat/completions, \
                     /v1/completions, /v1/models, /health and /metrics"
                );
                return Err(ApiError::new(StatusCode::NOT_FOUND, "not_found", message));
            }
        };
        expect_method(&request, Method::GET).map(|()| response)
    }

    fn authorise(&self, request: &Request) -> Result<()> {
        let Some(key) = &self.api_key else {
            return Ok(());
        };
        let sent = request
            .headers()
            .get(header::AUTHORIZATION)
            .map(HeaderValue::as_bytes);
        let token = (sent.and_then(|sent| sent.split_at_checked("Bearer ".len())))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"Bearer "))
            .map_or(&[][..], |(_, token)| token);
        // Hashes are compared, so that not even the key's length shows in the time.
        let [sent, key] = [token, key.as_bytes()].map(blake3::hash);
        if sent.as_bytes().ct_eq(key.as_bytes()).into() {
            return Ok(());
        }
        let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
        Err(ApiError::new(
            StatusCode::UNAUTHORIZED,
            "invalid_api_key",
            message,
        ))
    }

    fn health(&self) -> Response {
        let status = self.service.coordinator.status();
        let code = match status.health {
            Health::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::OK,
        };
        let ranks = status
            .ranks
            .iter()
            .map(|rank| json!({"name": rank.name, "state": rank.state}));
        with_json(
            code,
            &json!({"status": status.health, "ranks": ranks.collect::<Value>()}),
        )
    }

    async fn answer(&self, endpoint: Endpoint, body: Incoming) -> Result<Response> {
        let reply = self
            .service
            .ask(endpoint, self.read_json(body).await?)
            .await?;
        if !reply.is_streamed() {
            return Ok(with_json(StatusCode::OK, &reply.whole().await?));
        }
        let frames = events::of(reply).map(|event| Ok(Frame::data(event.into())));
        let mut response = typed("text/event-stream", StreamBody::new(frames));
        let headers = response.headers_mut();
        headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-cache"));
        // Or nginx would hold the tokens back.
        headers.insert("x-accel-buffering", HeaderValue::from_static("no"));
        Ok(response)
    }

    async fn read_json(&self, mut body: Incoming) -> Result<Value> {
        let late = |_| {
            ApiError::new(
                StatusCode::REQUEST_TIMEOUT,
                "timeout",
                "the request's body stopped short",
            )
        };
        let (mut bytes, mut length) = (Vec::new(), 0);
        // A body somewhat too long is read to its end: most clients see no reply until it is sent.
        while (length as u64).saturating_add(body.size_hint().lower())
            <= 4 * MAX_REQUEST_BYTES as u64
        {
            let Some(frame) = timeout(self.patience, body.frame()).await.map_err(late)? else {
                break;
            };
            let frame = frame.map_err(|cause| ApiError::bad_request(cause.to_string()))?;
            let data = frame.into_data().unwrap_or_default();
            length += data.len();
            if length <= MAX_REQUEST_BYTES {
                bytes.extend_from_slice(&data);
            }
        }
        if length > MAX_REQUEST_BYTES || body.size_hint().lower() > 0 {
            return Err(ApiError::too_large());
        }
        crate::server::openai::parse(&bytes)
    }
}

fn expect_method(request: &Request, method: Method) -> Result<()> {
    if request.method() == method || (method == Method::GET && request.method() == Method::HEAD) {
        return Ok(());
    }
    let message = format!("{} takes {method} requests", request.uri().path());
    Err(ApiError::new(
        StatusCode::METHOD_NOT_ALLOWED,
        "method_not_allowed",
        message,
    ))
}

fn refusal(error: &ApiError) -> Response {
    let mut response = with_json(error.status, &error.body());
    let (name, value) = match error.status {
        StatusCode::UNAUTHORIZED => (header::WWW_AUTHENTICATE, "Bearer"),
        StatusCode::TOO_MANY_REQUESTS => (header::RETRY_AFTER, "1"),
        _ => return response,
    };
    response
        .headers_mut()
        .insert(name, HeaderValue::from_static(value));
    response
}

fn with_json(status: StatusCode, value: &Value) -> Response {
    let mut response = typed("application/json", Full::from(value.to_string()));
    *response.status_mut() = status;
    response
}

fn typed(
    content_type: &'static str,
    body: impl Body<Data = Bytes, Error = Infallible> + Send + 'static,
) -> Response {
    let mut response = Response::new(body.boxed_unsync());
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
