//! Which handler answers each path, and the layers around them.

use std::{sync::Arc, time::Duration};

use axum::{
    Router,
    extract::{Request, State},
    http::{HeaderValue, Method, StatusCode, Uri},
    middleware::{from_fn_with_state, map_request_with_state},
    response::Response,
    routing::{get, post},
};
use tower_http::{
    cors::{AllowHeaders, AllowOrigin, CorsLayer},
    limit::RequestBodyLimitLayer,
    timeout::RequestBodyTimeoutLayer,
    trace::TraceLayer,
};
use tracing::Span;

use super::{Server, answers, auth, body::MAX_READ_BYTES, refusal, status};
use crate::server::{
    api::{ENDPOINTS, TOKEN_ENDPOINTS},
    error::ApiError,
};

pub(super) fn of(server: Arc<Server>) -> Router {
    let settings = &server.settings;
    // A request meets the last layer first.
    let mut routes = guarded()
        .layer(map_request_with_state(server.clone(), auth::require_key))
        // Probes have no key, and the page asks for it.
        .route("/health", get(status::health))
        .route("/", get(status::page))
        .method_not_allowed_fallback(wrong_method)
        .layer(RequestBodyTimeoutLayer::new(settings.client_timeout))
        .layer(RequestBodyLimitLayer::new(MAX_READ_BYTES))
        .layer(from_fn_with_state(server.clone(), refusal::spell));
    if !settings.cors_origins.is_empty() {
        routes = routes.layer(cors(&settings.cors_origins));
    }
    let log = TraceLayer::new_for_http()
        .make_span_with(span)
        .on_response(log);
    routes.layer(log).with_state(server)
}

fn guarded() -> Router<Arc<Server>> {
    let mut routes = Router::new();
    for endpoint in ENDPOINTS {
        let generate = move |State(server), request| answers::generate(server, endpoint, request);
        routes = routes.route(endpoint.path, post(generate));
    }
    for endpoint in TOKEN_ENDPOINTS {
        let answer = move |State(server), request| answers::about_tokens(server, endpoint, request);
        routes = routes.route(endpoint.path, post(answer));
    }
    let stored = get(answers::stored_response).delete(answers::delete_response);
    routes
        .route("/v1/responses/{id}", stored)
        .route("/v1/models", get(answers::models))
        .route("/v1/models/{*name}", get(answers::model))
        .route("/tokenizer_info", get(answers::tokenizer_info))
        .route("/metrics", get(status::metrics))
        .route("/status", get(status::status))
        .fallback(unknown_path)
}

async fn unknown_path(uri: Uri) -> ApiError {
    let paths = ENDPOINTS.map(|endpoint| endpoint.path).join(", ");
    ApiError::not_found(format!(
        "there is nothing at {}; this server has {paths}, /v1/models, /tokenize, /detokenize, \
         /health, /status and /metrics",
        uri.path()
    ))
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    let message = format!("{} takes no {method} requests", uri.path());
    ApiError::new(
        StatusCode::METHOD_NOT_ALLOWED,
        "method_not_allowed",
        message,
    )
}

fn cors(origins: &[HeaderValue]) -> CorsLayer {
    let origins = match origins.iter().any(|origin| origin == "*") {
        true => AllowOrigin::any(),
        false => AllowOrigin::list(origins.to_vec()),
    };
    CorsLayer::new()
        .allow_origin(origins)
        .allow_methods([Method::GET, Method::POST, Method::DELETE])
        // A wildcard would not cover Authorization.
        .allow_headers(AllowHeaders::mirror_request())
}

fn span(request: &Request) -> Span {
    tracing::info_span!("request", method = %request.method(), path = request.uri().path())
}

fn log(response: &Response, after: Duration, _: &Span) {
    tracing::info!(status = response.status().as_u16(), ?after, "responding");
}
