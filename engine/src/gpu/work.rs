//! Recording commands, submitting them early, and reading results back.
//!
//! All threads append to one list per device, so commands run in the order of the calls that made
//! them. Whoever holds the list also owns the device's temporaries until it lets go.

use std::{
    collections::HashMap,
    ops::Range,
    sync::{Arc, MutexGuard, OnceLock},
};

use bytemuck::Pod;

use super::{
    context::{Context, lock},
    kernels::{Pipeline, Variant},
    memory::Buffer,
};
use crate::{error::Result, grouped::Rows};

/// Commands in the first submission after the GPU fell idle, and the most in any. They grow, so
/// that the GPU starts at once and then stays behind the encoding.
const SUBMISSIONS: Range<usize> = 8..64;

/// Rows on the GPU are padded with zeros to a multiple of this many values.
pub(super) const CHUNK: usize = 32;

pub(super) fn padded(width: usize) -> usize {
    width.next_multiple_of(CHUNK)
}

/// Rows of floats in a buffer.
#[derive(Clone)]
pub(super) struct View {
    pub buffer: Buffer,
    pub rows: Range<usize>,
    pub width: usize,
}

impl View {
    pub(super) fn count(&self) -> usize {
        self.rows.len()
    }

    /// Floats from one row to the next.
    pub(super) fn stride(&self) -> u32 {
        padded(self.width) as u32
    }

    /// Floats before the first row.
    pub(super) fn start(&self) -> u32 {
        self.rows.start as u32 * self.stride()
    }

    /// The bytes of the buffer that the rows take.
    pub(super) fn span(&self) -> Range<usize> {
        let row = padded(self.width) * size_of::<f32>();
        self.rows.start * row..self.rows.end * row
    }

    /// Some of the rows, counted from this view's first.
    pub(super) fn slice(&self, rows: Range<usize>) -> Self {
        Self { rows: self.rows.start + rows.start..self.rows.start + rows.end, ..self.clone() }
    }
}

/// Cuts `0..count` into ranges of at most `size`.
pub(super) fn slabs(count: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    (0..count).step_by(size).map(move |first| first..count.min(first + size))
}

/// The device's temporaries, each as large as its largest use so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Scratch {
    /// Bound where a kernel's variant reads nothing.
    Unused,
    Input,
    Output,
    Normed,
    Halves,
    HalfScales,
    Routes,
    Tiles,
    Slots,
    Widths,
    Intermediate,
    IntermediateHalves,
    IntermediateScales,
    /// Values between a block's first product and the next kernel.
    Projected,
    /// The input of a block's last product.
    Mixed,
    /// What is still to be summed.
    Partials,
}

pub(super) enum Command {
    Dispatch { pipeline: Arc<Pipeline>, group: wgpu::BindGroup, values: Vec<u8>, grid: [usize; 3] },
    Copy { from: Buffer, span: Range<usize>, to: Buffer, at: usize },
    Clear(Buffer, Range<usize>),
}

#[derive(Default)]
pub(super) struct Recorder {
    commands: Vec<Command>,
    /// Commands submitted since the last read-back.
    submitted: usize,
    scratch: HashMap<Scratch, Buffer>,
    /// Idle buffers for read-backs.
    readable: Vec<Buffer>,
}

