//! The flags of every command that loads a model.

use std::path::{Path, PathBuf};

use bytesize::ByteSize;
use clap::Args;
use miette::{IntoDiagnostic, LabeledSpan, MietteDiagnostic, NamedSource, Report, Result};
use partita::{
    Builder, Cluster, ClusterFileError, Coordinator, DeviceChoice, ExpertsOn, Format,
    JoinedMachines, KvFormat, Progress, Speculate, Split,
};

use super::{
    join::{self, Shown},
    size::size,
    terminal,
};

#[derive(Args, Clone)]
#[command(next_help_heading = "Model and machines")]
pub(super) struct Load {
    /// A Hugging Face name (owner/repo or owner/repo:Q4_K_M), a checkpoint folder or a .gguf file
    /// [default: ibm-granite/granite-3.1-1b-a400m-instruct]
    #[arg(long, short)]
    model: Option<String>,
    /// Ranks on this machine: the coordinator's own, and the others over QUIC on loopback
    /// [default: 1, or one for each GPU]
    #[arg(long, value_name = "N")]
    ranks: Option<usize>,
    /// The ranks' shares instead of equal ones, such as 1,2.5; one rank for each
    #[arg(long, value_delimiter = ',', conflicts_with = "ranks")]
    shares: Vec<f64>,
    /// The ranks of a cluster file instead; they are started and stopped as it says
    #[arg(long, value_name = "FILE", conflicts_with_all = ["ranks", "shares"])]
    cluster: Option<PathBuf>,
    /// How a stage is divided among its ranks: auto, layers, experts or tensor
    /// [default: auto, or experts with --ranks or --shares]
    #[arg(long)]
    split: Option<Split>,
    /// Make N pipeline stages, and divide the ranks among them in order
    #[arg(long, value_name = "N")]
    stages: Option<usize>,
    /// Compute threads on this machine, divided among its ranks [default: one per core]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// cpu, gpu, gpu:N (see `partita devices`), or auto: a real GPU if there is one [default: auto]
    #[arg(long)]
    device: Option<DeviceChoice>,
    /// The most GPU memory to use, the KV cache included [default: what is free]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    gpu_memory: Option<ByteSize>,
    /// Overrule where experts run beside a GPU: cpu keeps all in RAM, gpu streams those that do not fit
    /// [default: auto]
    #[arg(long, value_name = "WHERE", value_parser = experts_on)]
    experts: Option<ExpertsOn>,
    /// The longest sequence, in tokens [default: the model's own]
    #[arg(long, value_name = "N")]
    context: Option<usize>,
    /// The most that the KV cache may grow to, such as 2GiB
    #[arg(long, value_name = "SIZE", value_parser = size)]
    kv_memory: Option<ByteSize>,
    /// How keys and values are stored: f16, or q8 in about half the memory [default: f16]
    #[arg(long, value_name = "FORMAT")]
    kv_format: Option<KvFormat>,
    /// The most prompt tokens in one step [default: 512, or from 2048 on this machine's GPUs]
    #[arg(long, value_name = "N")]
    chunk: Option<usize>,
    /// Quantise matrices of floats while loading them: q8_0, q4_0 or q4_k
    #[arg(long, value_name = "FORMAT")]
    quantize: Option<Format>,
    /// Where guesses come from, of which one step checks several: auto, off, ngram, mtp or draft
    /// [default: auto]
    #[arg(long, value_name = "SOURCE")]
    speculate: Option<Speculate>,
    /// A smaller model with the same vocabulary, to guess tokens; named as for --model
    #[arg(long, value_name = "MODEL")]
    draft_model: Option<String>,
    /// Let other machines join, and print the line that they are to run
    #[arg(long)]
    invite: bool,
}

impl Load {
    #[cfg(feature = "server")]
    pub(super) fn with_cluster(self, path: PathBuf) -> Self {
        Self {
            cluster: Some(path),
            ..self
        }
    }

    /// Reads a cluster file, whose ranks on this machine are to run this very program.
    pub(super) fn cluster_file(path: impl AsRef<Path>) -> Result<Cluster> {
        let mut cluster = Cluster::from_file(path).map_err(point_at_line)?;
        cluster.program = std::env::current_exe().unwrap_or(cluster.program);
        Ok(cluster)
    }

