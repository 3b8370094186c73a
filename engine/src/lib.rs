//! The arithmetic of Partita. It has no async code and opens no socket.
//!
//! - The four grouped operations work on plain weights: start at [`WholeOperation`].
//! - A [`Model`] describes a checkpoint, and the [`Decoder`] runs it on a [`Device`].
//!
//! Programs should depend on `partita`. What that does not re-export may change in any release.

mod checkpoint;
#[cfg(test)]
mod conformance;
mod cpu;
mod decoder;
mod device;
mod error;
#[cfg(feature = "gpu")]
mod gpu;
mod grouped;
mod limits;
mod model;
mod placement;
mod sampling;
mod sharding;
mod text;
mod weights;

pub use checkpoint::*;
pub use cpu::*;
pub use decoder::*;
pub use device::*;
pub use error::{Error, Result};
#[cfg(feature = "gpu")]
pub use gpu::*;
pub use grouped::*;
pub use limits::*;
pub use model::*;
pub use placement::*;
pub use sampling::*;
pub use sharding::*;
pub use text::*;
pub use weights::*;

const _: () = assert!(
    cfg!(target_endian = "little"),
    "tensors are read and sent as they lie"
);
