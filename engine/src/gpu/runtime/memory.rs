//! Buffers, counted against a budget, and the bind groups that hold them.

use std::{
    collections::HashMap,
    ops::Deref,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
};

use super::submit::Spares;
use crate::{footprint::overhead_bytes, gpu::driver::Guarded, sync::lock};

/// The most buffers that a kernel binds, which every adapter allows.
const MAX_BINDINGS: usize = 8;

/// A layout, as the bits of its writable bindings, and the buffers' ids.
type GroupKey = (u32, [u64; MAX_BINDINGS]);

pub(in crate::gpu) struct Memory {
    budget: u64,
    used: AtomicU64,
    last_id: AtomicU64,
    /// Making a bind group costs more than a dispatch. Each is kept until one of its buffers goes.
    groups: Mutex<HashMap<GroupKey, wgpu::BindGroup>>,
    /// These hold on to buffers too.
    pub(super) spares: Arc<Spares>,
}

impl Memory {
    pub(in crate::gpu) fn new(budget: Option<u64>) -> Self {
        let budget = budget.unwrap_or(u64::MAX);
        Self {
            budget,
            used: AtomicU64::new(overhead_bytes(budget)),
            last_id: AtomicU64::new(0),
            groups: Mutex::default(),
            spares: Arc::default(),
        }
    }

    pub(in crate::gpu) fn budget(&self) -> u64 {
        self.budget
    }

    /// Bytes of the budget that are not in use.
    pub(in crate::gpu) fn room(&self) -> usize {
        let room = self.budget - self.used.load(Ordering::Relaxed);
        room.try_into().unwrap_or(usize::MAX)
    }

    /// Takes `bytes` of the budget until the claim is dropped, or says how many are in use.
    pub(super) fn claim(self: &Arc<Self>, bytes: u64) -> Result<Claim, u64> {
        let take = |used: u64| used.checked_add(bytes).filter(|&used| used <= self.budget);
        self.used
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, take)?;
        Ok(Claim {
            id: self.last_id.fetch_add(1, Ordering::Relaxed) + 1,
            bytes,
            memory: self.clone(),
        })
    }

    /// `buffers`, bound in order. `writable` has a bit for each that `layout` lets a kernel write.
    pub(in crate::gpu) fn bind(
        &self,
        device: &wgpu::Device,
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
            device.create_bind_group(&wgpu::BindGroupDescriptor {
                label: None,
                layout,
                entries,
            })
        };
        lock(&self.groups)
            .entry((writable, ids))
            .or_insert_with(create)
            .clone()
    }
}

/// A shared handle to memory on the GPU, which starts as zeros.
#[derive(Clone)]
pub(in crate::gpu) struct Buffer(Arc<Guarded<Allocation>>);

struct Allocation {
    raw: wgpu::Buffer,
    claim: Claim,
}

/// A buffer's part of the budget, and its name among the bind groups.
pub(super) struct Claim {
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
    pub(super) fn new(raw: wgpu::Buffer, claim: Claim) -> Self {
        Self(Arc::new(Guarded::new(Allocation { raw, claim })))
    }

    pub(in crate::gpu) fn bytes(&self) -> usize {
        self.size() as usize
    }
}
