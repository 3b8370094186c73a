//! Weights as checkpoints store them, before any device has packed them.

mod codecs;
mod format;
mod matrix;
mod random;
#[cfg(test)]
mod tests;
mod views;

pub use format::Format;
pub use matrix::{Linear, Matrix};
pub(crate) use matrix::{Shape, Source};
