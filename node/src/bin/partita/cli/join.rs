//! `partita join`, and `invite` and `revoke` on the coordinator's machine.

use std::{num::NonZero, time::Duration};

use clap::Args;
use miette::{IntoDiagnostic, Result};
use partita::{Invitation, JoinOptions, JoinedMachines};

use super::{
    lend::{self, RankFlags},
    output,
    signals::StopSignals,
    terminal,
};

#[derive(Args)]
pub(super) struct Join {
    /// From the line that --invite printed [default: the cluster that was joined last]
    #[arg(env = "PARTITA_JOIN_CODE", hide_env_values = true)]
    code: Option<String>,
    /// What the cluster is to call this machine, the first time [default: its host name]
    #[arg(long)]
    name: Option<String>,
    /// Its part of the weights, where 1 is an average rank's [default: by measured speed]
    #[arg(long)]
    share: Option<f64>,
    #[command(flatten)]
    flags: RankFlags,
}

impl Join {
    pub(super) async fn execute(self) -> Result<()> {
        let signals = StopSignals::new().into_diagnostic()?;
        let mut cluster = JoinOptions::default();
        cluster.code = self.code.filter(|code| !code.trim().is_empty());
        (cluster.name, cluster.share) = (self.name, self.share);
        let rank = self.flags.options().join(cluster).await.into_diagnostic()?;
        lend::until_stopped(rank, signals).await
    }
}

#[derive(Args)]
pub(super) struct Invite {
    /// How long the code lasts
    #[arg(long, value_name = "N", default_value = "3600")]
    seconds: NonZero<u32>,
}

impl Invite {
    pub(super) fn execute(self) -> Result<()> {
        let lifetime = Duration::from_secs(self.seconds.get().into());
        let invitation = JoinedMachines::new(None).and_then(|machines| machines.invite(lifetime));
        show(&invitation.into_diagnostic()?, Shown::AsResult)
    }
}

/// Where the line of an invitation goes.
#[derive(Clone, Copy)]
pub(super) enum Shown {
    AsResult,
    /// On standard error, for a command whose output is for another program.
    Aside,
}

pub(super) fn show(invitation: &Invitation, shown: Shown) -> Result<()> {
    let minutes = invitation.lifetime.as_secs().div_ceil(60);
    terminal::say(&format!(
        "To add a machine, run this line there within {minutes} min:"
    ));
    let line = format!("partita join {}", invitation.code);
    match shown {
        Shown::AsResult => return output::line(&line),
        Shown::Aside => terminal::say(&line),
    }
    Ok(())
}

#[derive(Args)]
pub(super) struct Revoke {
    /// The machine's name, as `partita status` shows it
    #[arg(allow_hyphen_values = true)]
    name: String,
}

impl Revoke {
    pub(super) fn execute(self) -> Result<()> {
        let machines = JoinedMachines::new(None).into_diagnostic()?;
        machines.revoke(&self.name).into_diagnostic()?;
        output::line(&format!("revoked {}, and every open invitation", self.name))
    }
}
