//! What each family of operations costs on a device, and how that is found out.

mod profile;
mod samples;
mod timing;

pub(super) use profile::Demand;
pub use profile::{Measurement, Profile, ProfileStore};
use serde::{Deserialize, Serialize};
pub(super) use timing::Bench;

/// Seconds per call, per byte and per operation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cost {
    /// For a call that does next to nothing.
    pub fixed: f64,
    /// For each byte read or copied, when that is the limit.
    pub per_byte: f64,
    /// For each multiplication or addition, when arithmetic is the limit. In a graph, for each block.
    pub per_operation: f64,
}

impl Cost {
    /// The time of one call. Reading and arithmetic overlap, though not quite where they are equal.
    #[doc(hidden)]
    pub fn seconds(&self, bytes: f64, operations: f64) -> f64 {
        self.fixed + (bytes * self.per_byte).hypot(operations * self.per_operation)
    }

    /// Whether a device could have it.
    #[doc(hidden)]
    pub fn is_sound(&self) -> bool {
        [self.fixed, self.per_byte, self.per_operation]
            .iter()
            .all(|x| (0.0..60.0).contains(x))
    }
}
