//! Describing a coordinator before it starts.

use std::{fmt, sync::Arc};

use partita_engine::{ExpertLayer, ExpertsOn, Format, KvFormat, OpenOptions};

use super::{Coordinator, Loaded};
use crate::{
    Cluster, DeviceChoice, Invitation, JoinedMachines, LoadSettings, Progress, Result, Speculate,
    Split,
    cluster::{Machine, Simulated, ThisMachine, Topology},
    coordinator::Fault,
    group::Waiting,
    monitor::OnProgress,
    planner::Limits,
};

/// The model that is used when none is named.
pub const DEFAULT_MODEL: &str = "ibm-granite/granite-3.1-1b-a400m-instruct";

const DEFAULT_QUEUE: usize = 1024;

/// What is to be sharded.
#[derive(Clone)]
pub(crate) enum Source {
    /// A name on the hub, or a path.
    Named(String),
    InMemory(Loaded),
}

/// The settings of a [`Coordinator`]. They are checked when it starts.
#[derive(Clone)]
#[must_use = "a builder does nothing until it is started"]
pub struct Builder {
    /// `None` for [`DEFAULT_MODEL`].
    pub(crate) source: Option<Source>,
    pub(crate) options: OpenOptions,
    pub(crate) skews_routing: bool,
    pub(crate) kv_format: KvFormat,
    pub(crate) topology: Arc<dyn Topology>,
    pub(crate) machine: Machine,
    pub(crate) experts: ExpertsOn,
    pub(crate) limits: Limits,
    pub(crate) queue: usize,
    pub(crate) faults: Vec<Fault>,
    pub(crate) progress: OnProgress,
    /// `None` for the topology's own.
    pub(crate) split: Option<Split>,
    pub(crate) stages: Option<usize>,
    pub(crate) speculate: Speculate,
    pub(crate) draft_model: Option<String>,
    #[cfg(feature = "testing")]
    pub(crate) scripted_drafts: Option<crate::speculation::Scripted>,
    pub(crate) waiting: Waiting,
    pub(crate) joined: Option<JoinedMachines>,
    pub(crate) on_invitation: Option<OnInvitation>,
    pub(crate) is_long_running: bool,
    /// The cluster that it was given, to compare a new one with.
    pub(crate) cluster: Option<Arc<Cluster>>,
}

type OnInvitation = Arc<dyn Fn(&Invitation) + Send + Sync>;

impl Default for Builder {
    fn default() -> Self {
        Self {
            source: None,
            options: OpenOptions::default(),
            skews_routing: false,
            kv_format: KvFormat::default(),
            topology: Arc::new(ThisMachine),
            machine: Machine::default(),
            experts: ExpertsOn::Auto,
            limits: Limits::default(),
            queue: DEFAULT_QUEUE,
            faults: Vec::new(),
            progress: Arc::new(|_| {}),
            split: None,
            stages: None,
            speculate: Speculate::Auto,
            draft_model: None,
            #[cfg(feature = "testing")]
            scripted_drafts: None,
            waiting: Waiting::Never,
            joined: None,
            on_invitation: None,
            is_long_running: false,
            cluster: None,
        }
    }
}

impl Builder {
    /// A checkpoint folder, a `.gguf` file, or a Hugging Face name such as `owner/repo` or
    /// `owner/repo:Q4_K_M`, which is downloaded if it is not cached. By default [`DEFAULT_MODEL`].
    pub fn model(self, model: impl Into<String>) -> Self {
        Self {
            source: Some(Source::Named(model.into())),
            ..self
        }
    }

    /// Shards these layers instead of a model, for [`Coordinator::apply`].
    pub fn layers(self, layers: impl IntoIterator<Item = ExpertLayer>) -> Self {
        Self {
            source: Some(Source::InMemory(Loaded::of_layers(
                layers.into_iter().collect(),
            ))),
            ..self
        }
    }

    /// Simulates a cluster on this machine, with equal shares: the coordinator's own rank, and the
    /// others on threads behind real QUIC on loopback. By default there is one rank, or one for
    /// each GPU.
    pub fn ranks(self, ranks: usize) -> Self {
        Self {
            topology: Arc::new(Simulated::Equal(ranks)),
            ..self
        }
    }

    /// As [`Builder::ranks`], with one rank for each share.
    pub fn shares(self, shares: impl IntoIterator<Item = f64>) -> Self {
        Self {
            topology: Arc::new(Simulated::Shares(shares.into_iter().collect())),
            ..self
        }
    }

    /// Uses the ranks of `cluster`, and its model and [`LoadSettings`] where others are not given.
    pub fn cluster(self, cluster: Cluster) -> Self {
        let builder = match &cluster.model {
            Some(model) if self.source.is_none() => self.model(model),
            _ => self,
        };
        let cluster = Arc::new(cluster);
        Self {
            topology: cluster.clone(),
            cluster: Some(cluster.clone()),
            ..builder.or(&cluster.load)
        }
    }

    /// Takes each of `settings` that is at its default here.
    fn or(mut self, settings: &LoadSettings) -> Self {
        fn fill<T: Default + PartialEq>(own: &mut T, other: Option<T>) {
            if let Some(other) = other.filter(|_| *own == T::default()) {
                *own = other;
            }
        }
        let (machine, limits) = (&mut self.machine, &mut self.limits);
        fill(&mut machine.device, settings.device);
        machine.threads = machine.threads.or(settings.threads);
        machine.gpu_memory = machine.gpu_memory.or(settings.gpu_memory);
        limits.context = limits.context.or(settings.context);
        limits.kv_memory = limits.kv_memory.or(settings.kv_memory);
        limits.chunk = limits.chunk.or(settings.chunk);
        fill(&mut self.speculate, settings.speculate);
        self.draft_model = self.draft_model.or(settings.draft_model.clone());
        fill(&mut self.experts, settings.experts);
        fill(&mut self.kv_format, settings.kv_format);
        self.options.quantize = self.options.quantize.or(settings.quantize);
        self
    }

