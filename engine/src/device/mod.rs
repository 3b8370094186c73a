//! The seam between what is computed and what computes it.

mod accelerator;
mod backend;
mod clock;
mod dataflow;
mod handle;
mod operation;
mod resident;

pub(crate) use accelerator::{Accelerator, AcceleratorActivations, Share};
pub(crate) use backend::{Activations, Backend, ResidentBackbone};
pub(crate) use clock::ModelledClock;
pub use dataflow::DataflowPolicy;
pub use handle::{Device, DeviceHead, DeviceShard};
pub use operation::{ShardOperation, WholeOperation};
pub(crate) use resident::Packer;
pub(crate) use resident::{CopyTask, InRam, ResidentHead, ResidentShard, Strips};
