//! `partita serve`

use std::{num::NonZero, time::Duration};

use clap::Args;
use miette::{IntoDiagnostic, Result, ensure, miette};
use tokio::{net::TcpListener, sync::Notify};

use crate::{
    cli::{
        load::{Load, with_coordinator},
        output,
    },
    server::{http::Server, openai::Service},
};

const DEFAULT_ADDRESS: &str = "127.0.0.1:8080";

#[derive(Args)]
pub(in crate::cli) struct Serve {
    #[command(flatten)]
    flags: ServeFlags,
    #[command(flatten)]
    load: Load,
}

#[derive(Args)]
#[command(next_help_heading = "Serving")]
pub(super) struct ServeFlags {
    /// The address for HTTP; port 0 takes any free one [default: 127.0.0.1:8080]
    #[arg(long, value_name = "ADDRESS")]
    pub listen: Option<String>,
    /// What clients must send as their bearer token
    #[arg(
        long,
        value_name = "KEY",
        env = "PARTITA_API_KEY",
        hide_env_values = true
    )]
    pub api_key: Option<String>,
    /// The most requests in one step, up to 128
    #[arg(long, value_name = "N", default_value_t = 64)]
    max_sequences: usize,
    /// How many more may wait before the next gets a 429
    #[arg(long, value_name = "N", default_value_t = 1024)]
    max_queue: usize,
    /// Drop a client that has stopped sending its request, or reading its answer, for this long
    #[arg(long, value_name = "SECONDS", default_value = "60")]
    client_timeout: NonZero<u16>,
}

impl Serve {
    pub(in crate::cli) async fn execute(self) -> Result<()> {
        self.flags.serve(&self.load).await
    }
}

impl ServeFlags {
    pub(super) async fn serve(self, load: &Load) -> Result<()> {
        // HTTP drops the white space around a header, and a key read from a file ends in some.
        let api_key = self.api_key.map(|key| key.trim().to_owned());
        ensure!(
            api_key.as_deref() != Some(""),
            "the API key is empty; give one or leave it out"
        );
        let builder = load
            .builder()?
            .max_sequences(self.max_sequences)
            .max_queue(self.max_queue);
        // Before the model, so that a port that is taken costs no wait.
        let wanted = self.listen.as_deref().unwrap_or(DEFAULT_ADDRESS);
        let listener = TcpListener::bind(wanted).await.map_err(|cause| {
            miette!("cannot listen on {wanted}: {cause}; give --listen another HOST:PORT")
        })?;
        let address = listener.local_addr().into_diagnostic()?;
        if api_key.is_none() && !address.ip().is_loopback() {
            tracing::warn!("anyone who can reach {address} can use the model; set --api-key");
        }
        with_coordinator(builder, async |coordinator| {
            let service = Service::new(coordinator).into_diagnostic()?;
            let patience = Duration::from_secs(self.client_timeout.get().into());
            let mut signalled = stop_signals().into_diagnostic()?;
            output::line(&format!("listening on http://{address}"))?;
            let drain = Notify::new();
            let twice = async {
                signalled().await;
                tracing::warn!("finishing the requests in progress; signal again to stop at once");
                drain.notify_one();
                signalled().await;
            };
            tokio::select! {
                () = Server { service, api_key, patience }.run(listener, drain.notified()) => {}
                () = twice => {}
            }
            Ok(())
        })
        .await
    }
}

/// A function that waits for the next SIGTERM or Ctrl-C.
#[cfg(unix)]
fn stop_signals() -> std::io::Result<impl AsyncFnMut()> {
    use tokio::signal::unix::{SignalKind, signal};
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move || {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

#[cfg(not(unix))]
fn stop_signals() -> std::io::Result<impl AsyncFnMut()> {
    Ok(async || drop(tokio::signal::ctrl_c().await))
}
