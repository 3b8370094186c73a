//! Any vendor's GPU, through wgpu. `docs/gpu.md` explains the design.

mod adapter;
mod context;
mod exit;
mod kernels;
mod memory;
mod products;
mod profile;
mod submit;
#[cfg(test)]
mod tests;
mod transfer;
mod trunk;
#[cfg(any(windows, target_os = "linux", target_os = "android", target_os = "freebsd"))]
mod vulkan;
mod work;

#[cfg(not(any(windows, target_os = "linux", target_os = "android", target_os = "freebsd")))]
mod vulkan {
    use wgpu::{Adapter, Device, DeviceDescriptor, Queue};

    pub(super) fn memory(_: &Adapter) -> Option<(u64, Option<u64>)> {
        None
    }

    pub(super) fn open(_: &Adapter, _: &DeviceDescriptor) -> Option<(Device, Queue)> {
        None
    }
}

use std::sync::Arc;

pub use adapter::{Adapter, adapters};
use context::Gpu;
#[cfg(test)]
pub(crate) use tests::test_devices;

use crate::{
    device::{Backend, Device, ResidentHead, ResidentParcel, Trunk},
    error::Result,
    grouped::Parcel,
    model::Model,
    weights::Matrix,
};

/// Which GPU to use, and how much of it.
#[derive(Clone, Debug, Default)]
pub struct GpuOptions {
    /// An index into [`adapters`]. By default the best one, which is a software one only if there
    /// is no other.
    pub index: Option<usize>,
    /// Bounds all use of its memory, the KV cache included. By default what is free.
    pub memory: Option<u64>,
}

impl Device {
    /// Opens a GPU. One adapter may be opened several times.
    pub fn gpu(options: GpuOptions) -> Result<Self> {
        let gpu = Gpu::open(&options, |abilities| abilities)?;
        Ok(Self(Arc::new(gpu)))
    }
}

impl Backend for Gpu {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn progress(&self) -> u64 {
        self.ticks()
    }

    fn load_parcel(&self, parcel: &Parcel) -> Result<Box<dyn ResidentParcel>> {
        Ok(Box::new(products::Experts::load(self, parcel)?))
    }

    fn load_head(&self, head: &Matrix) -> Result<Box<dyn ResidentHead>> {
        Ok(Box::new(products::Dense::load(self, &[&head.clone().into()])?))
    }

    fn load_trunk(&self, model: &Arc<Model>) -> Result<Arc<dyn Trunk>> {
        Ok(Arc::new(trunk::GpuTrunk::load(self, model)?))
    }
}
