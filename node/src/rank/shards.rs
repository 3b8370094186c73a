//! The weights that a rank holds for one job.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use partita_engine::{Decoder, LoadedHead, LoadedShard};

use super::Fallback;
use crate::{
    Result,
    protocol::{ShardId, malformed},
    runtime::lock,
};

/// Weights that a rank can compute with.
#[derive(Clone)]
pub(crate) enum Shard {
    Experts(Arc<LoadedShard>),
    Head(Arc<LoadedHead>),
    /// A stage's layers without their experts, with their KV cache and recurrent states.
    Backbone(Decoder),
    /// A lost rank's shard, which the coordinator reads from the checkpoint as it is needed.
    Fallback(Arc<Fallback>),
}

pub(crate) struct Shards {
    device: String,
    first: ShardId,
    /// `None` for a shard that was released.
    by_id: Mutex<BTreeMap<ShardId, Option<Shard>>>,
}

impl Shards {
    /// Ids below `first` belonged to an earlier rank at the same address.
    pub(crate) fn new(device: String, first: ShardId) -> Arc<Self> {
        Arc::new(Self {
            device,
            first,
            by_id: Mutex::default(),
        })
    }

    pub(super) fn insert(&self, id: ShardId, shard: Shard) {
        self.set(id, Some(shard));
    }

    pub(crate) fn release(&self, id: ShardId) {
        self.set(id, None);
    }

    pub(crate) fn release_all(&self) {
        lock(&self.by_id)
            .values_mut()
            .for_each(|shard| *shard = None);
    }

    fn set(&self, id: ShardId, shard: Option<Shard>) {
        let mut by_id = lock(&self.by_id);
        by_id.insert(id, shard);
        tracing::debug!(
            "{} holds {} shards",
            self.device,
            by_id.values().flatten().count()
        );
    }

    /// `None` if the shard is gone, which a message of an abandoned batch may find.
    pub(crate) fn get(&self, id: ShardId) -> Result<Option<Shard>> {
        match lock(&self.by_id).get(&id) {
            Some(shard) => Ok(shard.clone()),
            None if id < self.first => Ok(None),
            None => Err(malformed(format!(
                "it names shard {id}, which was never loaded"
            ))),
        }
    }
}
