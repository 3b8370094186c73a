//! What a coordinator remembers: its keys, the machines that have joined, and its invitations.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use partita_transport::Keys;
use serde::{Deserialize, Serialize};

use super::{
    Code,
    store::{self, Lock},
};
use crate::{
    Error, Result,
    limits::MAX_RANKS,
    protocol::{JoinAnswer, JoinRequest, Secret},
};

/// Older invitations are forgotten, and then count as wrong.
const MAX_INVITATIONS: usize = 64;

/// A code names so many addresses. mDNS finds any other.
const MAX_ADDRESSES: usize = 3;

const MAX_NAME_CHARACTERS: usize = 64;

/// The machines that have joined the jobs of one user on this machine. It is a file, so that a
/// running job follows what another process does to it.
#[derive(Clone, Debug)]
pub struct JoinedMachines {
    folder: PathBuf,
}

/// Lets any number of machines join until it expires, or the job ends.
#[derive(Clone)]
#[non_exhaustive]
pub struct Invitation {
    /// For `partita join` or [`JoinOptions::code`](crate::JoinOptions::code). Keep it out of logs.
    pub code: String,
    /// How long it lasts.
    pub lifetime: Duration,
}

impl Invitation {
    /// That of [`Builder::invite`](crate::Builder::invite).
    pub const DEFAULT_LIFETIME: Duration = Duration::from_secs(3600);
}

impl fmt::Debug for Invitation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Invitation(..)")
    }
}

/// The file's content.
#[derive(Serialize, Deserialize)]
pub(super) struct Known {
    keys: String,
    /// Where the last job listened. Machines look there first.
    pub socket: Option<SocketAddr>,
    pub machines: Vec<Machine>,
    invitations: Vec<Invited>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Machine {
    pub name: String,
    /// Of its secret.
    pub hash: String,
    pub share: Option<f64>,
}

#[derive(Serialize, Deserialize)]
struct Invited {
    hash: String,
    /// In seconds since 1970.
    expires: f64,
}

impl JoinedMachines {
    /// Those kept in `folder`, or else in `~/.config/partita`.
    pub fn new(folder: Option<&Path>) -> Result<Self> {
        store::folder(folder).map(|folder| Self { folder })
    }

    /// Their names, in the order in which they first joined.
    pub fn names(&self) -> Result<Vec<String>> {
        Ok(self.machines()?.into_iter().map(|it| it.name).collect())
    }

    /// A new invitation to the job that is taking in machines now. It blocks for a moment.
    pub fn invite(&self, lifetime: Duration) -> Result<Invitation> {
        if self.claim()?.is_some() {
            return Err(Error::Settings(
                "no job on this machine lets others join: start one with --invite".into(),
            ));
        }
        self.add_invitation(lifetime)
    }

    /// Shuts a machine out, within a second if a job is running. Open invitations expire, since it
    /// may know them. It blocks for a moment.
    pub fn revoke(&self, name: &str) -> Result<()> {
        let names = self.names()?;
        if !names.iter().any(|known| known == name) {
            let others = match names.is_empty() {
                true => "none has".into(),
                false => format!("these have: {}", names.join(", ")),
            };
            let problem = format!("no machine has joined as `{name}`; {others}");
            return Err(Error::Settings(problem));
        }
        self.edit(|known| {
            known.machines.retain(|machine| machine.name != name);
            known.invitations.iter_mut().for_each(|it| it.expires = 0.0);
            Ok(())
        })
    }

    pub(super) fn add_invitation(&self, lifetime: Duration) -> Result<Invitation> {
        self.edit(|known| {
            let socket = known.socket.ok_or(Error::Stopped)?;
            let code = Code {
                coordinator: known.keys()?.fingerprint(),
                invitation: Secret::random(),
                port: socket.port(),
                addresses: addresses(socket.ip()),
            };
            let invited = Invited {
                hash: code.invitation.hash().to_string(),
                expires: now() + lifetime.as_secs_f64(),
            };
            known.invitations.insert(0, invited);
            known.invitations.truncate(MAX_INVITATIONS);
            let code = code.reveal();
            Ok(Invitation { code, lifetime })
        })
    }

    fn path(&self) -> PathBuf {
        self.folder.join("coordinator.json")
    }

    /// The right to take in machines, unless another job has it.
    pub(super) fn claim(&self) -> Result<Option<Lock>> {
        Lock::try_new(&self.folder.join("coordinator.listening"))
    }

