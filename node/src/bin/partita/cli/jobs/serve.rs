//! `partita serve`

use std::{net::SocketAddr, num::NonZero, time::Duration};

use axum::http::{HeaderValue, Uri};
use bytesize::ByteSize;
use clap::Args;
use futures::StreamExt;
use miette::{IntoDiagnostic, Result, ensure, miette};
use partita::{Coordinator, Event};
use tokio::{net::TcpListener, sync::Notify};

use super::{reload::reload_at_each, served::ServedFlags};
use crate::{
    cli::{
        load::{self, Load},
        output,
        signals::{Hangups, StopSignals},
    },
    server::{
        api::{Overrides, Service},
        http::{Server, Settings},
    },
};

const DEFAULT_ADDRESS: &str = "127.0.0.1:8080";

#[derive(Args)]
pub(in crate::cli) struct Serve {
    #[command(flatten)]
    flags: ServeFlags,
    #[command(flatten)]
    served: ServedFlags,
    #[command(flatten)]
    load: Load,
}

#[derive(Args)]
#[command(next_help_heading = "Serving")]
pub(super) struct ServeFlags {
    /// The address for HTTP; port 0 takes any free one [default: 127.0.0.1:8080]
    #[arg(long, value_name = "ADDRESS")]
    pub listen: Option<String>,
    /// What clients must send as their bearer token, or as x-api-key
    #[arg(
        long,
        value_name = "KEY",
        env = "PARTITA_API_KEY",
        hide_env_values = true
    )]
    pub api_key: Option<String>,
    /// Let the pages of this origin call the server, or with * any page; may be repeated
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',', value_parser = origin)]
    cors_origin: Vec<HeaderValue>,
    /// The most answers in one step, up to 128
    #[arg(long, value_name = "N", default_value_t = 64)]
    max_sequences: usize,
    /// How many more requests may wait before the next gets a 429
    #[arg(long, value_name = "N", default_value_t = 1024)]
    max_queue: usize,
    /// Drop a client that has stopped sending its request, or reading its answer, for this long
    #[arg(long, value_name = "SECONDS", default_value = "60")]
    client_timeout: NonZero<u16>,
}

impl Serve {
    pub(in crate::cli) async fn execute(self) -> Result<()> {
        self.flags.serve(self.served, &self.load).await
    }
}

impl ServeFlags {
    pub(super) async fn serve(self, served: ServedFlags, load: &Load) -> Result<()> {
        // HTTP drops the white space around a header, and a key read from a file ends in some.
        let api_key = self.api_key.map(|key| key.trim().to_owned());
        ensure!(
            api_key.as_deref() != Some(""),
            "the API key is empty; give one or leave it out"
        );
        let overrides = served.read()?;
        let builder = load
            .long_running_builder()?
            .max_sequences(self.max_sequences)
            .max_queue(self.max_queue)
            .wait_for_ranks();
        // Before the model, so that a port that is taken costs no wait.
        let wanted = self.listen.as_deref().unwrap_or(DEFAULT_ADDRESS);
        let listener = TcpListener::bind(wanted).await.map_err(|cause| {
            miette!("cannot listen on {wanted}: {cause}; give --listen another HOST:PORT")
        })?;
        let address = listener.local_addr().into_diagnostic()?;
        if api_key.is_none() && !address.ip().is_loopback() {
            tracing::warn!("anyone who can reach {address} can use the model; set --api-key");
        }
        let server = Server::new(Settings {
            api_key,
            cors_origins: self.cors_origin,
            client_timeout: Duration::from_secs(self.client_timeout.get().into()),
        });
        // From now on, so that one which comes during the load is only put off.
        let hangups = Hangups::new().into_diagnostic()?;
        let drain = Notify::new();
        let mut serving = Box::pin(server.clone().run(listener, drain.notified()));
        let watcher = server.clone();
        let loading =
            load::start_watched(builder, move |step| watcher.activity.note_progress(step));
        tracing::info!("loading the model; http://{address} shows how far it is");
        // Meanwhile /health says so.
        let coordinator = tokio::select! {
            coordinator = loading => coordinator?,
            () = &mut serving => return Ok(()),
        };
        let outcome = tokio::select! {
            outcome = attend(&server, &coordinator, overrides, address, &drain) => outcome,
            never = reload_at_each(hangups, &coordinator, load) => match never {},
            () = serving => Ok(()),
        };
        coordinator.shutdown().await;
        outcome
    }
}

/// Opens the server to requests. At a signal it has the server drain, and at another it returns.
async fn attend(
    server: &Server,
    coordinator: &Coordinator,
    overrides: Overrides,
    address: SocketAddr,
    drain: &Notify,
) -> Result<()> {
    let events = coordinator.events().for_each(async |event| {
        server.activity.note_event(&event);
        // The library warns of the others.
        match event {
            Event::Settled => log_division(coordinator),
            _ if event.is_routine() => tracing::info!("{event}"),
            _ => {}
        }
    });
    log_what_is_loaded(coordinator)?;
    let service = Service::new(coordinator, overrides).into_diagnostic()?;
    let _ = server.service.set(service);
    let mut signals = StopSignals::new().into_diagnostic()?;
    output::line(&format!("listening on http://{address}"))?;
    let twice = async {
        signals.next().await;
        tracing::warn!("finishing the requests in progress; signal again to stop at once");
        drain.notify_one();
        signals.next().await;
    };
    tokio::select! {
        () = twice => Ok(()),
        () = events => Err(partita::Error::Stopped).into_diagnostic(),
    }
}

fn log_what_is_loaded(coordinator: &Coordinator) -> Result<()> {
    let model = coordinator.model().into_diagnostic()?;
    tracing::info!(
        "loaded {} ({}), with a context of {} tokens",
        model.name,
        model.family,
        model.context
    );
    log_division(coordinator);
    Ok(())
}

fn log_division(coordinator: &Coordinator) {
    let status = coordinator.status();
    for stage in &status.stages {
        let last = (stage.first_layer + stage.layers).saturating_sub(1);
        let (first, split, ranks) = (stage.first_layer, stage.split, stage.ranks.join(", "));
        tracing::info!("layers {first}-{last}, split by {split}: {ranks}");
    }
    for rank in status.ranks.iter().filter(|rank| rank.problem.is_none()) {
        let (name, device) = (&rank.name, &rank.device);
        match rank.shard_bytes + rank.backbone_bytes {
            0 => tracing::info!(
                "rank {name} stands by: the plan is faster without it, or its share is 0"
            ),
            bytes => tracing::info!("rank {name} holds {} on {device}", ByteSize(bytes)),
        }
    }
}

/// As browsers send it: a scheme and a host, with no path.
fn origin(text: &str) -> Result<HeaderValue, &'static str> {
    let text = text.trim().trim_end_matches('/').to_lowercase();
    let is_origin =
        |uri: Uri| uri.scheme().is_some() && uri.path_and_query().is_none_or(|path| path == "/");
    let is_valid = text == "*" || text.parse().is_ok_and(is_origin);
    let header = text.parse().ok().filter(|_| is_valid);
    header.ok_or("an origin is a scheme and a host, such as http://localhost:3000, or * for any")
}
