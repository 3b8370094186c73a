//! Listening: connections, their limits, and draining them.

mod events;
mod impatient;
mod routes;

use std::{convert::Infallible, pin::pin, sync::Arc, time::Duration};

use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
};

use self::impatient::Impatient;
use super::openai::Service;

/// How long to wait when the system has no room for another connection.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub(crate) struct Server {
    pub service: Arc<Service>,
    pub api_key: Option<String>,
    /// How long a client may take to send its next bytes, or to read ours.
    pub patience: Duration,
}

impl Server {
    /// Serves until `stop`, then finishes the requests that have begun.
    pub(crate) async fn run(self, listener: TcpListener, stop: impl Future<Output = ()>) {
        let (server, mut stop) = (Arc::new(self), pin!(stop));
        let draining = watch::Sender::new(false);
        loop {
            let accepted = tokio::select! {
                accepted = listener.accept() => accepted,
                () = &mut stop => break,
            };
            match accepted {
                Ok((stream, _)) => {
                    tokio::spawn(server.clone().converse(stream, draining.subscribe()));
                }
                Err(cause) => {
                    tracing::warn!("cannot accept a connection: {cause}");
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
            }
        }
        drop(listener);
        draining.send_replace(true);
        draining.closed().await;
    }

    async fn converse(self: Arc<Self>, stream: TcpStream, mut draining: watch::Receiver<bool>) {
        // Each token is a small write that should leave at once.
        let _ = stream.set_nodelay(true);
        let respond = service_fn(|request| {
            let server = self.clone();
            async move { Ok::<_, Infallible>(server.respond(request).await) }
        });
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(self.patience)
            .serve_connection(TokioIo::new(Impatient::new(stream, self.patience)), respond);
        let mut connection = pin!(connection);
        let ended = tokio::select! {
            ended = &mut connection => ended,
            _ = draining.changed() => {
                connection.as_mut().graceful_shutdown();
                connection.await
            }
        };
        if let Err(cause) = ended {
            tracing::debug!("a connection ended early: {cause}");
        }
    }
}
