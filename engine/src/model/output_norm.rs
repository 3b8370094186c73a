//! Norms on a block's output. They need the whole of it, so they follow the reduce.

use serde::{Deserialize, Serialize};

use super::norm::Norm;
use crate::error::{Result, ensure};

/// Takes the output of the block before it, which then does not reach the residual by itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct OutputNorm {
    pub norm: Norm,
    pub branch: Branch,
    /// Multiplies the residual once the output is added.
    pub rescale: f32,
}

/// Two feed-forward blocks may both read the same residual, and have their outputs added together.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Branch {
    Only,
    /// The normalised output is kept for the second, and the residual stays as it is.
    First,
    /// The sum of both normalised outputs passes this norm too.
    Second(Norm),
}

impl OutputNorm {
    pub(super) fn check(&self, hidden: usize) -> Result<()> {
        if let Branch::Second(joint) = &self.branch {
            joint.check(hidden)?;
        }
        ensure(self.rescale.is_finite(), "a layer's scale must be finite")?;
        self.norm.check(hidden)
    }
}
