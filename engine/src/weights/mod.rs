//! Weights as checkpoints store them, before any device has packed them.

mod format;
mod matrix;

pub use format::Format;
pub(crate) use matrix::Source;
pub use matrix::{Linear, Matrix};
