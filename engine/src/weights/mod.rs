//! Weights as checkpoints store them, before any device has packed them.

mod codecs;
mod format;
mod gather;
mod matrix;
mod random;
pub(crate) mod shape_only;
#[cfg(test)]
mod tests;
mod views;

pub(crate) use codecs::{float8::e4m3, grids};
pub use format::Format;
pub use matrix::{Linear, Matrix};
pub(crate) use matrix::{Shape, Source};
