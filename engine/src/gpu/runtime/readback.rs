//! Waiting for what the GPU has written: results, and the timestamps of a profile.

use std::{
    fmt::Display,
    ops::Range,
    sync::{Arc, OnceLock},
};

use super::{
    commands::{Command, Stopwatch, encode},
    context::Context,
    memory::Buffer,
};
use crate::{error::Result, sync::lock};

/// Is filled when the host gets a buffer that it asked for.
pub(in crate::gpu) type Mapped = Arc<OnceLock<Result<(), wgpu::BufferAsyncError>>>;

/// A readable buffer that the host gets once the GPU is done with it.
pub(super) struct Mapping<'a> {
    gpu: &'a Context,
    buffer: &'a Buffer,
    mapped: Mapped,
}

impl Mapping<'_> {
    /// Some of its bytes, from a multiple of 8.
    pub(super) fn wait(&self, span: Range<usize>) -> Result<wgpu::BufferView> {
        let unreadable = |cause: &dyn Display| {
            self.gpu.error(format!(
                "results cannot be read; the device is probably lost: {cause}"
            ))
        };
        self.gpu
            .wait_for(&self.mapped, true)?
            .as_ref()
            .map_err(|cause| unreadable(cause))?;
        let view = self
            .buffer
            .get_mapped_range(span.start as u64..span.end as u64);
        view.map_err(|cause| unreadable(&cause))
    }
}

impl Context {
    /// Asks for the first `bytes` of a readable buffer.
    pub(super) fn map<'a>(&'a self, buffer: &'a Buffer, bytes: usize) -> Mapping<'a> {
        let mapped = Arc::new(OnceLock::new());
        let signal = mapped.clone();
        buffer.map_async(wgpu::MapMode::Read, ..bytes as u64, move |result| {
            _ = signal.set(result)
        });
        Mapping {
            gpu: self,
            buffer,
            mapped,
        }
    }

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
