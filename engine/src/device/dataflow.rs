//! The two ways in which a kernel can walk through a product.

use serde::{Deserialize, Serialize};

/// Which operand stays in place while the other streams past.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum DataflowPolicy {
    /// Accumulators stay while the weights pass once.
    OutputStationary,
    /// Weights stay while the rows pass.
    WeightStationary,
}

impl DataflowPolicy {
    /// One row's sums stay in registers while the weights pass. More rows pass each block of weights.
    pub(crate) fn on_cpu(rows: usize) -> Self {
        if rows == 1 {
            Self::OutputStationary
        } else {
            Self::WeightStationary
        }
    }
}
