//! Listening: connections, their limits, and draining them.

mod answers;
mod auth;
mod body;
mod json;
mod refusal;
mod routes;
mod status;
mod write_timeout;

use std::{pin::pin, sync::Arc, time::Duration};

use axum::{http::HeaderValue, serve::Listener};
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    server::graceful::GracefulShutdown,
    service::TowerToHyperService,
};
use tokio::{net::TcpListener, sync::SetOnce};

pub(crate) use self::status::Activity;
use self::{body::Budget, write_timeout::WriteTimeout};
use super::api::Service;

pub(crate) struct Settings {
    pub api_key: Option<String>,
    /// The origins whose pages may call the server. `*` is any.
    pub cors_origins: Vec<HeaderValue>,
    /// How long a client may take to send its next bytes, or to read ours.
    pub client_timeout: Duration,
}

pub(crate) struct Server {
    /// Unset while the model loads. Requests wait for it, but probes do not.
    pub service: SetOnce<Arc<Service>>,
    pub activity: Activity,
    settings: Settings,
    budget: Budget,
}

impl Server {
    pub(crate) fn new(settings: Settings) -> Arc<Self> {
        Arc::new(Self {
            service: SetOnce::new(),
            activity: Activity::default(),
            settings,
            budget: Budget::new(),
        })
    }

    /// Serves until `stop`, then finishes the requests that have begun. `axum::serve` would do,
    /// but that it has no timeouts.
    pub(crate) async fn run(
        self: Arc<Self>,
        mut listener: TcpListener,
        stop: impl Future<Output = ()>,
    ) {
        let timeout = self.settings.client_timeout;
        let routes = TowerToHyperService::new(routes::of(self));
        let (connections, mut stop) = (GracefulShutdown::new(), pin!(stop));
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(timeout);
        loop {
            let (stream, _) = tokio::select! {
                accepted = Listener::accept(&mut listener) => accepted,
                () = &mut stop => break,
            };
            // Each token is a small write that should leave at once.
            let _ = stream.set_nodelay(true);
            let stream = TokioIo::new(WriteTimeout::new(stream, timeout));
            let connection = connections.watch(http.serve_connection(stream, routes.clone()));
            tokio::spawn(async {
                if let Err(cause) = connection.await {
                    tracing::debug!("a connection ended early: {cause}");
                }
            });
        }
        drop(listener);
        connections.shutdown().await;
    }
}
