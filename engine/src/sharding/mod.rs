//! Cutting layers into pieces for any number of ranks.

mod piece;

pub use piece::{Piece, bundle};
