//! The joining machine's side: what it remembers, and how it calls its coordinator.

use std::{
    fmt, fs,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    path::{Path, PathBuf},
    time::Duration,
};

use futures::{StreamExt, future::BoxFuture, stream::FuturesUnordered};
use partita_transport::{Endpoint, Fingerprint, Keys, Link};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep_until, timeout};

use super::{
    Code,
    discovery::Search,
    store::{self, Lock},
};
use crate::{
    Error, Listener, RankOptions, Result, TransportError,
    cluster::network::bind,
    limits::{MAX_RANKS, MAX_TIMEOUT},
    protocol::{JoinAnswer, JoinRequest, Secret, version},
    worker::Caller,
};

/// One try of all addresses. QUIC repeats its first packet several times within it.
const ROUND: Duration = Duration::from_millis(1500);

/// A machine that has not joined yet gives up after so many rounds.
const FIRST_ROUNDS: usize = 5;

/// mDNS asks ever more rarely, so it begins afresh after so many rounds.
const ROUNDS_PER_SEARCH: usize = 20;

/// The least time between two links.
const LINK_INTERVAL: Duration = Duration::from_millis(250);

const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

/// The addresses that are remembered, and those that are taken from mDNS.
const MAX_ADDRESSES: usize = 8;

/// Which cluster a machine joins, and as what.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct JoinOptions {
    /// From an [`Invitation`](crate::Invitation). Without it, the cluster that was joined last.
    pub code: Option<String>,
    /// Its name in logs and reports, the first time. By default the host's.
    pub name: Option<String>,
    /// Its part of the weights, where 1 is an average rank's. By default it follows measured speed.
    pub share: Option<f64>,
    /// Where it remembers the cluster. By default `~/.config/partita`.
    pub folder: Option<PathBuf>,
}

impl fmt::Debug for JoinOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("JoinOptions").field("name", &self.name)).finish_non_exhaustive()
    }
}

impl RankOptions {
    /// Starts a rank that goes to its coordinator, and back there whenever their link ends, until
    /// it meets a [refusal](Listener::refusal).
    pub async fn join(&self, options: JoinOptions) -> Result<Listener> {
        let joiner = Joiner::new(options)?;
        let ip = joiner
            .is_on_loopback()
            .then_some(Ipv4Addr::LOCALHOST.into());
        let (keys, socket) = (joiner.keys.clone(), move || bind(ip, 0..=0));
        Listener::start(self.setup(true), keys, socket, Some(Box::new(joiner))).await
    }
}

/// The content of a machine's file.
#[derive(Serialize, Deserialize)]
struct Membership {
    /// The fingerprint of the coordinator's keys.
    coordinator: [u8; 16],
    secret: Secret,
    /// The one that answered last is the first.
    addresses: Vec<SocketAddr>,
}

/// A file in the folder `joined`. There are several if one home has several ranks at once.
struct Place {
    path: PathBuf,
    known: Option<Membership>,
    _lock: Lock,
}

impl Place {
    /// The first that no other process has and that is for `coordinator`, or for any if that is
    /// `None`. Or else the first that no other process has.
    fn find(folder: &Path, coordinator: Option<Fingerprint>) -> Result<Self> {
        let mut first_free = None;
        for number in 1..=MAX_RANKS {
            let path = folder.join(format!("{number}.json"));
            let lock_path = path.with_extension("lock");
            if first_free.is_some() && !path.exists() && !lock_path.exists() {
                break;
            }
            let Some(_lock) = Lock::try_new(&lock_path)? else {
                continue;
            };
            let known: Option<Membership> = store::read(&path)?;
            let suits = |it: &Membership| coordinator.is_none_or(|own| own.0 == it.coordinator);
            match known.filter(suits) {
                None => drop(first_free.get_or_insert(Self {
                    path,
                    known: None,
                    _lock,
                })),
                known => return Ok(Self { path, known, _lock }),
            }
        }
        first_free.ok_or_else(|| Error::Settings(format!("{MAX_RANKS} ranks are running already")))
    }
}

struct Joiner {
    place: Place,
    membership: Membership,
    /// Whether the coordinator has ever taken this machine in.
    is_member: bool,
    invitation: Option<Secret>,
    name: String,
    share: Option<f64>,
    /// For the job's other ranks.
    keys: Keys,
    next_link: Instant,
}

impl Caller for Joiner {
    fn call(&mut self) -> BoxFuture<'_, Result<Link>> {
        Box::pin(self.keep_trying())
    }
}

impl Joiner {
    fn new(options: JoinOptions) -> Result<Self> {
        let code: Option<Code> = options.code.as_deref().map(str::parse).transpose()?;
        let folder = store::folder(options.folder.as_deref())?.join("joined");
        let mut place = Place::find(&folder, code.as_ref().map(|code| code.coordinator))?;
        let is_member = place.known.is_some();
        let mut membership = match (place.known.take(), &code) {
            (Some(known), _) => known,
            (None, Some(code)) => Membership {
                coordinator: code.coordinator.0,
                secret: Secret::random(),
                addresses: Vec::new(),
            },
            (None, None) => {
                return Err(Error::Settings(
                    "this machine has joined no cluster, or is at work there already; start the \
                     coordinator with --invite, and run the line that it prints"
                        .into(),
                ));
            }
        };
        for address in code.iter().flat_map(Code::sockets).rev() {
            membership.put_first(address);
        }
        Ok(Self {
            place,
            membership,
            is_member,
            invitation: code.map(|code| code.invitation),
            name: (options.name)
                .unwrap_or_else(|| sysinfo::System::host_name().unwrap_or_default()),
            share: options.share,
            keys: Keys::generate()?,
            next_link: Instant::now(),
        })
    }