impl Context {
    /// Takes the device's list of commands.
    pub(super) fn work(&self) -> Result<Work<'_>> {
        self.check()?;
        self.tick();
        Ok(Work { gpu: self, recorder: lock(&self.recorder) })
    }

    /// One run of a kernel over `grid` workgroups, with `values` as its immediates.
    pub(super) fn command(
        &self,
        variant: Variant,
        buffers: &[&Buffer],
        values: &impl Pod,
        grid: [usize; 3],
    ) -> Result<Command> {
        let values = bytemuck::bytes_of(values).to_vec();
        let pipeline = self.pipeline(variant, values.len())?;
        let group = self.bind(&pipeline.layout, pipeline.writable, buffers);
        Ok(Command::Dispatch { pipeline, group, values, grid })
    }

    /// Starts `commands`, after all that was submitted or written before.
    pub(super) fn submit(&self, commands: &[Command]) -> Result<()> {
        let mut encoder = self.device.create_command_encoder(&Default::default());
        let mut stopwatch = self.profile.as_ref().map(|_| self.stopwatch(commands.len()));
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
                Command::Dispatch { .. } => {
                    let mut pass = encoder.begin_compute_pass(&Default::default());
                    stopwatch.iter_mut().for_each(|watch| watch.lap(&mut pass, None));
                    for command in run {
                        let Command::Dispatch { pipeline, group, values, grid } = command else {
                            continue;
                        };
                        pass.set_pipeline(&pipeline.raw);
                        pass.set_bind_group(0, group, &[]);
                        if !values.is_empty() {
                            pass.set_immediates(0, values);
                        }
                        let [x, y, z] = grid.map(|groups| groups as u32);
                        pass.dispatch_workgroups(x, y, z);
                        for watch in stopwatch.iter_mut() {
                            watch.lap(&mut pass, Some(format!("{} {grid:?}", pipeline.label)));
                        }
                    }
                }
            }
        }
        match stopwatch {
            Some(stopwatch) => stopwatch.submit(self, encoder)?,
            None => _ = self.queue.submit([encoder.finish()]),
        }
        self.check()
    }
}

/// The right to append to a device's commands and to use its temporaries.
pub(super) struct Work<'a> {
    pub gpu: &'a Context,
    recorder: MutexGuard<'a, Recorder>,
}

impl<'a> Work<'a> {
    pub(super) fn dispatch(
        &mut self,
        variant: Variant,
        buffers: &[&Buffer],
        values: &impl Pod,
        grid: [usize; 3],
    ) -> Result<()> {
        if self.recorder.commands.len()
            >= self.recorder.submitted.clamp(SUBMISSIONS.start, SUBMISSIONS.end)
        {
            self.flush()?;
        }
        let command = self.gpu.command(variant, buffers, values, grid)?;
        self.recorder.commands.push(command);
        Ok(())
    }

    /// Copies bytes between two different buffers.
    pub(super) fn copy(&mut self, from: &Buffer, span: Range<usize>, to: &Buffer, at: usize) {
        self.recorder.commands.push(Command::Copy { from: from.clone(), span, to: to.clone(), at });
    }

    pub(super) fn clear(&mut self, buffer: &Buffer, span: Range<usize>) {
        self.recorder.commands.push(Command::Clear(buffer.clone(), span));
    }

    /// Submits what has been recorded.
    pub(super) fn flush(&mut self) -> Result<()> {
        let commands = std::mem::take(&mut self.recorder.commands);
        self.recorder.submitted += commands.len();
        if commands.is_empty() { Ok(()) } else { self.gpu.submit(&commands) }
    }

    /// Runs what has been recorded to its end, which frees the buffers that only it still held.
    pub(super) fn settle(&mut self) -> Result<()> {
        self.flush()?;
        self.gpu.settle()
    }

    /// A temporary of at least `bytes`, with no particular contents.
    pub(super) fn scratch(&mut self, which: Scratch, bytes: usize) -> Result<Buffer> {
        match self.recorder.scratch.get(&which) {
            Some(buffer) if buffer.bytes() >= bytes => return Ok(buffer.clone()),
            Some(_) => {
                self.recorder.scratch.remove(&which);
                self.settle()?;
            }
            None => {}
        }
        let buffer = self.gpu.allocate(self.roomy(bytes), "the activations of a step")?;
        self.recorder.scratch.insert(which, buffer.clone());
        Ok(buffer)
    }

    /// `bytes` and, if memory is plentiful, some more, so that what grows is not replaced often.
    pub(super) fn roomy(&self, bytes: usize) -> usize {
        let more = (bytes / 4).max(4096);
        let plenty = bytes.saturating_add(more).saturating_mul(4) < self.gpu.memory.room();
        if plenty {
            bytes.saturating_add(more).min(self.gpu.abilities.binding).max(bytes)
        } else {
            bytes
        }
    }

    /// A temporary for `count` rows.
    pub(super) fn rows(&mut self, which: Scratch, count: usize, width: usize) -> Result<View> {
        let buffer = self.scratch(which, count * padded(width) * size_of::<f32>())?;
        Ok(View { buffer, rows: 0..count, width })
    }

