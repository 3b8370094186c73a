//! Memory, commands and transfers on one opened GPU. It knows nothing of models.
//!
//! A [`Gpu`] is a [`Context`], which threads share freely, and a list of commands, which they take
//! in turns as a [`Work`].

mod allocate;
mod commands;
mod context;
mod handle;
mod memory;
mod probe;
mod profile;
mod readback;
mod submit;
mod transfer;
mod view;
mod work;

pub(super) use commands::encode;
pub(super) use context::Context;
pub(super) use handle::Gpu;
pub(super) use memory::Buffer;
pub(super) use readback::Mapped;
pub(super) use transfer::{HELPERS, share_out};
pub(super) use view::{View, padded, slabs};
pub(super) use work::{Scratch, Work};
