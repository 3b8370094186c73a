//! How a cluster file says that its model is to be loaded.

use partita_engine::{ExpertsOn, Format, KvFormat};

use crate::{DeviceChoice, Speculate};

/// Each does what the [`Builder`](crate::Builder)'s method of that name does; `None` for the default.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct LoadSettings {
    /// Compute threads on the coordinator's machine.
    pub threads: Option<usize>,
    /// What that machine's ranks compute on.
    pub device: Option<DeviceChoice>,
    /// A bound on the use of its GPU.
    pub gpu_memory: Option<u64>,
    /// Where the coordinator's own rank computes its experts.
    pub experts: Option<ExpertsOn>,
    /// The longest sequence.
    pub context: Option<usize>,
    /// A bound on the KV cache.
    pub kv_memory: Option<u64>,
    /// How keys and values are stored.
    pub kv_format: Option<KvFormat>,
    /// The most prompt tokens in one step.
    pub chunk: Option<usize>,
    /// What matrices of floats are converted to.
    pub quantize: Option<Format>,
    /// Where drafts come from.
    pub speculate: Option<Speculate>,
    /// The model that drafts.
    pub draft_model: Option<String>,
    /// Whether the command line is to invite machines. A program must call
    /// [`Builder::invite`](crate::Builder::invite) itself, since it has to show the code.
    pub invite: bool,
}
