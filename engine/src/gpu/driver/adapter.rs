//! Finding adapters, and what each can do.

#![allow(unsafe_code, reason = "experimental features are opted into")]

use std::sync::OnceLock;

use serde::Serialize;
use wgpu::{CooperativeScalarType, DeviceType, Features};

use super::{
    visibility::{Card, NVIDIA, own_card, visible},
    vulkan,
};
use crate::error::{Error, Result};

/// Which GPU to use, and how much of it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct GpuOptions {
    /// An index into [`adapters`]. By default the best one, which is a software one only if there
    /// is no other. Processes that a launcher numbers take turns among equally good ones.
    pub index: Option<usize>,
    /// Bounds all use of its memory, the KV cache included. By default what is free.
    pub memory: Option<u64>,
}

/// A GPU, or a program that imitates one.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Adapter {
    /// Its place in [`adapters`], and so its [`GpuOptions::index`].
    pub index: usize,
    /// What its driver calls it.
    pub name: String,
    /// `vulkan`, `metal` or `dx12`.
    pub backend: String,
    /// The driver's name and version.
    pub driver: String,
    /// Whether it runs on the CPU, where it is far slower than the CPU device.
    pub software: bool,
    /// Whether its memory is part of the host's RAM, as an integrated GPU's is.
    pub shares_ram: bool,
    /// Where it is plugged in, which unlike `index` is the same for every process. May be empty.
    pub pci_address: String,
    /// Bytes of its own memory, where the driver says.
    pub total_memory: Option<u64>,
    /// Bytes of that which this process could still take, where the driver says.
    pub free_memory: Option<u64>,
    /// The optional features that the kernels use on it.
    pub features: Vec<String>,
}

/// This machine's adapters, the best first, without the cards that `CUDA_VISIBLE_DEVICES` hides.
/// Empty if there is no driver.
pub fn adapters() -> Vec<Adapter> {
    let describe = |(index, adapter): (usize, &wgpu::Adapter)| {
        let (info, abilities) = (adapter.get_info(), Abilities::of(adapter));
        let (total_memory, free_memory) = vulkan::memory(adapter).unzip();
        let features = [
            ("subgroups", abilities.least_subgroup.is_some()),
            (
                "cooperative-matrices",
                abilities.cooperative_subgroup.is_some(),
            ),
            ("timestamps", abilities.timestamps),
        ];
        Adapter {
            index,
            name: info.name,
            backend: info.backend.to_string(),
            driver: format!("{} {}", info.driver, info.driver_info)
                .trim()
                .into(),
            software: abilities.software,
            shares_ram: abilities.shares_ram,
            pci_address: info.device_pci_bus_id,
            total_memory,
            free_memory: free_memory.flatten(),
            features: features
                .iter()
                .filter(|(_, has)| *has)
                .map(|(f, _)| f.to_string())
                .collect(),
        }
    };
    all().iter().enumerate().map(describe).collect()
}

/// The index of the adapter that this process uses unless it is told another.
pub fn default_adapter() -> usize {
    let kinds: Vec<_> = all().iter().map(|it| it.get_info().device_type).collect();
    let best = kinds.iter().take_while(|&kind| *kind == kinds[0]).count();
    own_card(best, |name| std::env::var(name).ok())
}

/// The adapter that `options` ask for.
pub(in crate::gpu) fn choose(options: &GpuOptions) -> Result<&'static wgpu::Adapter> {
    let (all, index) = (all(), options.index.unwrap_or_else(default_adapter));
    all.get(index).ok_or_else(|| Error::Device {
        device: options
            .index
            .map_or("gpu".into(), |index| format!("gpu:{index}")),
        problem: match all.len() {
            0 => "no GPU adapter was found; install the card's Vulkan driver, check \
                      CUDA_VISIBLE_DEVICES, or use the CPU"
                .into(),
            count => format!("no such adapter; this machine's are 0 to {}", count - 1),
        },
    })
}

/// Bytes of the adapter's memory that this process could still take, where the driver says.
pub(in crate::gpu) fn free_memory(adapter: &wgpu::Adapter) -> Option<u64> {
    vulkan::memory(adapter)?.1
}

/// The adapters that can run the kernels, the best first.
pub(in crate::gpu) fn all() -> &'static [wgpu::Adapter] {
    static ALL: OnceLock<Vec<wgpu::Adapter>> = OnceLock::new();
    ALL.get_or_init(|| {
        let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
        descriptor.flags = wgpu::InstanceFlags::DISCARD_HAL_LABELS;
        let instance = wgpu::Instance::new(descriptor.with_env());
        let mut found = pollster::block_on(instance.enumerate_adapters(wgpu::Backends::all()));
        found.retain(|adapter| adapter.features().contains(Features::IMMEDIATES));

        // Windows offers each card twice, and only Vulkan has cooperative matrices.
        let infos: Vec<_> = found.iter().map(wgpu::Adapter::get_info).collect();
        found.retain(|adapter| {
            let info = adapter.get_info();
            let same = |other: &wgpu::AdapterInfo| {
                (other.backend, other.vendor, other.device)
                    == (wgpu::Backend::Vulkan, info.vendor, info.device)
            };
            info.backend != wgpu::Backend::Dx12 || !infos.iter().any(same)
        });
        if let Ok(listed) = std::env::var("CUDA_VISIBLE_DEVICES") {
            let cards: Vec<_> = found.iter().map(card).collect();
            let kept = visible(&cards, &listed).into_iter();
            found = kept.map(|index| found[index].clone()).collect();
        }
        found.sort_by_key(|adapter| match adapter.get_info().device_type {
            DeviceType::DiscreteGpu => 0,
            DeviceType::IntegratedGpu => 1,
            DeviceType::VirtualGpu | DeviceType::Other => 2,
            DeviceType::Cpu => 3,
        });
        found
    })
}

