//! `partita rank`

use std::{io::IsTerminal, path::PathBuf};

use bytesize::ByteSize;
use clap::Args;
use miette::{IntoDiagnostic, Result};
use partita::{DeviceChoice, Listener, RankOptions};
use tracing_subscriber::EnvFilter;

use super::output;

/// Who comes and goes is all that a rank has to show.
const DEFAULT_LOG: &str = "off,partita=info";

#[derive(Args)]
pub(super) struct Rank {
    /// The UDP address to wait at, such as 0.0.0.0:7400 or [::]:7400
    #[arg(long, value_name = "ADDRESS", required_unless_present = "started_as")]
    listen: Option<String>,
    /// The keys from `partita init` [default: ~/.config/partita/keys.pem]
    #[arg(long, value_name = "FILE")]
    keys: Option<PathBuf>,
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
    #[arg(long, value_name = "SIZE")]
    memory: Option<ByteSize>,
    /// The most GPU memory to use [default: what is free]
    #[arg(long, value_name = "SIZE")]
    gpu_memory: Option<ByteSize>,
    /// Where to keep weights between runs [default: ~/.cache/partita]
    #[arg(long, value_name = "FOLDER")]
    cache: Option<PathBuf>,
    /// The most to keep there; 0 keeps nothing [default: 64GiB]
    #[arg(long, value_name = "SIZE")]
    cache_size: Option<ByteSize>,
    /// Print the address as JSON
    #[arg(long)]
    json: bool,
    /// Take orders from the coordinator that started this process
    #[arg(long, hide = true, exclusive = true, allow_hyphen_values = true)]
    started_as: Option<String>,
}

impl Rank {
    pub(super) fn install_log(&self) {
        let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| DEFAULT_LOG.into());
        let log = tracing_subscriber::fmt()
            .with_env_filter(filter)
            .with_target(false);
        let log = log
            .with_writer(std::io::stderr)
            .with_ansi(std::io::stderr().is_terminal());
        // A started rank's lines begin with their level, for the coordinator to relay them by.
        if self.started_as.is_some() {
            log.without_time().init()
        } else {
            log.init()
        }
    }

    pub(super) async fn execute(self) -> Result<()> {
        let Some(address) = &self.listen else {
            return Listener::serve_parent().await.into_diagnostic();
        };
        let mut options = RankOptions::default();
        (options.device, options.threads) = (Some(self.device), self.threads);
        options.numa = self.numa;
        options.memory = self.memory.map(|size| size.0);
        options.gpu_memory = self.gpu_memory.map(|size| size.0);
        (options.cache, options.cache_size) = (self.cache, self.cache_size.map(|size| size.0));
        let listener = options
            .listen(address, self.keys.as_deref())
            .await
            .into_diagnostic()?;
        match (self.json, listener.address()) {
            (true, address) => output::json(&serde_json::json!({ "address": address }))?,
            (false, address) => output::line(&format!("listening on {address}"))?,
        }
        interruption().await.into_diagnostic()?;
        listener.stop().await;
        Ok(())
    }
}

async fn interruption() -> std::io::Result<()> {
    #[cfg(unix)]
    {
        use tokio::signal::unix::{SignalKind, signal};
        let mut terminate = signal(SignalKind::terminate())?;
        tokio::select! {
            interrupted = tokio::signal::ctrl_c() => interrupted,
            _ = terminate.recv() => Ok(()),
        }
    }
    #[cfg(not(unix))]
    tokio::signal::ctrl_c().await
}
