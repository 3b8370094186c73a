//! Recording commands.
//!
//! All threads append to one list per device, so commands run in the order of the calls that made
//! them. Whoever holds the list also owns the device's temporaries until it lets go.

use std::{collections::HashMap, ops::Range, sync::MutexGuard};

use bytemuck::Pod;

use super::{
    context::{Context, lock},
    kernels::{GRIDS, Variant},
    memory::Buffer,
    products::Streamer,
    submit::{Command, Submitter},
};
use crate::{error::Result, footprint::spare_bytes};

/// Commands in the first batch after the GPU fell idle, and the most in any. Batches double, so
/// that the GPU starts at once and yet there are few submissions.
const BATCH: Range<usize> = 8..64;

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
        Self {
            rows: self.rows.start + rows.start..self.rows.start + rows.end,
            ..self.clone()
        }
    }
}

/// Cuts `0..count` into ranges of at most `size`.
pub(super) fn slabs(count: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    (0..count)
        .step_by(size)
        .map(move |first| first..count.min(first + size))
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
    /// Latent attention's heads: as queries and values, in the latent's space, and with the key.
    Heads,
    LatentHeads,
    HeadsAndKey,
    /// What is still to be summed.
    Partials,
    /// The routes of all rows, when kernels take them a slab at a time.
    AllRoutes,
    /// Weights as they arrive from RAM, and the bank that they go to.
    Strips,
    StreamedWeights,
    StreamedTerms,
}

pub(super) struct Recorder {
    submitter: Submitter,
    commands: Vec<Command>,
    /// Commands submitted since the GPU last fell idle.
    ahead: usize,
    scratch: HashMap<Scratch, Buffer>,
    /// Idle buffers for read-backs.
    pub readable: Vec<Buffer>,
    pub streamer: Streamer,
}

impl Recorder {
    pub(super) fn new(submitter: Submitter) -> Self {
        Self {
            submitter,
            commands: Vec::new(),
            ahead: 0,
            scratch: HashMap::new(),
            readable: Vec::new(),
            streamer: Streamer::default(),
        }
    }
}

impl Context {
    /// Takes the device's list of commands.
    pub(super) fn work(&self) -> Result<Work<'_>> {
        self.check()?;
        self.tick();
        Ok(Work {
            gpu: self,
            recorder: lock(&self.recorder),
        })
    }

    fn grids(&self) -> Result<&Buffer> {
        if let Some(grids) = self.grids.get() {
            return Ok(grids);
        }
        let grids = self.constant(&GRIDS.bytes, "weights")?;
        Ok(self.grids.get_or_init(|| grids))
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
        let with_grids;
        let buffers = if variant.needs_grids() {
            with_grids = [buffers, &[self.grids()?]].concat();
            &with_grids
        } else {
            buffers
        };
        let pipeline = self.pipeline(variant, values.len())?;
        let group = self.bind(&pipeline.layout, pipeline.writable, buffers);
        Ok(Command::Dispatch {
            pipeline,
            group,
            values,
            grid,
        })
    }
}

/// The right to append to a device's commands and to use its temporaries.
pub(super) struct Work<'a> {
    pub gpu: &'a Context,
    pub recorder: MutexGuard<'a, Recorder>,
}

impl Work<'_> {
    pub(super) fn dispatch(
        &mut self,
        variant: Variant,
        buffers: &[&Buffer],
        values: &impl Pod,
        grid: [usize; 3],
    ) -> Result<()> {
        if self.recorder.commands.len() >= BATCH.end.min(self.recorder.ahead + BATCH.start) {
            self.flush()?;
        }
        let command = self.gpu.command(variant, buffers, values, grid)?;
        self.recorder.commands.push(command);
        Ok(())
    }

    /// Copies bytes between two different buffers.
    pub(super) fn copy(&mut self, from: &Buffer, span: Range<usize>, to: &Buffer, at: usize) {
        let (from, to) = (wgpu::Buffer::clone(from), wgpu::Buffer::clone(to));
        self.recorder
            .commands
            .push(Command::Copy { from, span, to, at });
    }

    pub(super) fn clear(&mut self, buffer: &Buffer, span: Range<usize>) {
        self.recorder
            .commands
            .push(Command::Clear(wgpu::Buffer::clone(buffer), span));
    }

    /// Submits what has been recorded.
    pub(super) fn flush(&mut self) -> Result<()> {
        let commands = std::mem::take(&mut self.recorder.commands);
        self.recorder.ahead += commands.len();
        if self.gpu.profile.is_some() {
            return self.gpu.submit_timed(&commands);
        }
        if !commands.is_empty() {
            let worth = self.recorder.ahead >= BATCH.start;
            self.recorder.submitter.submit(commands, worth);
        }
        self.gpu.check()
    }

    /// Submits what has been recorded, for the caller to wait for, and lets go of the device.
    pub(super) fn finish(mut self) -> Result<()> {
        self.flush()?;
        self.recorder.ahead = 0;
        self.recorder.submitter.restock();
        Ok(())
    }

    /// Runs what has been recorded to its end, which frees the buffers that only it still held.
    pub(super) fn settle(&mut self) -> Result<()> {
        self.flush()?;
        self.gpu.settle()
    }

    /// Frees all temporaries.
    pub(super) fn tidy(&mut self) -> Result<()> {
        self.settle()?;
        self.recorder.scratch.clear();
        self.recorder.streamer = Streamer::default();
        Ok(())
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
        let buffer = self
            .gpu
            .allocate(self.roomy(bytes), "the activations of a step")?;
        self.recorder.scratch.insert(which, buffer.clone());
        Ok(buffer)
    }

    /// `bytes` and, if memory is plentiful, some more, so that what grows is not replaced often.
    pub(super) fn roomy(&self, bytes: usize) -> usize {
        let more = spare_bytes(bytes as u64, self.gpu.memory.budget()) as usize;
        let plenty = bytes.saturating_add(more).saturating_mul(4) < self.gpu.memory.room();
        if plenty {
            bytes
                .saturating_add(more)
                .min(self.gpu.abilities.binding)
                .max(bytes)
        } else {
            bytes
        }
    }

    /// A temporary for `count` rows.
    pub(super) fn rows(&mut self, which: Scratch, count: usize, width: usize) -> Result<View> {
        let buffer = self.scratch(which, count * padded(width) * size_of::<f32>())?;
        Ok(View {
            buffer,
            rows: 0..count,
            width,
        })
    }
}