fn card(adapter: &wgpu::Adapter) -> Card {
    let info = adapter.get_info();
    Card {
        vendor: info.vendor,
        pci_address: info.device_pci_bus_id,
        uuid: vulkan::uuid(adapter),
    }
}

/// What kernels may rely on.
#[derive(Clone, Copy, Debug)]
pub(in crate::gpu) struct Abilities {
    /// The least size of a subgroup, if there are subgroups.
    pub least_subgroup: Option<u32>,
    /// The greatest size of a subgroup, if one can multiply 16 x 16 f16 matrices into f32.
    pub cooperative_subgroup: Option<u32>,
    /// Whether kernels use `mma.wgsl`. Without cooperative matrices it is emulated, for tests.
    pub mma: bool,
    pub timestamps: bool,
    pub software: bool,
    /// Whether its memory is part of the host's RAM.
    pub shares_ram: bool,
    /// Threads in a workgroup.
    pub threads: u32,
    /// The most bytes that a kernel can see of one buffer.
    pub binding: usize,
    /// Bytes in one bank of weights, and in the temporaries of one slab of rows. Larger jobs are
    /// split.
    pub portion: usize,
}

const COOPERATIVE: Features = Features::EXPERIMENTAL_COOPERATIVE_MATRIX.union(Features::SHADER_F16);
const TIMESTAMPS: Features =
    Features::TIMESTAMP_QUERY.union(Features::TIMESTAMP_QUERY_INSIDE_PASSES);

impl Abilities {
    pub(in crate::gpu) fn of(adapter: &wgpu::Adapter) -> Self {
        let (info, features, limits) = (adapter.get_info(), adapter.features(), adapter.limits());
        let subgroups = features.contains(Features::SUBGROUP);
        let has_shape = adapter.cooperative_matrix_properties().iter().any(|shape| {
            (shape.m_size, shape.n_size, shape.k_size) == (16, 16, 16)
                && shape.ab_type == CooperativeScalarType::F16
                && shape.cr_type == CooperativeScalarType::F32
                && !shape.saturating_accumulation
        });
        let cooperative = subgroups
            && has_shape
            && features.contains(COOPERATIVE)
            && matches!(info.subgroup_max_size, 32 | 64)
            && limits.max_compute_workgroup_storage_size >= 48 << 10;
        // Kernels address bytes with 32 bits.
        let binding = limits
            .max_storage_buffer_binding_size
            .min(limits.max_buffer_size);
        let binding = binding.min(i32::MAX as u64) as usize;
        Self {
            least_subgroup: subgroups.then_some(info.subgroup_min_size.min(64)),
            cooperative_subgroup: cooperative.then_some(info.subgroup_max_size),
            mma: cooperative
                && info.vendor == NVIDIA
                && (info.subgroup_min_size, info.subgroup_max_size) == (32, 32)
                && features.contains(Features::PASSTHROUGH_SHADERS),
            timestamps: features.contains(TIMESTAMPS),
            software: info.device_type == DeviceType::Cpu,
            shares_ram: matches!(
                info.device_type,
                DeviceType::Cpu | DeviceType::IntegratedGpu
            ),
            threads: limits
                .max_compute_invocations_per_workgroup
                .min(limits.max_compute_workgroup_size_x),
            binding,
            // Leaves room for a bank's table.
            portion: binding - (1 << 20),
        }
    }

    /// Opens `adapter` with these abilities and its own limits.
    pub(in crate::gpu) fn request(
        &self,
        adapter: &wgpu::Adapter,
    ) -> Result<(wgpu::Device, wgpu::Queue), wgpu::RequestDeviceError> {
        let mut features = Features::IMMEDIATES;
        features.set(Features::SUBGROUP, self.least_subgroup.is_some());
        features.set(COOPERATIVE, self.cooperative_subgroup.is_some());
        if self.mma {
            features |= Features::SHADER_F16 | Features::PASSTHROUGH_SHADERS;
        }
        features.set(TIMESTAMPS, self.timestamps);
        let descriptor = wgpu::DeviceDescriptor {
            required_features: features,
            required_limits: adapter.limits(),
            // SAFETY: the one experimental feature is cooperative matrices, used only in the shape
            // that the adapter lists, by whole subgroups and within their arrays.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            // Small blocks keep what is taken from the driver close to what is counted.
            memory_hints: wgpu::MemoryHints::Manual {
                suballocated_device_memory_block_size: 32 << 20..64 << 20,
            },
            ..Default::default()
        };
        let plainly = || pollster::block_on(adapter.request_device(&descriptor));
        vulkan::open(adapter, &descriptor).map_or_else(plainly, Ok)
    }
}
