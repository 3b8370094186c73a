//! What an expert does between its up and down matrices.

use serde::{Deserialize, Serialize};

/// What a model and a plan need of a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum GroupedOperationRequirement {
    /// A whole layer of gated products.
    GatedProduct,
    /// Pieces of a layer of gated products.
    GatedProductTensorParallelPartial,
    /// A whole layer of ReLU-squared experts.
    Relu2,
    /// Pieces of a layer of ReLU-squared experts.
    Relu2TensorParallelPartial,
}

impl GroupedOperationRequirement {
    /// Every requirement, in order.
    pub const ALL: &[Self] = &[
        Self::GatedProduct,
        Self::GatedProductTensorParallelPartial,
        Self::Relu2,
        Self::Relu2TensorParallelPartial,
    ];
}

/// The non-linearity of a layer's experts.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Activation {
    /// `gate(g) * u`, from a gate and an up matrix.
    GatedProduct(GatedProduct),
    /// `max(u, 0)^2`, from an up matrix alone.
    Relu2,
}

/// The settings of a gated product. The default is SwiGLU.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct GatedProduct {
    /// The function applied to the gate matrix's output.
    pub gate: Gate,
    /// Bounds the gate from above and the up value from both sides.
    pub limit: Option<f32>,
    /// Added to the up value after the clamp.
    pub offset: f32,
}

/// The function that a gated product applies to its gate.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Gate {
    /// `g * sigmoid(alpha * g)`, which is SiLU when `alpha` is 1.
    Swish {
        /// The sigmoid's steepness.
        alpha: f32,
    },
    /// The tanh approximation of GELU.
    GeluTanh,
}

impl Default for GatedProduct {
    fn default() -> Self {
        Self {
            gate: Gate::Swish { alpha: 1.0 },
            limit: None,
            offset: 0.0,
        }
    }
}

impl Activation {
    /// The gated product of most models: SiLU, with no limit or offset.
    pub fn swiglu() -> Self {
        Self::GatedProduct(GatedProduct::default())
    }

    /// What a device must support to compute a whole layer, or only a `partial` of it.
    pub(crate) fn requirement(self, partial: bool) -> GroupedOperationRequirement {
        use GroupedOperationRequirement as Needs;
        match (self, partial) {
            (Self::GatedProduct(_), false) => Needs::GatedProduct,
            (Self::GatedProduct(_), true) => Needs::GatedProductTensorParallelPartial,
            (Self::Relu2, false) => Needs::Relu2,
            (Self::Relu2, true) => Needs::Relu2TensorParallelPartial,
        }
    }

    pub(crate) fn is_valid(self) -> bool {
        let Self::GatedProduct(GatedProduct {
            gate,
            limit,
            offset,
        }) = self
        else {
            return true;
        };
        let gate_is_valid = !matches!(gate, Gate::Swish { alpha } if !alpha.is_finite());
        gate_is_valid && offset.is_finite() && limit.is_none_or(|limit| limit >= 0.0)
    }
}
