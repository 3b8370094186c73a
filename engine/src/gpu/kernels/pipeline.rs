//! Compiling a variant of a kernel.

#![allow(unsafe_code, reason = "the adapter is told to trust the shaders")]

use std::hash::{Hash, Hasher};

use super::Variant;
use crate::gpu::driver::{Connection, spirv_with_mma};

#[derive(PartialEq, Eq)]
pub(in crate::gpu) struct Pipeline {
    pub raw: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
    /// A bit for each binding that the kernel may write.
    pub writable: u32,
    pub label: String,
}

impl Hash for Pipeline {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.raw.hash(state);
    }
}

impl Pipeline {
    /// Compiles `variant`, whose settings take `immediate_size` bytes.
    pub(in crate::gpu) fn compile(
        gpu: &Connection,
        variant: &Variant,
        immediate_size: u32,
    ) -> Self {
        let (label, source) = (variant.label(), variant.source(&gpu.abilities));
        let bindings: Vec<_> = source.lines().filter_map(binding).collect();
        let writable = bindings
            .iter()
            .map(|&(index, writes)| u32::from(writes) << index)
            .sum();
        let entry = |(binding, writes): (u32, bool)| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer {
                ty: wgpu::BufferBindingType::Storage { read_only: !writes },
                has_dynamic_offset: false,
                min_binding_size: None,
            },
            count: None,
        };
        let layout = gpu
            .device
            .create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
                label: None,
                entries: &bindings.into_iter().map(entry).collect::<Vec<_>>(),
            });
        let pipeline_layout = gpu
            .device
            .create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
                label: None,
                bind_group_layouts: &[Some(&layout)],
                immediate_size,
            });
        let module = module(&gpu.device, &label, source);
        let raw = gpu
            .device
            .create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: Some(&label),
                layout: Some(&pipeline_layout),
                module: &module,
                entry_point: Some("main"),
                compilation_options: wgpu::PipelineCompilationOptions {
                    constants: &[],
                    zero_initialize_workgroup_memory: false,
                },
                cache: None,
            });
        Self {
            raw,
            layout,
            writable,
            label,
        }
    }
}

fn module(device: &wgpu::Device, label: &str, source: String) -> wgpu::ShaderModule {
    let label = Some(label);
    // SAFETY: the shaders are the crate's own. Their loops end and their indices are in range for
    // checked shapes, routes and batches, and for buffers of the sizes that those call for.
    unsafe {
        if let Some(words) = spirv_with_mma(&source) {
            let main = wgpu::PassthroughShaderEntryPoint {
                name: "main".into(),
                // Only Metal needs to be told.
                workgroup_size: (0, 0, 0),
            };
            return device.create_shader_module_passthrough(
                wgpu::ShaderModuleDescriptorPassthrough {
                    label,
                    entry_points: vec![main].into(),
                    spirv: Some(words.into()),
                    ..Default::default()
                },
            );
        }
        let source = wgpu::ShaderSource::Wgsl(source.into());
        let checks = wgpu::ShaderRuntimeChecks::unchecked();
        device.create_shader_module_trusted(wgpu::ShaderModuleDescriptor { label, source }, checks)
    }
}

/// The index of the binding that `line` declares, and whether it is writable. wgpu's own derived
/// layout would drop the bindings that a variant happens not to use.
fn binding(line: &str) -> Option<(u32, bool)> {
    let (index, rest) = line.strip_prefix("@group(0) @binding(")?.split_once(')')?;
    Some((index.parse().ok()?, rest.contains("read_write")))
}
