//! A rank: holds a shard, computes partials, and knows nothing of any conversation.

mod actor;
mod cache;
mod listen;
mod listener;
mod machine;
mod profiles;
mod session;

use std::sync::Arc;

pub(crate) use actor::{Compute, Computed, Held, RankActor, Release};
use bytes::Bytes;
pub(crate) use cache::Cache;
pub(crate) use listen::serve;
pub use listener::Listener;
pub use machine::DeviceChoice;
pub(crate) use machine::{Hardware, best_gpu, cores};
use partita_engine::{Format, Placer, Speeds};

use crate::{
    Result,
    protocol::{RankInfo, ShardKey},
    runtime::Executor,
};

/// All that a rank needs from the world around it.
#[derive(Clone)]
pub(crate) struct Rank {
    pub placer: Placer,
    pub executor: Arc<dyn Executor>,
    pub disk: Option<Arc<dyn Disk>>,
    pub info: RankInfo,
}

/// Where a rank keeps weights between runs. Both calls block; neither may fail the job.
pub(crate) trait Disk: Send + Sync {
    /// The `length` bytes whose hash is `key`, if they are there and undamaged.
    fn read(&self, key: &ShardKey, length: usize) -> Option<Bytes>;

    /// Keeps `parts`, which joined have the hash `key`.
    fn write(&self, key: &ShardKey, parts: &[Bytes]);
}

impl Rank {
    pub(crate) fn with_disk(mut self, disk: Arc<dyn Disk>) -> Self {
        self.info.caches = true;
        Self {
            disk: Some(disk),
            ..self
        }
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
