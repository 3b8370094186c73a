//! What a GPU can be told to do, and its encoding for wgpu.

use std::{ops::Range, sync::Arc};

use crate::gpu::kernels::Pipeline;

#[derive(PartialEq, Eq, Hash)]
pub(in crate::gpu) enum Command {
    Dispatch {
        pipeline: Arc<Pipeline>,
        group: wgpu::BindGroup,
        values: Vec<u8>,
        grid: [usize; 3],
    },
    Copy {
        from: wgpu::Buffer,
        span: Range<usize>,
        to: wgpu::Buffer,
        at: usize,
    },
    Clear(wgpu::Buffer, Range<usize>),
}

pub(in crate::gpu) fn encode(
    device: &wgpu::Device,
    commands: &[Command],
    mut stopwatch: Option<&mut Stopwatch>,
) -> wgpu::CommandEncoder {
    let mut encoder = device.create_command_encoder(&Default::default());
    let dispatches = |command: &Command| matches!(command, Command::Dispatch { .. });
    for run in commands.chunk_by(|a, b| dispatches(a) && dispatches(b)) {
        match &run[0] {
            Command::Copy { from, span, to, at } => {
                let (start, bytes) = (span.start as u64, span.len() as u64);
                encoder.copy_buffer_to_buffer(from, start, to, *at as u64, bytes);
            }
            Command::Clear(buffer, span) => {
                encoder.clear_buffer(buffer, span.start as u64, Some(span.len() as u64));
            }
            Command::Dispatch { .. } => encode_pass(&mut encoder, run, stopwatch.as_deref_mut()),
        }
    }
    encoder
}

fn encode_pass(
    encoder: &mut wgpu::CommandEncoder,
    run: &[Command],
    mut stopwatch: Option<&mut Stopwatch>,
) {
    let mut pass = encoder.begin_compute_pass(&Default::default());
    if let Some(stopwatch) = &mut stopwatch {
        stopwatch.lap(&mut pass, None);
    }
    for command in run {
        let Command::Dispatch {
            pipeline,
            group,
            values,
            grid,
        } = command
        else {
            continue;
        };
        pass.set_pipeline(&pipeline.raw);
        pass.set_bind_group(0, group, &[]);
        if !values.is_empty() {
            pass.set_immediates(0, values);
        }
        let [x, y, z] = grid.map(|groups| groups as u32);
        pass.dispatch_workgroups(x, y, z);
        if let Some(stopwatch) = &mut stopwatch {
            stopwatch.lap(&mut pass, Some(format!("{} {grid:?}", pipeline.label)));
        }
    }
}

/// The timestamps of one submission.
pub(in crate::gpu) struct Stopwatch {
    pub queries: wgpu::QuerySet,
    /// What ran up to each timestamp.
    pub laps: Vec<Option<String>>,
}

impl Stopwatch {
    fn lap(&mut self, pass: &mut wgpu::ComputePass, label: Option<String>) {
        pass.write_timestamp(&self.queries, self.laps.len() as u32);
        self.laps.push(label);
    }
}
