//! What a rank may use of its machine.

use std::path::{Path, PathBuf};

use partita_transport::Socket;
use serde::{Deserialize, Serialize};

use super::{folders, keys, network::Address};
use crate::{
    CheckpointChoice, DeviceChoice, Error, ExpertsOn, Listener, Result,
    rank::{Cache, Hardware, cores, numa_cores},
    worker::RankSetup,
};

const DEFAULT_CACHE_BYTES: u64 = 64 << 30;

/// What a rank may use of its machine; `None` for the default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RankOptions {
    /// What it computes on. By default [`DeviceChoice::Auto`].
    pub device: Option<DeviceChoice>,
    /// Its compute threads. By default its part of the cores that it may use.
    pub threads: Option<usize>,
    /// The most bytes of weights and KV cache that it holds. By default what is free.
    pub memory: Option<u64>,
    /// The most bytes of its GPU that it uses. By default what is free.
    pub gpu_memory: Option<u64>,
    /// Where it keeps weights and profiles between runs. By default `~/.cache/partita`.
    pub cache: Option<PathBuf>,
    /// The most bytes that it keeps there: by default 64 GiB, and 0 for no weights.
    pub cache_size: Option<u64>,
    /// The NUMA node whose cores and memory it uses. By default any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub numa: Option<usize>,
    /// Where it looks for its own copy of the model. By default [`CheckpointChoice::Auto`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<CheckpointChoice>,
}

impl RankOptions {
    /// Starts a rank at `address`, for coordinators that hold the keys in the file `keys`, or else
    /// in [`default_keys`](crate::default_keys).
    pub async fn listen(&self, address: &str, keys: Option<&Path>) -> Result<Listener> {
        let address: Address = address.parse().map_err(Error::Settings)?;
        let (keys, address) = (keys::read(keys)?, address.resolve().await?[0]);
        let bind = move || Ok(Socket::bind(address)?);
        Listener::start(self.setup(true), keys, bind, None).await
    }

    pub(super) fn setup(&self, may_spin: bool) -> RankSetup {
        let checkpoint = match self.checkpoint.clone().unwrap_or_default() {
            CheckpointChoice::At(path) => CheckpointChoice::At(folders::expand(&path)),
            choice => choice,
        };
        RankSetup {
            hardware: self.hardware(may_spin),
            cache: self.weights_cache(),
            checkpoint,
        }
    }

    pub(super) fn hardware(&self, may_spin: bool) -> Hardware {
        let cores = self.numa.and_then(numa_cores).unwrap_or_else(cores);
        let threads = self.threads.unwrap_or(cores);
        Hardware {
            device: self.device.unwrap_or_default(),
            threads,
            spin: may_spin && threads <= cores,
            memory: self.memory,
            gpu_memory: self.gpu_memory,
            experts: ExpertsOn::Auto,
            numa: self.numa,
            neighbour: 0,
            cache: cache_folder(self.cache.as_deref()),
        }
    }

    fn weights_cache(&self) -> Option<Cache> {
        let limit =
            Some(self.cache_size.unwrap_or(DEFAULT_CACHE_BYTES)).filter(|&size| size > 0)?;
        Some(Cache {
            folder: cache_folder(self.cache.as_deref())?.join("weights"),
            limit,
        })
    }
}

pub(super) fn cache_folder(chosen: Option<&Path>) -> Option<PathBuf> {
    chosen.map(folders::expand).or_else(folders::cache)
}
