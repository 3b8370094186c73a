//! The one cost model, for plans, placement and predictions: a [`Demand`] says what a computation
//! asks of a device, and the device's [`Cost`] turns that into seconds.

use std::{
    iter::Sum,
    ops::{Add, Mul},
};

use serde::{Deserialize, Serialize};

use crate::weights::Shape;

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
    /// The seconds of one call that asks for `demand`. Reading and arithmetic overlap, though not
    /// quite where they take equally long.
    #[doc(hidden)]
    pub fn time(&self, demand: Demand) -> f64 {
        self.fixed + (demand.bytes * self.per_byte).hypot(demand.operations * self.per_operation)
    }

    /// Whether a device could have it.
    #[doc(hidden)]
    pub fn is_sound(&self) -> bool {
        [self.fixed, self.per_byte, self.per_operation]
            .iter()
            .all(|x| (0.0..60.0).contains(x))
    }
}

/// The size of a step, as far as its cost depends on it.
#[derive(Clone, Copy, Debug)]
pub struct BatchShape {
    /// The number of tokens.
    pub rows: usize,
    /// The number of sequences that they belong to.
    pub sequences: usize,
    /// The mean number of tokens before each row.
    pub context: usize,
}

/// The work of one computation.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Demand {
    /// Read from memory: weights, KV cache and recurrent state.
    pub bytes: f64,
    /// Multiplications and additions.
    pub operations: f64,
}

impl Demand {
    /// A matrix times `rows` rows.
    pub(crate) fn product(shape: Shape, rows: usize) -> Self {
        Self {
            bytes: shape.bytes() as f64,
            operations: 2.0 * rows as f64 * shape.values() as f64,
        }
    }

    /// What `rows` rows are expected to ask of some of a layer's weights, when each row picks
    /// `routes_per_row` of the layer's `experts` evenly. `self` is one row through all those weights.
    pub(crate) fn evenly_routed(self, experts: usize, routes_per_row: usize, rows: usize) -> Self {
        let picked = routes_per_row as f64 / experts as f64;
        let never_picked = (1.0 - picked).max(0.0).powf(rows as f64);
        Self {
            bytes: self.bytes * (1.0 - never_picked),
            operations: self.operations * picked * rows as f64,
        }
    }
}

impl Add for Demand {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            bytes: self.bytes + other.bytes,
            operations: self.operations + other.operations,
        }
    }
}

impl Sum for Demand {
    fn sum<I: Iterator<Item = Self>>(demands: I) -> Self {
        demands.fold(Self::default(), Add::add)
    }
}

impl Mul<f64> for Demand {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        Self {
            bytes: self.bytes * factor,
            operations: self.operations * factor,
        }
    }
}