    pub(super) fn machines(&self) -> Result<Vec<Machine>> {
        let known: Option<Known> = store::read(&self.path())?;
        Ok(known.map(|known| known.machines).unwrap_or_default())
    }

    /// Has `change` work on the file's content, which is made if need be, and saves any difference.
    pub(super) fn edit<T>(&self, change: impl FnOnce(&mut Known) -> Result<T>) -> Result<T> {
        let _editing = Lock::wait_for(&self.folder.join("coordinator.lock"))?;
        let found: Option<Known> = store::read(&self.path())?;
        let before = serde_json::json!(found);
        let mut known = found.map_or_else(Known::new, Ok)?;
        let outcome = change(&mut known)?;
        if serde_json::json!(known) != before {
            store::write(&self.path(), &known)?;
        }
        Ok(outcome)
    }
}

impl Known {
    fn new() -> Result<Self> {
        Ok(Self {
            keys: Keys::generate()?.to_pem().into(),
            socket: None,
            machines: Vec::new(),
            invitations: Vec::new(),
        })
    }

    pub(super) fn keys(&self) -> Result<Keys> {
        Ok(Keys::from_pem(&self.keys)?)
    }

    /// Takes note of a new job, which honours no invitation of an earlier one.
    pub(super) fn begin_job(&mut self, socket: SocketAddr) {
        self.socket = Some(socket);
        self.invitations.clear();
    }

    /// The machine that `request` is from, which is added if it is invited and then gets a name that
    /// is not `taken`. Or else what it is to be told.
    pub(super) fn admit(
        &mut self,
        request: &JoinRequest,
        taken: &[String],
    ) -> Result<Machine, JoinAnswer> {
        let refuse = |cause: &str| Err(JoinAnswer::Refused(cause.into()));
        if request
            .share
            .is_some_and(|share| !(0.0..=1e12).contains(&share))
        {
            return refuse("a share is a number from 0 to 1e12");
        }
        let hash = request.secret.hash().to_string();
        if let Some(machine) = self.machines.iter_mut().find(|it| it.hash == hash) {
            machine.share = request.share;
            return Ok(machine.clone());
        }
        let shown = request
            .invitation
            .ok_or(JoinAnswer::Unknown)?
            .hash()
            .to_string();
        match self.invitations.iter().find(|it| it.hash == shown) {
            None => refuse(
                "the code is wrong, or has expired with an earlier job; `partita invite` prints a new one there",
            ),
            Some(it) if it.expires <= now() => {
                refuse("the code has expired; `partita invite` prints a new one there")
            }
            Some(_) if self.machines.len() + taken.len() >= MAX_RANKS => {
                refuse("the cluster is full")
            }
            Some(_) => {
                let machine = Machine {
                    name: self.free_name(&request.name, taken),
                    hash,
                    share: request.share,
                };
                Ok(self.machines.push_mut(machine).clone())
            }
        }
    }

    /// `wanted` as one short line, with a number after it if another rank has that name.
    fn free_name(&self, wanted: &str, taken: &[String]) -> String {
        let printable = wanted.chars().filter(|c| !c.is_control());
        let short = String::from_iter(printable.take(MAX_NAME_CHARACTERS));
        let stem = Some(short.trim())
            .filter(|it| !it.is_empty())
            .unwrap_or("machine");
        let is_taken =
            |name: &String| taken.contains(name) || self.machines.iter().any(|it| it.name == *name);
        let numbered = (2..).map(|number| format!("{stem}-{number}"));
        let mut names = [stem.to_owned()].into_iter().chain(numbered);
        names.find(|name| !is_taken(name)).unwrap_or_default()
    }
}

fn now() -> f64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .map_or(0.0, |time| time.as_secs_f64())
}

/// Where other machines may find a socket that is bound to `ip`.
fn addresses(ip: IpAddr) -> Vec<IpAddr> {
    if !ip.is_unspecified() {
        return vec![ip];
    }
    let mut interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    // An IPv6 address of one link means nothing without the interface, which the other machine names.
    let needs_scope = |it: &if_addrs::Interface| it.ip().is_ipv6() && it.is_link_local();
    interfaces.retain(|it| !it.is_loopback() && !needs_scope(it));
    interfaces.retain(|it| ip.is_ipv6() || it.ip().is_ipv4());
    interfaces.sort_by_key(|it| (it.ip().is_ipv6(), !it.is_oper_up()));
    let mut found = Vec::from_iter(interfaces.iter().map(|it| it.ip()).take(MAX_ADDRESSES));
    if found.is_empty() {
        found.push(Ipv4Addr::LOCALHOST.into());
    }
    found
}
