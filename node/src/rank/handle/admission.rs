//! How a rank comes to join a job.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::future::BoxFuture;
use partita_transport::{Keys, Link};

use super::{Loss, RankHandle, Reach, Remote};
use crate::{
    Result,
    limits::DEFAULT_TIMEOUT,
    mesh::Port,
    protocol::{Address, Hello, ModelSource, Secret},
    rank::{KnownHashes, Loader},
};

/// Starts a rank, if that is Partita's to do, and connects to it. Called again after each loss.
pub(crate) trait Connector: Send + Sync {
    /// The first call must give up by itself in reasonable time, with an error that names the cause.
    fn connect<'a>(&'a self, admission: &'a Admission) -> BoxFuture<'a, Result<Joined>>;
}

pub(crate) struct Joined {
    pub handle: RankHandle,
    /// Ready if the rank is seen to end. Dropping it stops a rank that was started.
    pub ended: BoxFuture<'static, Loss>,
}

/// What is the same for all ranks of a job.
#[derive(Default)]
pub(crate) struct JobTerms {
    /// `None` unless the model is read from files.
    pub model: Option<ModelSource>,
    pub hashes: Option<KnownHashes>,
    /// Whether no weights will be loaded.
    pub only_measures: bool,
}

/// One rank's place in a job.
#[derive(Clone)]
pub(crate) struct Admission {
    pub address: Address,
    /// How long the rank may be silent.
    pub timeout: Duration,
    pub coordinator: Port,
    pub(super) terms: Arc<JobTerms>,
    pub(super) secret: Secret,
    pub(super) next_shard: Arc<AtomicU64>,
}

impl Admission {
    /// The coordinator's own place in a new job.
    pub(crate) fn of_coordinator(coordinator: Port, terms: JobTerms) -> Self {
        Self {
            address: coordinator.address,
            timeout: DEFAULT_TIMEOUT,
            coordinator,
            terms: terms.into(),
            secret: Secret::random(),
            next_shard: Arc::default(),
        }
    }

    /// Another place in the same job.
    pub(crate) fn at(&self, address: Address, timeout: Duration) -> Self {
        Self {
            address,
            timeout,
            secret: Secret::random(),
            ..self.clone()
        }
    }

    pub(crate) fn hello(&self) -> Hello {
        Hello {
            secret: self.secret,
            address: self.address,
            coordinator: self.coordinator.address,
            timeout: self.timeout,
            first_shard: self.next_shard.load(Relaxed),
            model: self.terms.model.clone(),
            only_measures: self.terms.only_measures,
        }
    }

    /// The handle of a rank in this process.
    pub(crate) fn local(&self, loader: Loader) -> RankHandle {
        RankHandle::new(
            self,
            loader.rank.info.clone(),
            Reach::Local(loader.into()),
            Arc::default(),
        )
    }

    /// Greets the rank at the other end of `link`. `job_keys` are its keys, if they were made for
    /// this job and so may be given to the other ranks.
    pub(crate) async fn greet(&self, link: Link, job_keys: Option<Keys>) -> Result<RankHandle> {
        let fate = Arc::default();
        let (remote, info) = Remote::greet(self, link, job_keys, Arc::clone(&fate)).await?;
        Ok(RankHandle::new(self, info, Reach::Remote(remote), fate))
    }
}
