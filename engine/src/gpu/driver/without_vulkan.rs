//! Stands in for `vulkan.rs` on systems where wgpu has no Vulkan backend.

use wgpu::{Adapter, Device, DeviceDescriptor, Queue};

pub(super) fn memory(_: &Adapter) -> Option<(u64, Option<u64>)> {
    None
}

pub(super) fn uuid(_: &Adapter) -> Option<[u8; 16]> {
    None
}

pub(super) fn open(_: &Adapter, _: &DeviceDescriptor) -> Option<(Device, Queue)> {
    None
}

pub(in crate::gpu) fn spirv_with_mma(_: &str) -> Option<Vec<u32>> {
    None
}
