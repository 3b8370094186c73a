//! Finding a GPU and opening it.

mod adapter;
mod connection;
mod exit;
mod visibility;
#[cfg_attr(
    not(any(
        windows,
        target_os = "linux",
        target_os = "android",
        target_os = "freebsd"
    )),
    path = "without_vulkan.rs"
)]
mod vulkan;

#[cfg(test)]
pub(super) use adapter::all as all_adapters;
pub(super) use adapter::{Abilities, choose, free_memory};
pub use adapter::{Adapter, GpuOptions, adapters, default_adapter};
pub(super) use connection::{Connection, Failure};
pub(super) use exit::{Guarded, unless_exiting};
pub(super) use vulkan::spirv_with_mma;
