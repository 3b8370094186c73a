//! From a builder to a coordinator at work on its own thread.

use std::sync::Arc;

use partita_engine::{ExpertLayer, Model, Tokenizer, Workload};
use tokio::sync::{oneshot, watch};

use super::{Builder, Coordinator, DEFAULT_MODEL, Source, drafts::PlacedDraft};
use crate::{
    Error, Progress, Result, Speculate,
    cluster::Ranks,
    coordinator::{Launch, Options, Running},
    group::{ExpertUsage, Planning},
    hub,
    planner::Preferences,
    rank::Hardware,
    records::Record,
    runtime::on_own_thread,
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
        let (model, tokenizer) = self.open_model(name)?;
        Ok(Loaded {
            name: name.into(),
            workload: Workload::of_model(Arc::new(model)),
            tokenizer,
        })
    }

    /// A model, and its tokenizer or why it has none. Blocks.
    pub(super) fn open_model(&self, name: &str) -> Result<(Model, Result<Tokenizer>)> {
        let progress =
            |file: &str, done, total| (self.progress)(Progress::Downloading { file, done, total });
        let path = hub::resolve(name, self.options.random_weights, &progress)
            .map_err(|cause| Error::Download(cause.to_string()))?;
        let model = Model::open(&path, &self.options)?.with_kv_format(self.kv_format);
        let absent = || {
            Error::Request(format!(
                "{name} has no tokenizer, so it takes only token ids"
            ))
        };
        let tokenizer = Tokenizer::open(&path)
            .map_err(Error::from)
            .and_then(|t| t.ok_or_else(absent));
        Ok((model, tokenizer))
    }

    /// The same settings with only the shapes of the model, if that is still to be downloaded.
    pub(super) async fn outlined(&self) -> Result<Option<Self>> {
        let name = match &self.source {
            Some(Source::InMemory(_)) => return Ok(None),
            Some(Source::Named(name)) => name.clone(),
            None => DEFAULT_MODEL.into(),
        };
        let (asked, options) = (name.clone(), self.options.clone());
        let outline = tokio::task::spawn_blocking(move || hub::outline(&asked, &options))
            .await
            .map_err(|cause| Error::Internal(cause.to_string()))?
            .map_err(|cause| Error::Download(cause.to_string()))?;
        Ok(outline.map(|model| Self {
            source: Some(Source::InMemory(Loaded {
                name,
                workload: Workload::of_model(Arc::new(model.with_kv_format(self.kv_format))),
                tokenizer: Err(Error::Internal("an outline has no tokenizer".into())),
            })),
            // An outline may lack the MTP layer, and a draft model would have to be downloaded.
            speculate: Speculate::Off,
            ..self.clone()
        }))
    }

    /// Refuses to download a model for which the ranks have no room, if all of them are there.
    async fn check_fit(&self) -> Result<()> {
        let Some(outlined) = self.outlined().await? else {
            return Ok(());
        };
        match outlined.plan().await {
            Err(error) if matches!(&error, Error::DoesNotFit { absent, .. } if absent.is_empty()) => {
                Err(error)
            }
            // Any other fault may pass, and is met again if it does not.
            _ => Ok(()),
        }
    }

    /// Opens the device and the model. It must run on the thread that the coordinator is to have.
    pub(super) async fn prepare(&self) -> Result<Prepared> {
        let Ranks {
            home,
            slots,
            described,
            plans,
            split,
            stages,
        } = self.topology.ranks(self.machine)?;
        let hardware = Hardware {
            experts: self.experts,
            ..home
        };
        let mut rank = hardware.open(slots.iter().any(|slot| slot.connector.is_some()))?;
        let (builder, mut info) = (self.clone(), rank.info.clone());
        let open = move || {
            let loaded = builder.open()?;
            let draft = builder.place_draft(&loaded, &mut info)?;
            Ok((loaded, draft, info))
        };
        let (loaded, draft);
        (loaded, draft, rank.info) = rank.executor.aside(open).await?;
        let workload = loaded.workload.clone();
        let model = serde_json::json!([loaded.name, workload.units(), workload.total_bytes()]);
        let usage = hardware
            .cache
            .map(|folder| Record::new(&folder.join("usage"), &model));
        let preferences = Preferences {
            split: self.split.unwrap_or(split),
            stages: self.stages.or(stages),
            limits: self.limits,
        };
        let options = Options {
            planning: Planning {
                preferences,
                folder: plans,
                always_measures: false,
                described,
            },
            usage: ExpertUsage::new(usage),
            waits_for_ranks: self.waits_for_ranks,
            faults: self.faults.clone(),
            ..Options::default()
        };
        Ok(Prepared {
            launch: Launch::new(workload, rank, slots, self.progress.clone()),
            options,
            loaded,
            draft,
        })
    }

    /// Says where the context is not what the user or the model had in mind.
    fn warn_of_context(&self, running: &Running) {
        let Some((model, capacity)) = running.home.workload.model().zip(running.capacity) else {
            return;
        };
        let (trained, room) = (model.context(), capacity.context);
        match self.limits.context {
            Some(wanted) if room < wanted => tracing::warn!(
                "the KV cache holds only {room} of {wanted} tokens; raise --kv-memory"
            ),
            None if room < trained => {
                tracing::info!("the KV cache holds {room} of the model's {trained} tokens")
            }
            _ => {}
        }
        if room > trained {
            tracing::warn!("the model was made for {trained} tokens; past them its answers decay");
        }
    }
}

pub(super) struct Prepared {
    pub launch: Launch,
    pub options: Options,
    pub loaded: Loaded,
    pub draft: Option<PlacedDraft>,
}

pub(super) async fn start(builder: Builder) -> Result<Coordinator> {
    let (mut started, handle) = oneshot::channel();
    on_own_thread("partita", async move {
        let (stop, mut stopping) = watch::channel(false);
        let launch = async {
            builder.check_fit().await?;
            let Prepared {
                launch,
                mut options,
                loaded,
                draft,
            } = builder.prepare().await?;
            options.speculator = builder.load_drafts(draft, &launch.home).await?;
            for machine in options.planning.described.drain(..) {
                tracing::warn!(
                    "rank {} is only described, so only `plan` counts on it",
                    machine.name
                );
            }
            let running = launch.start(options).await?;
            builder.warn_of_context(&running);
            Ok((
                Coordinator::new(&running, loaded, builder.queue, stop),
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
