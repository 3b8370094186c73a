//! The four grouped operations: the gated product and ReLU squared, each whole or as a
//! tensor-parallel partial.
//!
//! For a row `x` routed to experts `e` with weights `w[e]`:
//!
//! ```text
//! gated product   g = min(Wg[e] x + bg[e], limit)
//!                 u = clamp(Wu[e] x + bu[e], -limit, limit) + offset
//!                 h = gate(g) * u
//! ReLU squared    h = max(Wu[e] x + bu[e], 0)^2
//! whole           out = sum w[e] * (Wd[e] h + bd[e])
//! partial         reducible   = sum w[e] * Wd[e][:, piece] h[piece]
//!                 post_reduce = sum w[e] * bd[e]      added once, after the reduce
//! ```

mod activation;
mod biases;
mod demands;
mod halves;
mod layer;
#[cfg(test)]
pub(crate) mod naive;
mod recycler;
mod reduce;
mod rows;
mod slice;

pub use activation::{Activation, Gate, GatedProduct, GroupedOperationRequirement};
pub(crate) use biases::DownBiases;
pub(crate) use demands::ExpertDemands;
pub use layer::{Expert, ExpertLayer, LayerShard};
#[cfg(feature = "gpu")]
pub(crate) use recycler::Recycler;
pub use reduce::{Partial, PostReduce, reduce};
pub use rows::{Route, Routes, Rows};
pub use slice::Piece;
pub(crate) use slice::bundle;
