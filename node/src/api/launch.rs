//! From a builder to a coordinator at work on its own thread.

use std::sync::Arc;

use partita_engine::{ExpertLayer, Model, Tokenizer, Workload};
use tokio::sync::{oneshot, watch};

use super::{Builder, Coordinator, DEFAULT_MODEL, Progress, Source};
use crate::{
    Error, Result,
    cluster::Seating,
    coordinator::{Habits, Lodging, Monitor, Running, Setup},
    hub,
    rank::Hardware,
    records::Record,
    runtime::{Threads, on_own_thread},
};

/// A model or some layers, opened but not read.
#[derive(Clone)]
pub(crate) struct Loaded {
    pub name: String,
    pub workload: Workload,
    /// Or why there is none, which matters only to those who bring text.
    pub tokenizer: Result<Tokenizer>,
}

impl Loaded {
    pub(crate) fn of_layers(layers: Vec<ExpertLayer>) -> Self {
        let tokenizer = Err(Error::Request(
            "this coordinator has layers, but no model".into(),
        ));
        Self {
            name: String::new(),
            workload: Workload::of_layers(layers),
            tokenizer,
        }
    }
}

impl Builder {
    /// Downloads the model if need be, and checks it. Blocks.
    pub(crate) fn open(&self) -> Result<Loaded> {
        let name = match &self.source {
            Some(Source::InMemory(loaded)) => return Ok(loaded.clone()),
            Some(Source::Named(name)) => name,
            None => DEFAULT_MODEL,
        };
        let progress =
            |file: &str, done, total| (self.progress)(Progress::Downloading { file, done, total });
        let path = hub::resolve(name, self.options.random_weights, &progress)
            .map_err(|cause| Error::Download(cause.to_string()))?;
        let model = Model::open(&path, &self.options)?;
        let absent = || {
            Error::Request(format!(
                "{name} has no tokenizer, so it takes only token ids"
            ))
        };
        let tokenizer = Tokenizer::open(&path)
            .map_err(Error::from)
            .and_then(|t| t.ok_or_else(absent));
        Ok(Loaded {
            name: name.into(),
            workload: Workload::of_model(Arc::new(model)),
            tokenizer,
        })
    }

    /// Opens the device and the model. It must run on the thread that the coordinator is to have.
    pub(crate) async fn prepare(self) -> Result<(Setup, Loaded)> {
        let Seating {
            home: hardware,
            seats,
            plans,
        } = self.topology.seating(self.machine)?;
        let networked = seats.iter().any(|seat| seat.connector.is_some());
        let executor = Threads::start(networked, hardware.spin)?;
        let hardware = Hardware {
            experts: self.experts,
            ..hardware
        };
        let home = hardware.open(executor.clone())?;
        let builder = self.clone();
        let loaded = executor.aside(move || builder.open()).await?;
        let workload = loaded.workload.clone();
        let model = serde_json::json!([loaded.name, workload.units(), workload.total_bytes()]);
        let habits = hardware
            .cache
            .map(|folder| Record::new(&folder.join("usage"), &model));
        let has_rank = seats.iter().any(|seat| seat.connector.is_none());
        let lodging = Lodging::find(&workload, self.limits, &home.info, has_rank)?;
        let context = lodging.map(|lodging| lodging.capacity.context);
        if let Some((wanted, room)) = self.limits.context.zip(context).filter(|it| it.1 < it.0) {
            tracing::warn!("the KV cache holds only {room} of {wanted} tokens; raise --kv-memory");
        }
        let setup = Setup {
            monitor: Monitor::new(seats.iter().map(|seat| seat.name.clone()), self.progress),
            habits: Habits::new(habits),
            always_measure: false,
            faults: self.faults,
            lodging,
            workload,
            seats,
            home,
            plans,
        };
        Ok((setup, loaded))
    }
}

pub(super) async fn start(builder: Builder) -> Result<Coordinator> {
    let (mut started, handle) = oneshot::channel();
    on_own_thread("partita", async move {
        let (stop, mut stopping) = watch::channel(false);
        let queue = builder.queue;
        let launch = async {
            let (setup, loaded) = builder.prepare().await?;
            let setup = Arc::new(setup);
            let running = Running::start(setup.clone()).await?;
            Ok((
                Coordinator::new(&setup, &running, loaded, queue, stop),
                running,
            ))
        };
        let launched = tokio::select! {
            launched = launch => launched,
            () = started.closed() => return stopping,
        };
        match launched {
            Err(cause) => {
                Running::farewell().await;
                drop(started.send(Err(cause)));
            }
            Ok((coordinator, running)) => {
                drop(started.send(Ok(coordinator)));
                // This also ends when the last handle is dropped.
                drop(stopping.wait_for(|stop| *stop).await);
                running.stop().await;
            }
        }
        // `shutdown` waits for this to be dropped.
        stopping
    })?;
    handle
        .await
        .map_err(|_| Error::Internal("the coordinator's thread has died".into()))?
}
