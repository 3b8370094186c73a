//! Buffers, counted against a budget, and the bind groups that hold them.

use std::{
    collections::HashMap,
    ops::Deref,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
};

use bytemuck::Pod;
use wgpu::BufferUsages;

use super::{
    context::{Context, lock},
    exit::Guarded,
    submit::Spares,
};
use crate::{
    error::Result,
    footprint::{overhead_bytes, temporary_bytes},
};

/// The most buffers that a kernel binds, which every adapter allows.
const MAX_BINDINGS: usize = 8;

/// A layout, as the bits of its writable bindings, and the buffers' ids.
type GroupKey = (u32, [u64; MAX_BINDINGS]);

pub(super) struct Memory {
    budget: u64,
    used: AtomicU64,
    last_id: AtomicU64,
    /// Making a bind group costs more than a dispatch. Each is kept until one of its buffers goes.
    groups: Mutex<HashMap<GroupKey, wgpu::BindGroup>>,
    /// These hold on to buffers too.
    pub spares: Arc<Spares>,
}

impl Memory {
    pub(super) fn new(budget: Option<u64>) -> Self {
        let budget = budget.unwrap_or(u64::MAX);
        Self {
            budget,
            used: AtomicU64::new(overhead_bytes(budget)),
            last_id: AtomicU64::new(0),
            groups: Mutex::default(),
            spares: Arc::default(),
        }
    }

    pub(super) fn budget(&self) -> u64 {
        self.budget
    }

    /// Bytes of the budget that are not in use.
    pub(super) fn room(&self) -> usize {
        let room = self.budget - self.used.load(Ordering::Relaxed);
        room.try_into().unwrap_or(usize::MAX)
    }
}

/// A shared handle to memory on the GPU, which starts as zeros.
#[derive(Clone)]
pub(super) struct Buffer(Arc<Guarded<Allocation>>);

struct Allocation {
    raw: wgpu::Buffer,
    claim: Claim,
}

/// A buffer's part of the budget, and its name among the bind groups.
struct Claim {
    id: u64,
    bytes: u64,
    memory: Arc<Memory>,
}

impl Drop for Claim {
    fn drop(&mut self) {
        lock(&self.memory.groups).retain(|(_, ids), _| !ids.contains(&self.id));
        self.memory.spares.forget();
        self.memory.used.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

impl Deref for Buffer {
    type Target = wgpu::Buffer;

    fn deref(&self) -> &wgpu::Buffer {
        &self.0.raw
    }
}

impl Buffer {
    pub(super) fn bytes(&self) -> usize {
        self.size() as usize
    }
}

impl Context {
    /// The most bytes that one temporary of a slab of rows takes.
    pub(super) fn temporary(&self) -> usize {
        (temporary_bytes(self.memory.budget) as usize).min(self.abilities.portion)
    }

    /// Memory for kernels. `purpose` names it if it does not fit.
    pub(super) fn allocate(&self, bytes: usize, purpose: &str) -> Result<Buffer> {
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
    pub(super) fn constant<T: Pod>(&self, values: &[T], purpose: &str) -> Result<Buffer> {
        let buffer = self.allocate(size_of_val(values), purpose)?;
        self.queue
            .write_buffer(&buffer, 0, bytemuck::cast_slice(values));
        Ok(buffer)
    }

    /// Host memory that the GPU can copy into.
    pub(super) fn allocate_readable(&self, bytes: usize) -> Result<Buffer> {
        let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
        self.create(bytes as u64, usage, self.claim(0, "results")?, "results")
    }

    /// Memory that the host fills for the GPU to copy from. Drivers may put it on the GPU.
    pub(super) fn allocate_writable(&self, bytes: usize, purpose: &str) -> Result<Buffer> {
        let usage = BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC;
        self.create(
            bytes as u64,
            usage,
            self.claim(bytes as u64, purpose)?,
            purpose,
        )
    }

    fn claim(&self, bytes: u64, purpose: &str) -> Result<Claim> {
        let Memory {
            budget,
            used,
            last_id,
            ..
        } = &*self.memory;
        let take = |used: u64| used.checked_add(bytes).filter(|used| used <= budget);
        used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take)
            .map_err(|used| {
                self.out_of_memory(format!(
                    "{purpose} would take {}, but {} of {} are in use; \
                 use a smaller or quantised model, a shorter context or more ranks",
                    size(bytes),
                    size(used),
                    size(*budget),
                ))
            })?;
        let id = last_id.fetch_add(1, Ordering::Relaxed) + 1;
        Ok(Claim {
            id,
            bytes,
            memory: self.memory.clone(),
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
        Ok(Buffer(Arc::new(Guarded::new(Allocation { raw, claim }))))
    }

    /// `buffers`, bound in order. `writable` has a bit for each that `layout` lets a kernel write.
    pub(super) fn bind(
        &self,
        layout: &wgpu::BindGroupLayout,
        writable: u32,
        buffers: &[&Buffer],
    ) -> wgpu::BindGroup {
        let ids = std::array::from_fn(|index| buffers.get(index).map_or(0, |b| b.0.claim.id));
        let create = || {
            let entries = (0..)
                .zip(buffers)
                .map(|(binding, buffer)| wgpu::BindGroupEntry {
                    binding,
                    resource: buffer.as_entire_binding(),
                });
            let entries = &entries.collect::<Vec<_>>();
            self.device.create_bind_group(&wgpu::BindGroupDescriptor {
                label: None,
                layout,
                entries,
            })
        };
        lock(&self.memory.groups)
            .entry((writable, ids))
            .or_insert_with(create)
            .clone()
    }
}

fn size(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}
