//! The one decoder, for every family, device and weight format.
//!
//! A [`Decoder`] runs consecutive layers of a model: rows in, rows or logits out. Its [`Step`]s stop
//! wherever other ranks may have to help, so that whoever drives them decides who computes what.

mod draft;
mod loader;
mod program;
#[cfg(test)]
mod standalone;
mod step;
#[cfg(test)]
mod tests;

pub use draft::{DraftDecoder, DraftOutput};
pub use loader::{Decoder, DecoderLoader};
#[cfg(test)]
pub(crate) use standalone::{Standalone, placer};
pub use step::{Step, Stop};
