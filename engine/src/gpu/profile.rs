//! Times each kernel with timestamp queries when `PARTITA_GPU_PROFILE` is set, and prints the
//! totals when the device closes. Every submission is then waited for, so the whole runs slower.

use std::{collections::HashMap, sync::Mutex};

use super::{
    adapter::Abilities,
    context::{Context, lock},
    submit::{Command, encode},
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
        wanted.then(|| Self {
            device: device.into(),
            totals: Mutex::default(),
        })
    }
}

impl Drop for Profile {
    fn drop(&mut self) {
        let mut totals: Vec<_> = lock(&self.totals).drain().collect();
        totals.sort_by(|(_, (_, a)), (_, (_, b))| b.total_cmp(a));
        eprintln!(
            "{:>10} {:>8} {:>9}  kernel on {}",
            "total ms", "calls", "each us", self.device
        );
        for (label, (calls, nanoseconds)) in totals {
            let each = nanoseconds / 1e3 / calls as f64;
            eprintln!(
                "{:>10.2} {calls:>8} {each:>9.1}  {label}",
                nanoseconds / 1e6
            );
        }
    }
}

/// The timestamps of one submission.
pub(super) struct Stopwatch {
    queries: wgpu::QuerySet,
    /// What ran up to each timestamp.
    laps: Vec<Option<String>>,
}

impl Stopwatch {
    pub(super) fn lap(&mut self, pass: &mut wgpu::ComputePass, label: Option<String>) {
        pass.write_timestamp(&self.queries, self.laps.len() as u32);
        self.laps.push(label);
    }
}

impl Context {
    /// Submits `commands`, waits, and adds their times to the device's profile.
    pub(super) fn submit_timed(&self, commands: &[Command]) -> Result<()> {
        let Some(profile) = &self.profile else {
            return Ok(());
        };
        for commands in commands.chunks(wgpu::QUERY_SET_MAX_QUERIES as usize / 2) {
            let count = 2 * commands.len() as u32;
            let descriptor = wgpu::QuerySetDescriptor {
                label: None,
                ty: wgpu::QueryType::Timestamp,
                count,
            };
            let mut watch = Stopwatch {
                queries: self.device.create_query_set(&descriptor),
                laps: Vec::new(),
            };
            let mut encoder = encode(&self.device, commands, Some(&mut watch));
            let bytes = count as usize * size_of::<u64>();
            let resolved = self.device.create_buffer(&wgpu::BufferDescriptor {
                label: None,
                size: bytes as u64,
                usage: wgpu::BufferUsages::QUERY_RESOLVE | wgpu::BufferUsages::COPY_SRC,
                mapped_at_creation: false,
            });
            let readable = self.allocate_readable(bytes)?;
            encoder.resolve_query_set(&watch.queries, 0..watch.laps.len() as u32, &resolved, 0);
            encoder.copy_buffer_to_buffer(&resolved, 0, &readable, 0, bytes as u64);
            self.queue.submit([encoder.finish()]);

            let stamps: Vec<u64> =
                bytemuck::pod_collect_to_vec(&self.map(&readable, bytes).wait(0..bytes)?);
            let period = f64::from(self.queue.get_timestamp_period());
            let mut totals = lock(&profile.totals);
            for (label, pair) in watch.laps.into_iter().skip(1).zip(stamps.windows(2)) {
                let Some(label) = label else { continue };
                let (calls, nanoseconds) = totals.entry(label).or_default();
                *calls += 1;
                *nanoseconds += pair[1].saturating_sub(pair[0]) as f64 * period;
            }
        }
        Ok(())
    }
}
