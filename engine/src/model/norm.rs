//! RMS normalisation.

use serde::{Deserialize, Serialize};

use crate::error::{Result, ensure, expect_size};

/// `gain * x / sqrt(mean(x^2) + epsilon)`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Norm {
    pub gain: Vec<f32>,
    pub epsilon: f32,
}

impl Norm {
    /// Changes nothing, for a block whose input is normalised already. Its epsilon swamps any
    /// row's mean square, and its gain undoes that. Both are powers of two, so nothing is rounded.
    pub(crate) fn none(size: usize) -> Self {
        const GAIN: f32 = (1 << 24) as f32;
        Self {
            gain: vec![GAIN; size],
            epsilon: GAIN * GAIN,
        }
    }

    /// Fails unless it is a norm over `size` values.
    pub(super) fn check(&self, size: usize) -> Result<()> {
        expect_size("the length of a norm's gain", self.gain.len(), size)?;
        ensure(
            self.epsilon.is_finite() && self.epsilon >= 0.0,
            "a norm's epsilon must be finite and not negative",
        )
    }
}
