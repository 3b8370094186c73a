//! Times each kernel with timestamp queries when `PARTITA_GPU_PROFILE` is set, and prints the
//! totals when the device closes. Every submission is then waited for, so the whole runs slower.

use std::{collections::HashMap, sync::Mutex};

use super::{
    adapter::Abilities,
    context::{Context, lock},
};
use crate::error::Result;

pub(super) struct Profile {
    device: String,
    /// Calls and nanoseconds, by kernel and grid.
    totals: Mutex<HashMap<String, (u64, f64)>>,
}

impl Profile {
    pub(super) fn if_wanted(device: &str, abilities: &Abilities) -> Option<Self> {
        let wanted = abilities.timestamps && std::env::var_os("PARTITA_GPU_PROFILE").is_some();
        wanted.then(|| Self { device: device.into(), totals: Mutex::default() })
    }
}

impl Drop for Profile {
    fn drop(&mut self) {
        let mut totals: Vec<_> = lock(&self.totals).drain().collect();
        totals.sort_by(|(_, (_, a)), (_, (_, b))| b.total_cmp(a));
        eprintln!("{:>10} {:>8} {:>9}  kernel on {}", "total ms", "calls", "each us", self.device);
        for (label, (calls, nanoseconds)) in totals {
            let each = nanoseconds / 1e3 / calls as f64;
            eprintln!("{:>10.2} {calls:>8} {each:>9.1}  {label}", nanoseconds / 1e6);
        }
    }
}

/// The timestamps of one submission.
pub(super) struct Stopwatch {
    queries: wgpu::QuerySet,
    /// What ran up to each timestamp.
    laps: Vec<Option<String>>,
}

impl Context {
    pub(super) fn stopwatch(&self, commands: usize) -> Stopwatch {
        let queries = self.device.create_query_set(&wgpu::QuerySetDescriptor {
            label: None,
            ty: wgpu::QueryType::Timestamp,
            count: 2 * commands as u32,
        });
        Stopwatch { queries, laps: Vec::new() }
    }
}

impl Stopwatch {
    pub(super) fn lap(&mut self, pass: &mut wgpu::ComputePass, label: Option<String>) {
        pass.write_timestamp(&self.queries, self.laps.len() as u32);
        self.laps.push(label);
    }

    /// Submits `encoder`, waits, and adds the laps to the device's profile.
    pub(super) fn submit(self, gpu: &Context, mut encoder: wgpu::CommandEncoder) -> Result<()> {
        let bytes = self.laps.len().max(1) * size_of::<u64>();
        let resolved = gpu.device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size: bytes as u64,
            usage: wgpu::BufferUsages::QUERY_RESOLVE | wgpu::BufferUsages::COPY_SRC,
            mapped_at_creation: false,
        });
        let readable = gpu.allocate_readable(bytes)?;
        encoder.resolve_query_set(&self.queries, 0..self.laps.len() as u32, &resolved, 0);
        encoder.copy_buffer_to_buffer(&resolved, 0, &readable, 0, bytes as u64);
        gpu.queue.submit([encoder.finish()]);
        let stamps: Vec<u64> = gpu.map(&readable, bytes, bytemuck::pod_collect_to_vec)?;
        let Some(profile) = &gpu.profile else { return Ok(()) };
        let mut totals = lock(&profile.totals);
        for (label, pair) in self.laps.into_iter().skip(1).zip(stamps.windows(2)) {
            let Some(label) = label else { continue };
            let (calls, nanoseconds) = totals.entry(label).or_default();
            *calls += 1;
            *nanoseconds += pair[1].saturating_sub(pair[0]) as f64
                * f64::from(gpu.queue.get_timestamp_period());
        }
        Ok(())
    }
}
