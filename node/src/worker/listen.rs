//! A rank's front door: one coordinator at a time, that job's other ranks, and only with the keys.
//! A coordinator that only measures, as `doctor` and `plan` do, may visit beside the one at work.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use partita_transport::{Endpoint, Incoming, Link};
use tokio::{task::JoinSet, time::timeout};

use super::{
    peers::{Dial, Peers},
    session,
};
use crate::{
    Error, Result,
    mesh::{Connection, Mesh, Port},
    protocol::{Hello, ModelSource, Purpose, malformed},
    rank::{CheckpointChoice, Rank},
    runtime::lock,
};

/// Handshakes in progress at once. Further knocks are refused, and cost nothing.
const MAX_VISITORS: usize = 64;

/// A visitor that has shown the keys says at once what it wants.
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);

/// Gives each coordinator its rank.
pub(crate) trait Host: Dial + 'static {
    fn arrive(&self) -> Rank;

    fn leave(&self) {}

    fn checkpoint(&self) -> CheckpointChoice {
        CheckpointChoice::Off
    }

    /// Ready when the rank is to hand over its work.
    fn departure(&self) -> BoxFuture<'_, ()> {
        std::future::pending().boxed()
    }
}

/// Who may open a link.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Callers {
    Any,
    /// The keys are known to the job's other ranks, so they cannot vouch for a coordinator.
    PeersOnly,
}

pub(super) struct Door<H> {
    host: Arc<H>,
    /// Those of the job that is being served, and of any that is being measured for.
    peers: Mutex<Vec<Weak<Peers>>>,
    job: Mutex<Option<Job>>,
}

/// The job that is being served.
#[derive(Clone)]
struct Job {
    coordinator: SocketAddr,
    /// With the memory that it had free before this job.
    rank: Rank,
}

/// Frees the rank for its next coordinator, however the session ends.
struct Serving<'a, H: Host>(&'a Door<H>);

impl<H: Host> Drop for Serving<'_, H> {
    fn drop(&mut self) {
        lock(&self.0.job).take();
        self.0.host.leave();
    }
}

/// Serves each coordinator that comes, until the endpoint is closed.
#[cfg(feature = "simulation")]
pub(crate) async fn serve(endpoint: &Endpoint, host: impl Host) {
    Door::new(host).serve(endpoint, Callers::Any).await;
}

impl<H: Host> Door<H> {
    pub(super) fn new(host: H) -> Arc<Self> {
        Arc::new(Self {
            host: Arc::new(host),
            peers: Mutex::default(),
            job: Mutex::default(),
        })
    }

    /// Takes links until the endpoint is closed.
    pub(super) async fn serve(self: Arc<Self>, endpoint: &Endpoint, callers: Callers) {
        let mut visitors = JoinSet::new();
        while let Some(incoming) = endpoint.accept().await {
            while visitors.try_join_next().is_some() {}
            if visitors.len() < MAX_VISITORS {
                visitors.spawn(self.clone().visit(incoming, callers));
            }
        }
    }

    async fn visit(self: Arc<Self>, incoming: Incoming, callers: Callers) {
        let visitor = incoming.peer();
        let link = match incoming.establish().await {
            Ok(link) => link,
            Err(cause) => return tracing::warn!("refused {visitor}: {cause}"),
        };
        let silent = Error::Rank("it has not said what it wants".into());
        let greeting = timeout(GREETING_TIMEOUT, first_channel(&link)).await;
        let admitted = match greeting.unwrap_or(Err(silent)) {
            Ok((connection, purpose)) => self.admit(connection, purpose, callers).await,
            Err(cause) => Err(cause),
        };
        if let Err(cause) = admitted {
            link.close(&cause.to_string());
            tracing::info!("refused {visitor}: {cause}");
        }
    }

    /// Serves the coordinator at the other end of a link that this rank has made. That may still be
    /// downloading its model, and so take any time to begin.
    pub(super) async fn attend(&self, link: &Link) -> Result<()> {
        let (connection, purpose) = first_channel(link).await?;
        self.admit(connection, purpose, Callers::Any).await
    }

    async fn admit(
        &self,
        connection: Connection,
        purpose: Purpose,
        callers: Callers,
    ) -> Result<()> {
        let job = lock(&self.job).clone();
        let refusal = match (purpose, job) {
            (Purpose::Work(_), _) if callers == Callers::PeersOnly => {
                Error::Rank("it serves only the cluster that it has joined".into())
            }
            (Purpose::Work(hello), None) => {
                self.work(connection, hello).await;
                return Ok(());
            }
            (Purpose::Work(hello), Some(mut job)) if hello.only_measures => {
                job.rank.info.serves = Some(job.coordinator);
                self.run(connection, hello, job.rank).await;
                return Ok(());
            }
            (Purpose::Work(_), Some(_)) => {
                Error::Rank("it is busy with another coordinator".into())
            }
            (Purpose::Peer { ticket, from, to }, _) => {
                let jobs = lock(&self.peers).clone();
                let mut jobs = jobs.iter().filter_map(Weak::upgrade);
                match jobs.find(|peers| peers.expects(ticket, [from, to])) {
                    Some(peers) => return peers.admit(from, connection).await,
                    None => Error::Rank("it is not the rank that was meant".into()),
                }
            }
            (other, _) => malformed(format!("it begins with {other:?}, not with a greeting")),
        };
        // The channel must outlive the link, or the visitor would see it end without a cause.
        connection.link.close(&refusal.to_string());
        Err(refusal)
    }

    async fn work(&self, connection: Connection, hello: Hello) {
        let (link, rank) = (connection.link.clone(), self.host.arrive());
        let coordinator = link.peer();
        *lock(&self.job) = Some(Job {
            coordinator,
            rank: rank.clone(),
        });
        let _serving = Serving(self);
        tracing::info!("serving the coordinator at {coordinator}");
        let rank = self.with_checkpoint(rank, hello.model.clone()).await;
        let mut session = std::pin::pin!(self.run(connection, hello, rank));
        let cause = tokio::select! {
            biased;
            cause = &mut session => cause,
            () = self.host.departure() => {
                tracing::info!("handing over this rank's work; signal again to stop at once");
                futures::join!(session, session::ask_to_leave(&link)).0
            }
        };
        tracing::info!("done with the coordinator at {coordinator}: {cause}");
    }

    async fn with_checkpoint(&self, rank: Rank, source: Option<ModelSource>) -> Rank {
        match source {
            Some(source) => rank.with_checkpoint(self.host.checkpoint(), source).await,
            None => rank,
        }
    }

    async fn run(&self, connection: Connection, hello: Hello, rank: Rank) -> Error {
        let port = Port::new(Mesh::new(hello.coordinator), hello.address);
        let peers = Peers::new(hello.clone(), port.clone(), self.host.clone());
        lock(&self.peers).retain(|ended| ended.strong_count() > 0);
        lock(&self.peers).push(Arc::downgrade(&peers));
        session::run(connection, hello, rank, port, peers).await
    }
}

async fn first_channel(link: &Link) -> Result<(Connection, Purpose)> {
    let (writer, mut reader) = link.accept().await?;
    // The channel must outlive the link, or the visitor would see it end without a cause.
    let first = reader.expect().await;
    let (purpose, _) = first.inspect_err(|cause| link.close(&cause.to_string()))?;
    let connection = Connection {
        link: link.clone(),
        writer,
        reader,
    };
    Ok((connection, purpose))
}
