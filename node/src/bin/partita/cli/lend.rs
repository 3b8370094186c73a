//! What `rank` and `join` share: the flags that say what a rank may use, its log, and its end.

use std::{io::IsTerminal, path::PathBuf};

use bytesize::ByteSize;
use clap::Args;
use miette::{IntoDiagnostic, Result};
use partita::{CheckpointChoice, DeviceChoice, Listener, RankOptions};
use tracing_subscriber::EnvFilter;

use super::{signals::StopSignals, size::size};

/// Who comes and goes is all that a rank has to show.
const DEFAULT_LOG: &str = "off,partita=info";

#[derive(Args)]
#[command(next_help_heading = "What it may use")]
pub(super) struct RankFlags {
    /// Compute threads [default: one per core]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// cpu, gpu, gpu:N (see `partita devices`), or auto: a real GPU if there is one
    #[arg(long, default_value_t)]
    device: DeviceChoice,
    /// Use only the cores and memory of this NUMA node
    #[arg(long, value_name = "NODE")]
    numa: Option<usize>,
    /// The most weights and KV cache to hold, such as 20GiB [default: what is free]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory: Option<ByteSize>,
    /// The most GPU memory to use [default: what is free]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    gpu_memory: Option<ByteSize>,
    /// Where to keep weights between runs [default: ~/.cache/partita]
    #[arg(long, value_name = "FOLDER")]
    cache: Option<PathBuf>,
    /// The most to keep there; 0 keeps nothing [default: 64GiB]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    cache_size: Option<ByteSize>,
    /// This machine's own copy of the model, or off
    /// [default: auto: in the Hugging Face cache, or at the coordinator's path]
    #[arg(long, value_name = "PATH")]
    checkpoint: Option<CheckpointChoice>,
}

impl RankFlags {
    pub(super) fn options(self) -> RankOptions {
        let mut options = RankOptions::default();
        (options.device, options.threads) = (Some(self.device), self.threads);
        (options.numa, options.checkpoint) = (self.numa, self.checkpoint);
        options.memory = self.memory.map(|size| size.0);
        options.gpu_memory = self.gpu_memory.map(|size| size.0);
        (options.cache, options.cache_size) = (self.cache, self.cache_size.map(|size| size.0));
        options
    }
}

/// A started rank's lines are not `timed`: they begin with their level, for the coordinator to relay.
pub(super) fn install_log(timed: bool) {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| DEFAULT_LOG.into());
    let log = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false);
    let log = log
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal());
    if timed {
        log.init()
    } else {
        log.without_time().init()
    }
}

/// At a signal the rank hands over its work and stops, and at a second one it stops at once.
pub(super) async fn until_stopped(rank: Listener, mut signals: StopSignals) -> Result<()> {
    tokio::select! {
        refusal = rank.refusal() => return Err(refusal).into_diagnostic(),
        () = signals.next() => {}
    }
    tokio::select! {
        () = rank.hand_over() => {}
        () = signals.next() => {}
    }
    rank.stop().await;
    Ok(())
}
