//! The words in which placement is decided and explained.

use serde::{Deserialize, Serialize};

/// The key of a device's capabilities, measured costs and profile counters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum ProviderOperationFamily {
    /// Copying from the host to the device.
    Upload,
    /// Copying from the device to the host.
    Download,
    /// One operation per value, such as an addition.
    Elementwise,
    /// Many values to one, such as a norm or the sum of partials.
    Reduction,
    /// A matrix product.
    MatrixMultiply,
    /// A composite routine, such as attention or sampling.
    Library,
    /// Several operations in one kernel.
    Fusion,
    /// A whole step submitted at once.
    Graph,
}

/// The prior for an operation's place, before anything is measured.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum OpComplexity {
    /// Adding or multiplying: stays on the CPU unless very large.
    Low,
    /// Dot products and reductions: go to the GPU from 100,000 elements.
    Medium,
    /// Matrix products: go to the GPU from 10,000 elements.
    High,
}

/// Why an operation ran where it did.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum DecisionReason {
    /// It is fused with a neighbour.
    FusionOverride,
    /// Its weights or inputs are already on the GPU.
    Residency,
    /// It has too few rows to repay a transfer.
    SmallBatchGuard,
    /// Measured costs decided.
    ProfileModel,
    /// Nothing is measured yet, so its [`OpComplexity`] decided.
    Threshold,
    /// There is no GPU, or it is switched off.
    Disabled,
}

/// Which of a machine's two devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Processor {
    /// Its threads.
    Cpu,
    /// Its graphics card.
    Gpu,
}

impl Processor {
    pub(super) fn gpu_if(on_gpu: bool) -> Self {
        if on_gpu { Self::Gpu } else { Self::Cpu }
    }
}

impl OpComplexity {
    /// The number of elements from which an operation is taken to be faster on a GPU.
    pub(crate) const fn threshold(self) -> usize {
        match self {
            Self::Low => 100_000_000,
            Self::Medium => 100_000,
            Self::High => 10_000,
        }
    }
}