    /// Whether the coordinator is on this machine and listens to no other.
    fn is_on_loopback(&self) -> bool {
        self.membership
            .addresses
            .iter()
            .all(|it| it.ip().is_loopback())
    }

    async fn keep_trying(&mut self) -> Result<Link> {
        let (mut search, mut told) = (None, String::new());
        let mut round = 0;
        loop {
            sleep_until(self.next_link).await;
            let began = Instant::now();
            let mut addresses = self.membership.addresses.clone();
            let found = search.as_mut().map(Search::found).unwrap_or_default();
            let new = Vec::from_iter(found.iter().filter(|it| !addresses.contains(it)).copied());
            addresses.extend(new.into_iter().take(MAX_ADDRESSES));
            let problem = match self.ask_any(&addresses).await {
                Ok((link, answer)) => {
                    self.next_link = Instant::now() + LINK_INTERVAL;
                    return self.heed(link, answer);
                }
                Err(cause) => explain(&cause, &addresses),
            };
            if round % ROUNDS_PER_SEARCH == 0 && !self.is_on_loopback() {
                let started = Search::start(Fingerprint(self.membership.coordinator));
                search = started
                    .inspect_err(|cause| tracing::debug!("no mDNS: {cause}"))
                    .ok();
            }
            (round, self.next_link) = (round + 1, began + ROUND);
            if !self.is_member && round >= FIRST_ROUNDS {
                return Err(Error::Rank(format!("cannot join: {problem}")));
            } else if self.is_member && problem != told {
                tracing::info!("waiting, since {problem}");
                told = problem;
            }
        }
    }

    /// Asks at the first of `addresses` that has the coordinator's keys.
    async fn ask_any(&self, addresses: &[SocketAddr]) -> Result<(Link, JoinAnswer)> {
        let coordinator = Fingerprint(self.membership.coordinator);
        let mut dialling =
            FuturesUnordered::from_iter(addresses.iter().map(|&it| dial(it, coordinator)));
        let mut failure = Error::from(TransportError::Silent);
        while let Some(dialled) = dialling.next().await {
            match dialled {
                Ok(link) => {
                    drop(dialling);
                    let asked = timeout(ANSWER_TIMEOUT, self.ask(&link)).await;
                    return Ok((link, asked.map_err(|_| TransportError::Silent)??));
                }
                Err(TransportError::Silent | TransportError::Socket { .. }) => {}
                Err(cause) => failure = cause.into(),
            }
        }
        Err(failure)
    }

    async fn ask(&self, link: &Link) -> Result<JoinAnswer> {
        let request = JoinRequest {
            secret: self.membership.secret,
            invitation: self.invitation,
            name: self.name.clone(),
            share: self.share,
            keys: self.keys.to_pem().into(),
        };
        let (mut writer, mut reader) = link.open().await?;
        writer.send(&request, &[]).await?;
        Ok(reader.expect_greeting().await?)
    }

    fn heed(&mut self, link: Link, answer: JoinAnswer) -> Result<Link> {
        let refusal = match answer {
            JoinAnswer::Admitted(name) => {
                (self.is_member, self.invitation) = (true, None);
                self.membership.put_first(link.peer());
                if let Err(cause) = store::write(&self.place.path, &self.membership) {
                    tracing::warn!("this machine will need a new code next time: {cause}");
                }
                tracing::info!("joined the cluster at {} as {name}", link.peer());
                return Ok(link);
            }
            JoinAnswer::Unknown => {
                let _ = fs::remove_file(&self.place.path);
                "this machine was revoked; it needs a new code".into()
            }
            JoinAnswer::Refused(cause) => cause,
        };
        link.close("it was refused");
        Err(Error::Rank(format!("the coordinator refuses: {refusal}")))
    }
}

impl Membership {
    fn put_first(&mut self, address: SocketAddr) {
        self.addresses.retain(|&known| known != address);
        self.addresses.insert(0, address);
        self.addresses.truncate(MAX_ADDRESSES);
    }
}

async fn dial(address: SocketAddr, coordinator: Fingerprint) -> Result<Link, TransportError> {
    let own = match address.ip() {
        ip if ip.is_loopback() => ip,
        IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let socket = partita_transport::Socket::bind(SocketAddr::new(own, 0))?;
    let endpoint = Endpoint::pinned(socket, coordinator, version())?;
    // The coordinator says how long either end may be silent.
    let connected = timeout(ROUND, endpoint.connect(address, MAX_TIMEOUT)).await;
    connected.unwrap_or(Err(TransportError::Silent))
}

fn explain(cause: &Error, addresses: &[SocketAddr]) -> String {
    let places = Vec::from_iter(addresses.iter().map(SocketAddr::to_string)).join(" or ");
    match cause {
        Error::Transport(it) if matches!(**it, TransportError::Silent) => format!(
            "the coordinator does not answer at {places}: start it, and open that UDP port in its \
             firewall"
        ),
        Error::Transport(it) if matches!(**it, TransportError::WrongKeys) => {
            format!("another coordinator than the code's answers at {places}")
        }
        cause => format!("the coordinator at {places} cannot be used: {cause}"),
    }
}
