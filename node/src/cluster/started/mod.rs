//! Ranks that the coordinator starts, directly or through ssh or srun.
//!
//! The rank reads one line, a [`Briefing`], from its standard input and prints one, a [`Ready`]. It
//! ends when that input closes, which the system sees to however the coordinator dies.

mod child;
mod parent;

use std::{ops::RangeInclusive, time::Duration};

pub(super) use parent::Started;
use serde::{Deserialize, Serialize};

use super::RankOptions;

/// From the command to the link: time for ssh to log in, or for a GPU's driver to wake.
const START_TIMEOUT: Duration = Duration::from_secs(60);

/// Marks the [`Ready`] among whatever a login script prints.
const READY: &str = "partita rank is ready: ";

/// Both messages must stay readable by other releases, so that the link can name the versions.
#[derive(Serialize, Deserialize)]
pub(super) struct Briefing {
    /// For this one job.
    pub keys: String,
    pub options: RankOptions,
    pub spin: bool,
    /// Its number among the ranks of its machine.
    #[serde(default)]
    pub neighbour: usize,
    pub interface: Option<String>,
    pub ports: Option<RangeInclusive<u16>>,
}

#[derive(Serialize, Deserialize)]
struct Ready {
    /// Its address, or its machine's name if it listens at every address.
    host: String,
    port: u16,
}

/// What follows the binary. The name is there for whoever looks at the list of processes.
pub(super) fn arguments(name: &str) -> [&str; 3] {
    ["rank", "--started-as", name]
}
