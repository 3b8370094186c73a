//! `partita rank`

use std::path::PathBuf;

use clap::Args;
use miette::{IntoDiagnostic, Result};
use partita::Listener;

use super::{
    lend::{self, RankFlags},
    output,
    signals::StopSignals,
};

#[derive(Args)]
pub(super) struct Rank {
    /// The UDP address to wait at, such as 0.0.0.0:7400 or [::]:7400
    #[arg(long, value_name = "ADDRESS", required_unless_present = "started_as")]
    listen: Option<String>,
    /// The keys from `partita init` [default: ~/.config/partita/keys.pem]
    #[arg(long, value_name = "FILE")]
    keys: Option<PathBuf>,
    /// Print the address as JSON
    #[arg(long)]
    json: bool,
    /// Take orders from the coordinator that started this process
    #[arg(long, hide = true, exclusive = true, allow_hyphen_values = true)]
    started_as: Option<String>,
    #[command(flatten)]
    flags: RankFlags,
}

impl Rank {
    pub(super) fn install_log(&self) {
        lend::install_log(self.started_as.is_none());
    }

    pub(super) async fn execute(self) -> Result<()> {
        let signals = StopSignals::new().into_diagnostic()?;
        let Some(address) = &self.listen else {
            return serve_parent(signals).await;
        };
        let options = self.flags.options();
        let listener = options
            .listen(address, self.keys.as_deref())
            .await
            .into_diagnostic()?;
        match (self.json, listener.address()) {
            (true, address) => output::json(&serde_json::json!({ "address": address }))?,
            (false, address) => output::line(&format!("listening on {address}"))?,
        }
        lend::until_stopped(listener, signals).await
    }
}

async fn serve_parent(mut signals: StopSignals) -> Result<()> {
    let first = tokio::sync::Notify::new();
    let twice = async {
        signals.next().await;
        first.notify_one();
        signals.next().await;
    };
    tokio::select! {
        served = Listener::serve_parent_until(first.notified()) => served.into_diagnostic(),
        () = twice => Ok(()),
    }
}
