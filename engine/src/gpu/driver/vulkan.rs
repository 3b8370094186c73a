//! What wgpu leaves out and Vulkan offers. For an adapter of another backend, all is `None`.

#![allow(unsafe_code, reason = "Vulkan is called directly")]

mod spirv;

use ash::vk;
pub(in crate::gpu) use spirv::spirv_with_mma;
use wgpu::hal::{api::Vulkan, vulkan::CreateDeviceCallbackArgs};

/// The size of the adapter's largest heap of its own, and how much of it is free.
pub(super) fn memory(adapter: &wgpu::Adapter) -> Option<(u64, Option<u64>)> {
    // SAFETY: the handles are only read, and only while `adapter` is borrowed.
    let vulkan = unsafe { adapter.as_hal::<Vulkan>() }?;
    let (instance, physical) = (vulkan.shared_instance(), vulkan.raw_physical_device());
    if instance.instance_api_version() < vk::API_VERSION_1_1 {
        return None;
    }
    let has_budget = vulkan
        .physical_device_capabilities()
        .supports_extension(ash::ext::memory_budget::NAME);
    let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let mut properties = vk::PhysicalDeviceMemoryProperties2::default();
    if has_budget {
        properties = properties.push_next(&mut budget);
    }
    // SAFETY: the call is part of Vulkan 1.1, and the budget is asked for only where supported.
    unsafe {
        instance
            .raw_instance()
            .get_physical_device_memory_properties2(physical, &mut properties);
    }
    let properties = properties.memory_properties;
    let heaps = properties.memory_heaps_as_slice().iter().enumerate();
    let own = heaps.filter(|(_, heap)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
    let (index, heap) = own.max_by_key(|(_, heap)| heap.size)?;
    let free = budget.heap_budget[index].saturating_sub(budget.heap_usage[index]);
    Some((heap.size, has_budget.then_some(free)))
}

/// The card's identifier, which on NVIDIA's is the one that CUDA knows.
pub(super) fn uuid(adapter: &wgpu::Adapter) -> Option<[u8; 16]> {
    // SAFETY: the handles are only read, and only while `adapter` is borrowed.
    let vulkan = unsafe { adapter.as_hal::<Vulkan>() }?;
    let (instance, physical) = (vulkan.shared_instance(), vulkan.raw_physical_device());
    if instance.instance_api_version() < vk::API_VERSION_1_1 {
        return None;
    }
    let mut ids = vk::PhysicalDeviceIDProperties::default();
    let mut properties = vk::PhysicalDeviceProperties2::default().push_next(&mut ids);
    // SAFETY: the call and the structure are part of Vulkan 1.1.
    unsafe {
        instance
            .raw_instance()
            .get_physical_device_properties2(physical, &mut properties);
    }
    Some(ids.device_uuid)
}

/// Opens the adapter on a queue without graphics, if it has one. Tiled products run faster there.
pub(super) fn open(
    adapter: &wgpu::Adapter,
    descriptor: &wgpu::DeviceDescriptor,
) -> Option<(wgpu::Device, wgpu::Queue)> {
    // SAFETY: the handles are not destroyed, and are used only while `adapter` is borrowed.
    let vulkan = unsafe { adapter.as_hal::<Vulkan>() }?;
    let instance = vulkan.shared_instance().raw_instance();
    let physical = vulkan.raw_physical_device();
    // SAFETY: `physical` is one of this instance's devices.
    let families = unsafe { instance.get_physical_device_queue_family_properties(physical) };
    let family = families
        .iter()
        .map(|family| family.queue_flags)
        .position(|flags| {
            flags.contains(vk::QueueFlags::COMPUTE) && !flags.contains(vk::QueueFlags::GRAPHICS)
        })? as u32;
    let choose = Box::new(move |settings: CreateDeviceCallbackArgs| {
        settings.queue_create_infos[0].queue_family_index = family;
    });
    let (features, limits) = (descriptor.required_features, &descriptor.required_limits);
    // SAFETY: the device is this adapter's, has the descriptor's features, and never draws.
    unsafe {
        let opened =
            vulkan.open_with_callback(features, limits, &descriptor.memory_hints, Some(choose));
        adapter
            .create_device_from_hal(opened.ok()?, descriptor)
            .ok()
    }
}
