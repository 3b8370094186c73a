//! The flags of every command that loads a model.

use bytesize::ByteSize;
use clap::Args;
use miette::{IntoDiagnostic, Result};
use partita::{Builder, Coordinator, DeviceChoice, Format};

use super::terminal;

#[derive(Args, Clone)]
#[command(next_help_heading = "Model and machines")]
pub(super) struct Load {
    /// A Hugging Face name (owner/repo or owner/repo:Q4_K_M), a checkpoint folder or a .gguf file
    /// [default: ibm-granite/granite-3.1-1b-a400m-instruct]
    #[arg(long, short)]
    model: Option<String>,
    /// Ranks on this machine: the coordinator's own, and the others over QUIC on loopback
    #[arg(long, value_name = "N", default_value_t = 1)]
    ranks: usize,
    /// The ranks' shares instead of equal ones, such as 1,2.5; one rank for each
    #[arg(long, value_delimiter = ',', conflicts_with = "ranks")]
    shares: Vec<f64>,
    /// Compute threads on this machine, divided among its ranks [default: one per core]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// cpu, gpu, gpu:N (see `partita devices`), or auto: a real GPU if there is one
    #[arg(long, default_value_t)]
    device: DeviceChoice,
    /// The most GPU memory to use, the KV cache included [default: what is free]
    #[arg(long, value_name = "SIZE")]
    gpu_memory: Option<ByteSize>,
    /// The longest sequence, in tokens [default: the model's own]
    #[arg(long, value_name = "N")]
    context: Option<usize>,
    /// The most that the KV cache may grow to, such as 2GiB
    #[arg(long, value_name = "SIZE")]
    kv_memory: Option<ByteSize>,
    /// The most prompt tokens in one step [default: 512]
    #[arg(long, value_name = "N")]
    chunk: Option<usize>,
    /// Quantise a safetensors checkpoint while loading it: q8_0, q4_0 or q4_k
    #[arg(long, value_name = "FORMAT")]
    quantize: Option<Format>,
}

impl Load {
    pub(super) fn builder(&self) -> Result<Builder> {
        fn with<T>(builder: Builder, value: Option<T>, set: fn(Builder, T) -> Builder) -> Builder {
            value.into_iter().fold(builder, set)
        }
        let mut builder = Coordinator::builder().ranks(self.ranks).device(self.device);
        builder = with(builder, self.model.clone(), Builder::model);
        builder =
            with(builder, Some(self.shares.clone()).filter(|s| !s.is_empty()), Builder::shares);
        builder = with(builder, self.threads, Builder::threads);
        builder = with(builder, self.gpu_memory.map(|size| size.0), Builder::gpu_memory);
        builder = with(builder, self.context, Builder::context);
        builder = with(builder, self.kv_memory.map(|size| size.0), Builder::kv_memory);
        builder = with(builder, self.chunk, Builder::chunk);
        Ok(with(builder, self.quantize, Builder::quantize))
    }
}

/// Starts a coordinator under a progress bar.
pub(super) async fn start(builder: Builder) -> Result<Coordinator> {
    let bar = terminal::bar("{binary_bytes}/{binary_total_bytes} {binary_bytes_per_sec}");
    let shown = bar.clone();
    let started =
        builder.on_progress(move |progress| terminal::show(&shown, progress)).start().await;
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
