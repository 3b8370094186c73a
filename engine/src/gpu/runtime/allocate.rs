//! Making buffers, with errors that say what did not fit.

use bytemuck::Pod;
use wgpu::BufferUsages;

use super::{
    context::Context,
    memory::{Buffer, Claim},
};
use crate::{error::Result, footprint::temporary_bytes};

impl Context {
    /// The most bytes that one temporary of a slab of rows takes.
    pub(in crate::gpu) fn temporary(&self) -> usize {
        (temporary_bytes(self.memory.budget()) as usize).min(self.abilities.portion)
    }

    /// Memory for kernels. `purpose` names it if it does not fit.
    pub(in crate::gpu) fn allocate(&self, bytes: usize, purpose: &str) -> Result<Buffer> {
        let limit = self.abilities.binding;
        if bytes > limit {
            return Err(self.out_of_memory(format!(
                "{purpose} would take {}, but one buffer holds only {}; \
                 use fewer tokens per step or a shorter context",
                size(bytes as u64),
                size(limit as u64),
            )));
        }
        let bytes = bytes.max(1).next_multiple_of(16) as u64;
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        self.create(bytes, usage, self.claim(bytes, purpose)?, purpose)
    }

    /// Memory for kernels that starts as `values`.
    pub(in crate::gpu) fn constant<T: Pod>(&self, values: &[T], purpose: &str) -> Result<Buffer> {
        let buffer = self.allocate(size_of_val(values), purpose)?;
        self.queue
            .write_buffer(&buffer, 0, bytemuck::cast_slice(values));
        Ok(buffer)
    }

    /// Host memory that the GPU can copy into.
    pub(in crate::gpu) fn allocate_readable(&self, bytes: usize) -> Result<Buffer> {
        let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
        self.create(bytes as u64, usage, self.claim(0, "results")?, "results")
    }

    /// Memory that the host fills for the GPU to copy from. Drivers may put it on the GPU.
    pub(in crate::gpu) fn allocate_writable(&self, bytes: usize, purpose: &str) -> Result<Buffer> {
        let usage = BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC;
        self.create(
            bytes as u64,
            usage,
            self.claim(bytes as u64, purpose)?,
            purpose,
        )
    }

    fn claim(&self, bytes: u64, purpose: &str) -> Result<Claim> {
        self.memory.claim(bytes).map_err(|used| {
            self.out_of_memory(format!(
                "{purpose} would take {}, but {} of {} are in use; \
                 use a smaller or quantised model, a shorter context or more ranks",
                size(bytes),
                size(used),
                size(self.memory.budget()),
            ))
        })
    }

    fn create(
        &self,
        bytes: u64,
        usage: BufferUsages,
        claim: Claim,
        purpose: &str,
    ) -> Result<Buffer> {
        let scope = self.device.push_error_scope(wgpu::ErrorFilter::OutOfMemory);
        let descriptor = wgpu::BufferDescriptor {
            label: None,
            size: bytes,
            usage,
            mapped_at_creation: false,
        };
        let raw = self.device.create_buffer(&descriptor);
        if pollster::block_on(scope.pop()).is_some() {
            return Err(self.out_of_memory(format!(
                "the driver refused {} for {purpose}; close other programs that use the GPU, \
                 or use a smaller model or a shorter context",
                size(bytes),
            )));
        }
        self.check()?;
        Ok(Buffer::new(raw, claim))
    }
}

fn size(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}
