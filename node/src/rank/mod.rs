//! A rank: its devices, the weights on them, the actor that computes with those, and the handle by
//! which the coordinator knows it, local or remote.

mod actor;
mod cache;
mod checkpoint;
mod fallback;
mod handle;
mod hardware;
mod hashes;
mod loading;
mod memory;
mod numa;
mod profiles;
mod shards;

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

pub(crate) use actor::{Compute, RankActor};
use bytes::Bytes;
pub(crate) use cache::Cache;
use checkpoint::Checkpoint;
pub use checkpoint::CheckpointChoice;
pub(crate) use fallback::{Fallback, side_by_side};
pub(crate) use handle::{Admission, Connector, JobTerms, Joined, Loss, RankHandle, ShardHandle};
pub use hardware::DeviceChoice;
#[cfg(any(test, feature = "simulation"))]
pub(crate) use hardware::describe;
pub(crate) use hardware::{Hardware, best_gpu, cores, real_gpus};
pub(crate) use hashes::{FileStamps, KnownHashes};
pub(crate) use loading::Loader;
pub(crate) use memory::{free_memory, return_memory};
pub(crate) use numa::numa_cores;
pub use numa::numa_nodes;
use partita_engine::{Format, Placer, Speeds};
pub(crate) use shards::{Shard, Shards};
use tokio::time::Instant;

use crate::{
    Error, Result,
    protocol::{Address, Epoch, ModelSource, RankInfo, ShardKey},
    runtime::{Executor, lock},
};

/// All that a rank needs from the world around it.
#[derive(Clone)]
pub(crate) struct Rank {
    pub placer: Placer,
    pub executor: Arc<dyn Executor>,
    pub disk: Option<Arc<dyn Disk>>,
    checkpoint: Option<Arc<Checkpoint>>,
    pub info: RankInfo,
    jobs: Arc<Jobs>,
}

/// The computations that a device was given, and those that it has ended.
#[derive(Default)]
struct Jobs {
    begun: AtomicU64,
    ended: AtomicU64,
    last_end: Mutex<Option<Instant>>,
}

/// A computation's result, and how long it kept the device.
pub(crate) struct Timed<T> {
    pub value: T,
    pub time: Duration,
}

/// Where a rank keeps weights between runs. Both calls block; neither may fail the job.
pub(crate) trait Disk: Send + Sync {
    /// The `length` bytes whose hash is `key`, if they are there and undamaged.
    fn read(&self, key: &ShardKey, length: usize) -> Option<Bytes>;

    /// Keeps `parts`, which joined have the hash `key`.
    fn write(&self, key: &ShardKey, parts: &[Bytes]);
}

/// What a rank's actors report to whoever runs them.
pub(crate) enum Notice {
    /// A computation on one of its shards has failed.
    ShardFailed(Error),
    /// One of its stages has failed in this epoch.
    StageFailed(Epoch, Error),
    /// For the coordinator: the link between two ranks has ended.
    PeerLost([Address; 2]),
}

/// A few notices are enough to end a rank or an epoch, so those that do not fit are dropped.
pub(crate) type Notices = tokio::sync::mpsc::Sender<Notice>;

impl Rank {
    pub(crate) fn new(placer: Placer, executor: Arc<dyn Executor>, info: RankInfo) -> Self {
        Self {
            placer,
            executor,
            disk: None,
            checkpoint: None,
            info,
            jobs: Arc::default(),
        }
    }

    pub(crate) fn with_disk(mut self, disk: Arc<dyn Disk>) -> Self {
        self.info.caches = true;
        Self {
            disk: Some(disk),
            ..self
        }
    }

    /// Looks for its own copy of the coordinator's model.
    pub(crate) async fn with_checkpoint(
        mut self,
        choice: CheckpointChoice,
        source: ModelSource,
    ) -> Self {
        let found = self.executor.aside(move || Ok(choice.find(&source))).await;
        self.checkpoint = found.ok().flatten().map(Arc::new);
        self.info.caches |= self.checkpoint.is_some();
        self
    }

    /// Arithmetic on the rank's device, after all that it was given before.
    pub(crate) async fn compute<T: Send + 'static>(
        &self,
        rows: usize,
        job: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<Timed<T>> {
        let (running, asked) = (Running::begin(self.jobs.clone()), Instant::now());
        let counted = move || {
            let _running = running;
            job()
        };
        let value = self
            .executor
            .compute(rows, counted)
            .await
            .map_err(|cause| match cause {
                Error::Stopped => Error::Rank("its device has stopped working".into()),
                cause => cause,
            })?;
        let end = Instant::now();
        let previous_end = lock(&self.jobs.last_end).replace(end);
        Ok(Timed {
            value,
            time: end - previous_end.map_or(asked, |it| it.max(asked)),
        })
    }

    /// Since when the device has had nothing to do, at the earliest since `start`.
    pub(crate) fn idle_since(&self, start: Instant) -> Option<Instant> {
        let is_idle = self.jobs.begun.load(Relaxed) == self.jobs.ended.load(Relaxed);
        is_idle.then(|| lock(&self.jobs.last_end).map_or(start, |end| end.max(start)))
    }

    /// `None` while the device is idle. Otherwise a number that grows unless the device hangs.
    pub(crate) fn progress(&self) -> Option<u64> {
        let ended = self.jobs.ended.load(Relaxed);
        (self.jobs.begun.load(Relaxed) > ended)
            .then(|| ended + self.executor.progress(&self.placer))
    }

    pub(crate) async fn measure(&self, format: Format) -> Result<Speeds> {
        if let Some(in_ram) = self.executor.modelled_cost() {
            return Ok(Speeds {
                in_ram,
                on_gpu: None,
            });
        }
        let placer = self.placer.clone();
        self.executor
            .aside(move || Ok(placer.speeds(format)?))
            .await
    }
}

/// Counts a job as ended when it is dropped, whether or not it has run.
struct Running(Arc<Jobs>);

impl Running {
    fn begin(jobs: Arc<Jobs>) -> Self {
        jobs.begun.fetch_add(1, Relaxed);
        Self(jobs)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.ended.fetch_add(1, Relaxed);
    }
}