    /// Writes to the start of `buffer`, after all that has been recorded.
    pub(super) fn write<T: Pod>(&mut self, buffer: &Buffer, values: &[T]) -> Result<()> {
        self.flush()?;
        self.gpu.queue.write_buffer(buffer, 0, bytemuck::cast_slice(values));
        Ok(())
    }

    /// Writes rows of `width` to the start of `buffer`, padded.
    pub(super) fn write_rows(
        &mut self,
        buffer: &Buffer,
        values: &[f32],
        width: usize,
    ) -> Result<()> {
        if width == padded(width) {
            return self.write(buffer, values);
        }
        let mut wide = vec![0.0; values.len() / width * padded(width)];
        for (to, from) in wide.chunks_mut(padded(width)).zip(values.chunks(width)) {
            to[..width].copy_from_slice(from);
        }
        self.write(buffer, &wide)
    }

    /// Rows of `width` in a temporary.
    pub(super) fn upload(&mut self, which: Scratch, values: &[f32], width: usize) -> Result<View> {
        let view = self.rows(which, values.len() / width, width)?;
        self.write_rows(&view.buffer, values, width)?;
        Ok(view)
    }

    /// Submits all that has been recorded, lets go of the device, and waits for the bytes of
    /// `parts`, which `take` gets one after another.
    pub(super) fn read<T>(
        mut self,
        parts: &[(&Buffer, Range<usize>)],
        take: impl FnOnce(&[u8]) -> T,
    ) -> Result<T> {
        let gpu = self.gpu;
        let bytes: usize = parts.iter().map(|(_, span)| span.len()).sum();
        let readable = match self.recorder.readable.pop() {
            Some(buffer) if buffer.bytes() >= bytes => buffer,
            _ => gpu.allocate_readable(bytes.next_multiple_of(1 << 16))?,
        };
        let mut at = 0;
        for (buffer, span) in parts {
            self.copy(buffer, span.clone(), &readable, at);
            at += span.len();
        }
        self.flush()?;
        self.recorder.submitted = 0;
        drop(self);
        let taken = gpu.map(&readable, bytes, take)?;
        lock(&gpu.recorder).readable.push(readable);
        Ok(taken)
    }
}

impl Context {
    /// Waits for the first `bytes` of a readable buffer.
    pub(super) fn map<T>(
        &self,
        readable: &Buffer,
        bytes: usize,
        take: impl FnOnce(&[u8]) -> T,
    ) -> Result<T> {
        let mapped = Arc::new(OnceLock::new());
        let signal = mapped.clone();
        let slice = readable.slice(..bytes as u64);
        slice.map_async(wgpu::MapMode::Read, move |result| _ = signal.set(result));
        let unreadable = |cause: &dyn std::fmt::Display| {
            self.error(format!("results cannot be read, so the device is probably lost: {cause}"))
        };
        self.wait_for(&mapped, true)?.as_ref().map_err(|cause| unreadable(cause))?;
        let taken = take(&slice.get_mapped_range().map_err(|cause| unreadable(&cause))?);
        readable.unmap();
        Ok(taken)
    }
}

/// Appends the rows of `width` that `bytes` holds padded.
pub(super) fn unpad(bytes: &[u8], width: usize, values: &mut Vec<f32>) {
    let wide: &[f32] = bytemuck::cast_slice(bytes);
    values.reserve(wide.len());
    wide.chunks(padded(width)).for_each(|row| values.extend_from_slice(&row[..width]));
}

/// Computes `rows` on the GPU, at most `slab` at a time, into rows of `width`.
pub(super) fn round_trip(
    gpu: &Context,
    rows: &Rows,
    slab: usize,
    width: usize,
    compute: impl Fn(&mut Work, Range<usize>, &View, &View) -> Result<()>,
) -> Result<Rows> {
    let mut values = Vec::new();
    for range in slabs(rows.count(), slab) {
        let mut work = gpu.work()?;
        let output = work.rows(Scratch::Output, range.len(), width)?;
        let part = &rows.values()[range.start * rows.width()..range.end * rows.width()];
        let input = work.upload(Scratch::Input, part, rows.width())?;
        compute(&mut work, range, &input, &output)?;
        work.read(&[(&output.buffer, output.span())], |bytes| unpad(bytes, width, &mut values))?;
    }
    Rows::new(width, values)
}
