//! The coordinator's side: the socket that machines come to, and their slots.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    ops::RangeInclusive,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use partita_transport::{Endpoint, Incoming, Keys, Link};
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
    time::{sleep, timeout},
};

use super::{
    Invitation, JoinedMachines, discovery::Announcement, joined_machines::Machine, store::Lock,
};
use crate::{
    Error, Result,
    cluster::network::{bind, interface_address},
    group::{Change, Slot, SlotKind},
    limits::DEFAULT_TIMEOUT,
    protocol::{JoinAnswer, JoinRequest, version},
    rank::{Admission, Connector, Joined, Loss},
    runtime::{Task, lock},
};

/// The first free one is taken. A listening rank on the same machine has the one before.
const DEFAULT_PORTS: RangeInclusive<u16> = 7401..=7499;

/// Handshakes in progress at once. Further knocks are refused, and cost nothing.
const MAX_VISITORS: usize = 64;

/// A visitor says at once who it is, and reads the answer.
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);

/// A job's start waits so long for a machine that has joined before. One that is up calls each second.
const RETURN_TIMEOUT: Duration = Duration::from_millis(2500);

/// How often the file is read for machines that were revoked.
const REVOCATION_INTERVAL: Duration = Duration::from_millis(500);

const REVOKED: &str = "it was revoked";

/// Where a coordinator waits for machines, and how long they may be silent.
#[derive(Clone)]
pub(crate) struct ReceptionSettings {
    pub interface: Option<String>,
    pub ports: Option<RangeInclusive<u16>>,
    pub timeout: Duration,
}

impl Default for ReceptionSettings {
    fn default() -> Self {
        Self {
            interface: None,
            ports: None,
            timeout: DEFAULT_TIMEOUT,
        }
    }
}

/// Takes in machines until it is dropped.
pub(crate) struct Reception {
    desk: Arc<Desk>,
    _receiving: Task,
    _announcement: Option<Announcement>,
    _claim: Lock,
}

struct Desk {
    file: JoinedMachines,
    timeout: Duration,
    /// By the hash of each machine's secret.
    entrances: Mutex<BTreeMap<String, Arc<Entrance>>>,
    /// The names of the job's other ranks.
    taken: Mutex<Vec<String>>,
    /// Held from reading the file until the entrances agree with it.
    updating: tokio::sync::Mutex<()>,
    changes: mpsc::Sender<Change>,
}

impl Reception {
    /// Listens, on the current runtime, if the job `invites` or a machine has joined before. Those
    /// machines are added to `slots`, and any later one goes to `changes`.
    pub(crate) fn open(
        file: JoinedMachines,
        invites: bool,
        settings: ReceptionSettings,
        slots: &mut Vec<Slot>,
        changes: mpsc::Sender<Change>,
    ) -> Result<Option<Self>> {
        let machines = file.machines()?;
        if !invites && machines.is_empty() {
            return Ok(None);
        }
        let claim = file.claim()?.ok_or_else(|| {
            Error::Settings(
                "another job on this machine has the joined machines; `partita invite` prints a \
                 code for that one"
                    .into(),
            )
        })?;
        let taken = Vec::from_iter(slots.iter().map(|slot| slot.name.clone()));
        if let Some(Machine { name, .. }) = machines.iter().find(|it| taken.contains(&it.name)) {
            return Err(Error::Settings(format!(
                "a machine has joined as `{name}`: give the file's rank another name, or run \
                 `partita revoke` on it"
            )));
        }
        let (endpoint, announcement) = listen(&file, &settings)?;
        let desk = Arc::new(Desk {
            file,
            timeout: settings.timeout,
            entrances: Mutex::default(),
            taken: taken.into(),
            updating: ().into(),
            changes,
        });
        slots.extend(machines.iter().map(|it| desk.slot(it, desk.entrance(it))));
        Ok(Some(Self {
            _receiving: Task::spawn(desk.clone().receive(endpoint)),
            desk,
            _announcement: announcement,
            _claim: claim,
        }))
    }

    pub(crate) fn invite(&self) -> Result<Invitation> {
        self.desk.file.add_invitation(Invitation::DEFAULT_LIFETIME)
    }

    /// Keeps machines that join from taking these names.
    pub(crate) fn reserve(&self, names: Vec<String>) {
        *lock(&self.desk.taken) = names;
    }
}

/// At the same port as last time, if that is allowed and free.
fn listen(
    file: &JoinedMachines,
    settings: &ReceptionSettings,
) -> Result<(Endpoint, Option<Announcement>)> {
    let interface = settings.interface.as_deref();
    let ip: Option<IpAddr> = interface
        .map(|it| interface_address(it, false))
        .transpose()?;
    let ports = settings.ports.clone().unwrap_or(DEFAULT_PORTS);
    file.edit(|known| {
        let last = known
            .socket
            .map(|it| it.port())
            .filter(|it| ports.contains(it));
        let again = last.and_then(|port| bind(ip, port..=port).ok());
        let (socket, keys) = (again.map_or_else(|| bind(ip, ports), Ok)?, known.keys()?);
        let endpoint = Endpoint::public(socket, &keys, version(), settings.timeout)?;
        let address = endpoint.address()?;
        known.begin_job(address);
        tracing::info!("waiting for joined machines at UDP port {}", address.port());
        if address.ip().is_loopback() {
            return Ok((endpoint, None));
        }
        let announcement = Announcement::start(keys.fingerprint(), address).inspect_err(|cause| {
            tracing::warn!("joined machines will not find a new address: mDNS: {cause}")
        });
        Ok((endpoint, announcement.ok()))
    })
}