    /// Takes in the `machines` that have joined before, whenever they come. If there are any, the
    /// coordinator listens for them and announces itself by mDNS.
    pub fn joined_machines(self, machines: JoinedMachines) -> Self {
        Self {
            joined: Some(machines),
            ..self
        }
    }

    /// Lets new machines join too, and has the start wait until they have room for the model.
    /// `show` is called with the code before the model is opened. The machines are remembered where
    /// [`Builder::joined_machines`] says, or else in the default folder.
    pub fn invite(self, show: impl Fn(&Invitation) + Send + Sync + 'static) -> Self {
        Self {
            on_invitation: Some(Arc::new(show)),
            ..self
        }
    }

    /// For a job that others look at while it runs. Its ranks are measured even where shares leave
    /// nothing to decide, so that [`Status`](crate::Status) has their links and a prediction, and
    /// [`Builder::plan`] and [`Builder::check`] on this machine report on it.
    pub fn long_running(self) -> Self {
        Self {
            is_long_running: true,
            ..self
        }
    }

    /// How each stage is divided among its ranks. By default what the cluster says, or
    /// [`Split::Experts`] after [`Builder::ranks`] and [`Builder::shares`].
    pub fn split(self, split: Split) -> Self {
        Self {
            split: Some(split),
            ..self
        }
    }

    /// Makes this many pipeline stages, and divides the ranks among them in order.
    pub fn stages(self, stages: usize) -> Self {
        Self {
            stages: Some(stages),
            ..self
        }
    }

    /// Has the start wait for absent ranks without which the model does not fit, instead of failing.
    pub fn wait_for_ranks(self) -> Self {
        Self {
            waiting: Waiting::ForAbsentRanks,
            ..self
        }
    }

    /// Compute threads on this machine, divided among its ranks. By default one per core.
    pub fn threads(mut self, threads: usize) -> Self {
        self.machine.threads = Some(threads);
        self
    }

    /// What the decoder and this machine's ranks compute on. By default [`DeviceChoice::Auto`].
    pub fn device(mut self, device: DeviceChoice) -> Self {
        self.machine.device = device;
        self
    }

    /// Bounds the use of this machine's GPU, the KV cache included. By default what is free.
    pub fn gpu_memory(mut self, bytes: u64) -> Self {
        self.machine.gpu_memory = Some(bytes);
        self
    }

    /// Overrules where the coordinator's own rank computes its experts, for comparisons.
    pub fn experts(self, experts: ExpertsOn) -> Self {
        Self { experts, ..self }
    }

    /// The longest sequence, prompt and answer together. By default the model's own.
    pub fn context(mut self, tokens: usize) -> Self {
        self.limits.context = Some(tokens);
        self
    }

    /// Bounds the KV cache, which grows as it is used.
    pub fn kv_memory(mut self, bytes: u64) -> Self {
        self.limits.kv_memory = Some(bytes);
        self
    }

    /// The most prompt tokens in one step. By default 512, or 2,048 if the coordinator's GPU runs
    /// all attention. It is lowered to fit a GPU's memory.
    pub fn chunk(mut self, tokens: usize) -> Self {
        self.limits.chunk = Some(tokens);
        self
    }

    /// The most requests in one step: up to 128, and by default 64.
    pub fn max_sequences(mut self, sequences: usize) -> Self {
        self.limits.sequences = Some(sequences);
        self
    }

    /// How many more may wait before [`Error::Busy`](crate::Error::Busy). By default 1,024.
    pub fn max_queue(self, requests: usize) -> Self {
        Self {
            queue: requests,
            ..self
        }
    }

    /// How keys and values are stored. [`KvFormat::Q8`] nearly halves the KV cache.
    pub fn kv_format(mut self, format: KvFormat) -> Self {
        self.kv_format = format;
        self
    }

    /// Where drafts for speculative decoding come from. By default [`Speculate::Auto`].
    pub fn speculate(self, speculate: Speculate) -> Self {
        Self { speculate, ..self }
    }

    /// A smaller model with the same vocabulary, named as for [`Builder::model`]. It runs on the
    /// coordinator, and drafts tokens for the model to check.
    pub fn draft_model(self, model: impl Into<String>) -> Self {
        Self {
            draft_model: Some(model.into()),
            ..self
        }
    }

    /// Quantises matrices of floats as they are loaded.
    pub fn quantize(mut self, format: Format) -> Self {
        self.options.quantize = Some(format);
        self
    }

    /// Makes up the weights, to measure a model's speed from its `config.json` alone.
    pub fn random_weights(mut self) -> Self {
        self.options.random_weights = true;
        self
    }

    /// As [`Builder::random_weights`], but some experts are used more than others, as in a real model.
    pub fn skewed_random_weights(mut self) -> Self {
        self.skews_routing = true;
        self.random_weights()
    }

    /// Is called, on Partita's threads, as the download and the first load advance.
    pub fn on_progress(self, report: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self {
            progress: Arc::new(report),
            ..self
        }
    }

    /// Finds the model, starts the ranks and loads them. Dropping the future abandons the start.
    pub async fn start(self) -> Result<Coordinator> {
        super::launch::start(self).await
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Builder").field("machine", &self.machine))
            .field("limits", &self.limits)
            .finish_non_exhaustive()
    }
}
