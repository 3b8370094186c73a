//! The handlers of the APIs' paths.

use std::{convert::Infallible, sync::Arc, time::Duration};

use axum::{
    extract::{Path, Request, State},
    response::{
        IntoResponse, Response, Sse,
        sse::{self, KeepAlive},
    },
};
use futures::StreamExt;
use serde_json::{Value, json};

use super::{Server, json::Json};
use crate::server::{
    api::{Endpoint, Event, TokenEndpoint},
    error::{ApiError, Result},
};

/// Well under the time after which clients and proxies take silence for a fault.
const KEEP_ALIVE: Duration = Duration::from_secs(5);

pub(super) async fn generate(
    server: Arc<Server>,
    endpoint: Endpoint,
    request: Request,
) -> Result<Response> {
    let mut memory = server.budget.reserve();
    let body = memory.read(request).await?;
    let service = server.service.wait().await;
    let admitted = service.admit(endpoint, body).await?;
    memory.resize(admitted.bytes)?;
    if !admitted.stream {
        return Ok(Json(service.start(admitted).await?.whole().await?).into_response());
    }
    let events = service.start(admitted).await?.events().map(move |event| {
        let _held_until_the_stream_ends = &memory;
        Ok::<_, Infallible>(server_sent(event))
    });
    let keep_alive = KeepAlive::new().interval(KEEP_ALIVE).text("keep-alive");
    // Or nginx would hold the tokens back.
    let unbuffered = [("x-accel-buffering", "no")];
    Ok((unbuffered, Sse::new(events).keep_alive(keep_alive)).into_response())
}

fn server_sent(event: Event) -> sse::Event {
    match event.name {
        Some(name) => sse::Event::default().event(name).data(event.data),
        None => sse::Event::default().data(event.data),
    }
}

pub(super) async fn about_tokens(
    server: Arc<Server>,
    endpoint: TokenEndpoint,
    request: Request,
) -> Result<Response> {
    let mut memory = server.budget.reserve();
    let body = memory.read(request).await?;
    let service = server.service.wait().await;
    Ok(Json(service.answer_about_tokens(endpoint, body).await?).into_response())
}

pub(super) async fn tokenizer_info(State(server): State<Arc<Server>>) -> Result<Json<Value>> {
    server.service.wait().await.tokenizer_info().map(Json)
}

pub(super) async fn stored_response(
    State(server): State<Arc<Server>>,
    Path(id): Path<String>,
) -> Result<Response> {
    let stored = server.service.wait().await.responses.get(&id)?;
    Ok(Json(stored.response.clone()).into_response())
}

pub(super) async fn delete_response(
    State(server): State<Arc<Server>>,
    Path(id): Path<String>,
) -> Result<Json<Value>> {
    server.service.wait().await.responses.delete(&id)?;
    Ok(Json(
        json!({"id": id, "object": "response", "deleted": true}),
    ))
}

/// With OpenAI's fields and Anthropic's.
pub(super) async fn models(State(server): State<Arc<Server>>) -> Json<Value> {
    let service = server.service.wait().await;
    Json(json!({
        "object": "list",
        "data": [service.model_card()],
        "first_id": service.name,
        "last_id": service.name,
        "has_more": false,
    }))
}

pub(super) async fn model(
    State(server): State<Arc<Server>>,
    Path(name): Path<String>,
) -> Result<Json<Value>> {
    let service = server.service.wait().await;
    if name != service.name {
        let message = format!("this server's only model is {}", service.name);
        return Err(ApiError::not_found(message));
    }
    Ok(Json(service.model_card()))
}