impl Desk {
    async fn receive(self: Arc<Self>, endpoint: Endpoint) {
        let mut visitors = JoinSet::new();
        visitors.spawn(self.clone().follow_revocations());
        while let Some(incoming) = endpoint.accept().await {
            while visitors.try_join_next().is_some() {}
            if visitors.len() <= MAX_VISITORS {
                visitors.spawn(self.clone().visit(incoming));
            }
        }
    }

    async fn visit(self: Arc<Self>, incoming: Incoming) {
        let visitor = incoming.peer();
        // A machine tries all addresses at once, and abandons all links but one.
        let greeted = async { self.greet(incoming.establish().await?).await };
        if let Ok(Err(cause)) = timeout(GREETING_TIMEOUT, greeted).await {
            tracing::debug!("{visitor} has not joined: {cause}");
        }
    }

    async fn greet(&self, link: Link) -> Result<()> {
        let (mut writer, mut reader) = link.accept().await?;
        let request: JoinRequest = reader.expect_greeting().await?;
        let keys = Keys::from_pem(&request.keys)?;
        let (file, taken) = (self.file.clone(), lock(&self.taken).clone());
        let updating = self.updating.lock().await;
        let decided = blocking(move || file.edit(|known| Ok(known.admit(&request, &taken)))).await;
        let refusal = match decided.unwrap_or_else(|it| Err(JoinAnswer::Refused(it.to_string()))) {
            Ok(machine) => {
                let entrance = self.entrance(&machine);
                let slot = self.slot(&machine, entrance.clone());
                writer
                    .send(&JoinAnswer::Admitted(machine.name), &[])
                    .await?;
                link.trust();
                entrance.arrive(link, keys);
                let _ = self.changes.send(Change::Join(slot)).await;
                return Ok(());
            }
            Err(refusal) => refusal,
        };
        drop(updating);
        let cause = match &refusal {
            JoinAnswer::Refused(cause) => cause,
            _ => "it was revoked, or has never joined",
        };
        tracing::warn!(
            "refused the machine at {}: {cause}",
            link.peer().ip().to_canonical()
        );
        writer.send(&refusal, &[]).await?;
        // It hangs up once it has read that.
        link.closed().await;
        Ok(())
    }

    async fn follow_revocations(self: Arc<Self>) {
        loop {
            sleep(REVOCATION_INTERVAL).await;
            let (_updating, file) = (self.updating.lock().await, self.file.clone());
            let Ok(machines) = blocking(move || file.machines()).await else {
                continue;
            };
            let is_revoked = |hash: &String, _: &mut _| !machines.iter().any(|it| it.hash == *hash);
            let revoked = Vec::from_iter(lock(&self.entrances).extract_if(.., is_revoked));
            for (_, entrance) in revoked {
                entrance.revoke();
                let _ = self
                    .changes
                    .send(Change::Revoke(entrance.name.clone()))
                    .await;
            }
        }
    }

    fn entrance(&self, machine: &Machine) -> Arc<Entrance> {
        let new = || {
            Arc::new(Entrance {
                name: machine.name.clone(),
                state: watch::Sender::new(EntranceState::Empty),
                was_tried: false.into(),
            })
        };
        let mut entrances = lock(&self.entrances);
        entrances
            .entry(machine.hash.clone())
            .or_insert_with(new)
            .clone()
    }

    fn slot(&self, machine: &Machine, entrance: Arc<Entrance>) -> Slot {
        Slot {
            name: machine.name.clone(),
            share: machine.share,
            memory: None,
            timeout: self.timeout,
            speed: None,
            connector: Some(entrance),
            kind: SlotKind::Joined,
        }
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let done = tokio::task::spawn_blocking(work).await;
    done.map_err(|_| Error::Stopped)?
}

/// Where one machine's link waits for its slot.
struct Entrance {
    name: String,
    state: watch::Sender<EntranceState>,
    was_tried: AtomicBool,
}

enum EntranceState {
    Empty,
    Waiting(Link, Keys),
    Revoked,
}

impl Entrance {
    fn arrive(&self, link: Link, keys: Keys) {
        self.state.send_replace(EntranceState::Waiting(link, keys));
    }

    fn revoke(&self) {
        self.state.send_replace(EntranceState::Revoked);
    }

    async fn next_link(&self) -> (Link, Keys) {
        let mut state = self.state.subscribe();
        loop {
            if let EntranceState::Waiting(link, keys) = &*state.borrow_and_update() {
                break (link.clone(), keys.clone());
            }
            let _ = state.changed().await;
        }
    }

    /// Ready when the link that was taken last is to give way.
    fn ended(&self) -> BoxFuture<'static, Loss> {
        let mut state = self.state.subscribe();
        let ended = async move {
            let next = state
                .wait_for(|it| !matches!(it, EntranceState::Empty))
                .await;
            let cause = match next.as_deref() {
                Ok(EntranceState::Revoked) => REVOKED,
                _ => "it has joined again",
            };
            Loss {
                cause: cause.into(),
                clean: true,
            }
        };
        ended.boxed()
    }
}

impl Connector for Entrance {
    fn connect<'a>(&'a self, admission: &'a Admission) -> BoxFuture<'a, Result<Joined>> {
        Box::pin(async move {
            let (link, keys) = if self.was_tried.swap(true, Relaxed) {
                self.next_link().await
            } else {
                let away = |_| Error::Rank("it has not come back: run `partita join` there".into());
                timeout(RETURN_TIMEOUT, self.next_link())
                    .await
                    .map_err(away)?
            };
            self.state.send_replace(EntranceState::Empty);
            Ok(Joined {
                ended: self.ended(),
                handle: admission.greet(link, Some(keys)).await?,
            })
        })
    }
}