    /// The cluster file as it is now, if there is one.
    pub(super) fn cluster(&self) -> Result<Option<Cluster>> {
        self.cluster.as_ref().map(Self::cluster_file).transpose()
    }

    pub(super) fn builder(&self) -> Result<Builder> {
        self.builder_inviting(Shown::Aside)
    }

    /// For a command that runs until it is stopped, and whose output is for people.
    pub(super) fn long_running_builder(&self) -> Result<Builder> {
        Ok(self.builder_inviting(Shown::AsResult)?.long_running())
    }

    fn builder_inviting(&self, shown: Shown) -> Result<Builder> {
        fn with<T>(builder: Builder, value: Option<T>, set: fn(Builder, T) -> Builder) -> Builder {
            value.into_iter().fold(builder, set)
        }
        let (mut builder, cluster) = (Coordinator::builder(), self.cluster()?);
        if self.invite || cluster.as_ref().is_some_and(|it| it.load.invite) {
            builder = builder.invite(move |invitation| drop(join::show(invitation, shown)));
        }
        builder = with(
            builder,
            JoinedMachines::new(None).ok(),
            Builder::joined_machines,
        );
        builder = with(builder, self.ranks, Builder::ranks);
        builder = with(builder, self.split, Builder::split);
        builder = with(builder, self.stages, Builder::stages);
        builder = with(builder, cluster, Builder::cluster);
        builder = with(builder, self.model.clone(), Builder::model);
        builder = with(
            builder,
            Some(self.shares.clone()).filter(|s| !s.is_empty()),
            Builder::shares,
        );
        builder = with(builder, self.device, Builder::device);
        builder = with(builder, self.experts, Builder::experts);
        builder = with(builder, self.threads, Builder::threads);
        builder = with(
            builder,
            self.gpu_memory.map(|size| size.0),
            Builder::gpu_memory,
        );
        builder = with(builder, self.context, Builder::context);
        builder = with(
            builder,
            self.kv_memory.map(|size| size.0),
            Builder::kv_memory,
        );
        builder = with(builder, self.kv_format, Builder::kv_format);
        builder = with(builder, self.chunk, Builder::chunk);
        builder = with(builder, self.speculate, Builder::speculate);
        builder = with(builder, self.draft_model.clone(), Builder::draft_model);
        Ok(with(builder, self.quantize, Builder::quantize))
    }
}

fn experts_on(name: &str) -> Result<ExpertsOn, &'static str> {
    match name.trim().to_lowercase().as_str() {
        "auto" => Ok(ExpertsOn::Auto),
        "cpu" => Ok(ExpertsOn::Cpu),
        "gpu" => Ok(ExpertsOn::Gpu),
        _ => Err("use auto, cpu or gpu"),
    }
}

fn point_at_line(error: ClusterFileError) -> Report {
    let Some(span) = error.span() else {
        return Report::msg(error);
    };
    let mut diagnostic = MietteDiagnostic::new(error.problem());
    diagnostic.help = error.help().map(String::from);
    let source = NamedSource::new(error.path().display().to_string(), error.text().to_owned());
    Report::new(diagnostic.with_label(LabeledSpan::at(span, "here"))).with_source_code(source)
}

/// Starts a coordinator under a progress bar.
pub(super) async fn start(builder: Builder) -> Result<Coordinator> {
    start_watched(builder, |_| {}).await
}

/// As [`start`], and tells `watch` what the bar shows.
pub(super) async fn start_watched(
    builder: Builder,
    watch: impl Fn(Progress) + Send + Sync + 'static,
) -> Result<Coordinator> {
    let bar = terminal::bar("{binary_bytes}/{binary_total_bytes} {binary_bytes_per_sec}");
    let shown = bar.clone();
    let started = builder
        .on_progress(move |progress| {
            watch(progress);
            terminal::show(&shown, progress);
        })
        .start()
        .await;
    bar.finish_and_clear();
    started.into_diagnostic()
}

/// Runs `job` on a coordinator, and stops the ranks however it ends.
pub(super) async fn with_coordinator<T>(
    builder: Builder,
    job: impl AsyncFnOnce(&Coordinator) -> Result<T>,
) -> Result<T> {
    let coordinator = start(builder).await?;
    let outcome = job(&coordinator).await;
    coordinator.shutdown().await;
    outcome
}
