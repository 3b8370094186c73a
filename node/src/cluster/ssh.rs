//! The command line that starts a rank through the system's ssh.

use std::{ffi::OsString, path::Path, str::FromStr};

use super::{RankSpec, folders, network::Address, started};
use crate::{Error, Result};

/// Nobody is there to answer a prompt, and a dead host must not be waited for.
const OPTIONS: [&str; 4] = [
    "-oBatchMode=yes",
    "-oConnectTimeout=10",
    "-oServerAliveInterval=5",
    "-oRemoteCommand=none",
];

/// `[user@]host[:port]`, in which nothing can be taken for an option or by a shell.
pub(super) struct Destination {
    user: Option<String>,
    pub address: Address,
}

impl FromStr for Destination {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let refusal = || format!("`{text}` is not a host such as tower, me@tower or me@tower:2222");
        let bare = text.trim().trim_start_matches("ssh://");
        let (user, host) = bare
            .rsplit_once('@')
            .map_or((None, bare), |(u, host)| (Some(u), host));
        let plain = |c: char| c.is_alphanumeric() || "._-@".contains(c);
        if user.is_some_and(|u| u.is_empty() || u.starts_with('-') || !u.chars().all(plain)) {
            return Err(refusal());
        }
        Ok(Self {
            user: user.map(String::from),
            address: host.parse().map_err(|_| refusal())?,
        })
    }
}

impl Destination {
    pub(super) fn command(&self, rank: &RankSpec) -> Result<Vec<OsString>> {
        let mut words: Vec<OsString> = ["ssh", "-T"]
            .iter()
            .chain(&OPTIONS)
            .map(Into::into)
            .collect();
        let mut option = |flag: &str, value: Option<OsString>| {
            words.extend(value.into_iter().flat_map(|value| [flag.into(), value]));
        };
        option(
            "-F",
            rank.ssh_config
                .as_deref()
                .map(|path| folders::expand(path).into()),
        );
        option("-l", self.user.as_ref().map(Into::into));
        option("-p", self.address.port.map(|port| port.to_string().into()));
        words.extend([
            "--".into(),
            (&self.address.host).into(),
            remote_line(rank)?.into(),
        ]);
        Ok(words)
    }
}

/// For the shell at the other end, which is left nothing to expand but a leading `~`.
fn remote_line(rank: &RankSpec) -> Result<String> {
    let binary = rank
        .binary
        .as_deref()
        .unwrap_or(Path::new("partita"))
        .to_string_lossy();
    let (home, binary) = binary
        .strip_prefix("~/")
        .map_or(("", &*binary), |rest| ("~/", rest));
    let words = [binary].into_iter().chain(started::arguments(&rank.name));
    let line = shlex::try_join(words).map_err(|cause| Error::Settings(cause.to_string()))?;
    Ok(format!("exec {home}{line}"))
}
