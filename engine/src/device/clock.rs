//! The time of a device that is only modelled.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use crate::cost::{Cost, Demand};

/// Adds up what a device's work would have taken.
pub(crate) struct ModelledClock {
    pub cost: Cost,
    nanoseconds: AtomicU64,
    calls: AtomicU64,
}

impl ModelledClock {
    pub(crate) fn new(cost: Cost) -> Self {
        Self {
            cost,
            nanoseconds: 0.into(),
            calls: 0.into(),
        }
    }

    /// Counts one call that asks for `demand`.
    pub(crate) fn charge(&self, demand: Demand) {
        self.calls.fetch_add(1, Relaxed);
        self.add(self.cost.time(demand));
    }

    /// Counts work that is part of another call, and so has no fixed cost.
    pub(crate) fn charge_fused(&self, demand: Demand) {
        self.add(self.cost.time(demand) - self.cost.fixed);
    }

    pub(crate) fn calls(&self) -> u64 {
        self.calls.load(Relaxed)
    }

    /// The time since it was last taken.
    pub(super) fn take(&self) -> Duration {
        Duration::from_nanos(self.nanoseconds.swap(0, Relaxed))
    }

    fn add(&self, seconds: f64) {
        self.nanoseconds
            .fetch_add((seconds * 1e9).round() as u64, Relaxed);
    }
}
