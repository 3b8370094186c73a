//! A web service with a cluster inside. It answers one request of its own, and exits.
//!
//! ```sh
//! cargo run --example axum_service --features testing            # the tiny model
//! cargo run --example axum_service --features testing -- MODEL   # a folder, a file or a hub name
//! ```

use std::error::Error;

use axum::{Router, body::Body, extract::State, http::StatusCode, routing::post};
use futures::TryStreamExt;
use partita::{Chat, Coordinator, Message, Request};
use tokio::net::TcpListener;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let builder = match std::env::args().nth(1) {
        Some(model) => Coordinator::builder().model(model),
        None => partita::testing::tiny_model(),
    };
    let coordinator = builder.ranks(2).start().await?;
    let service = Router::new()
        .route("/ask", post(ask))
        .with_state(coordinator.clone());
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}/ask", listener.local_addr()?);
    let server = tokio::spawn(axum::serve(listener, service).into_future());

    let client = move || {
        let agent = ureq::Agent::config_builder()
            .proxy(None)
            .build()
            .new_agent();
        agent
            .post(url)
            .send("Why is the sky blue?")?
            .into_body()
            .read_to_string()
    };
    println!("{:?}", tokio::task::spawn_blocking(client).await??);
    server.abort();
    coordinator.shutdown().await;
    Ok(())
}

/// Streams the answer. If the client leaves, axum drops the stream, which cancels the request.
async fn ask(
    State(coordinator): State<Coordinator>,
    question: String,
) -> Result<Body, (StatusCode, String)> {
    let request = Request::new(Chat::new([Message::user(question)])).max_tokens(48);
    let answer = coordinator.generate(request).await.map_err(|cause| {
        let status = match cause {
            partita::Error::Request(_) | partita::Error::ContextExceeded { .. } => {
                StatusCode::BAD_REQUEST
            }
            partita::Error::Busy => StatusCode::TOO_MANY_REQUESTS,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
        (status, cause.to_string())
    })?;
    Ok(Body::from_stream(answer.map_ok(|delta| delta.text)))
}
