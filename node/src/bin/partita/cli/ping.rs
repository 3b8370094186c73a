//! `partita ping`

use std::path::PathBuf;

use clap::Args;
use miette::{IntoDiagnostic, Result, WrapErr};

use super::output;

#[derive(Args)]
pub(super) struct Ping {
    /// Where the rank listens
    #[arg(default_value = "localhost:7400")]
    address: String,
    /// The keys from `partita init` [default: ~/.config/partita/keys.pem]
    #[arg(long, value_name = "FILE")]
    keys: Option<PathBuf>,
}

impl Ping {
    pub(super) async fn execute(self) -> Result<()> {
        let Self { address, keys } = self;
        let answer = partita::ping(&address, keys.as_deref()).await;
        (answer.into_diagnostic())
            .wrap_err_with(|| format!("the rank at {address} is not usable"))?;
        output::line(&format!("{address} answers"))
    }
}
