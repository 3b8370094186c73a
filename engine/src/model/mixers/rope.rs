//! Rotary position embeddings.

use serde::{Deserialize, Serialize};

use crate::error::{Result, ensure};

/// Rotates values `i` and `i + frequencies.len()` of a head by `position * frequencies[i]`. Any
/// values after those stay as they are.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Rope {
    pub frequencies: Vec<f32>,
    /// Multiplies the sine and cosine; YaRN's attention factor.
    pub magnitude: f32,
}

impl Rope {
    /// Fails unless it fits `size` values.
    pub(super) fn check(&self, size: usize) -> Result<()> {
        let pairs = self.frequencies.len();
        ensure(
            (1..=size / 2).contains(&pairs),
            format_args!("rope cannot rotate {pairs} pairs of {size} values"),
        )?;
        let mut numbers = self.frequencies.iter().chain([&self.magnitude]);
        ensure(numbers.all(|it| it.is_finite()), "rope must be finite")
    }
}

/// Rope on any part of a head.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Rotary {
    pub rope: Rope,
    /// The first value that turns.
    pub start: usize,
    /// Whether a pair is two neighbours. Otherwise it is as [`Rope`] says.
    pub interleaved: bool,
}

impl Rotary {
    pub(super) fn check(&self, size: usize) -> Result<()> {
        self.rope.check(size.saturating_sub(self.start))
    }
}
