//! Recording commands.
//!
//! All threads append to one list per device, so commands run in the order of the calls that made
//! them. Whoever holds the list also owns the device's temporaries until it lets go.

use std::{
    collections::{HashMap, VecDeque},
    ops::Range,
    sync::MutexGuard,
};

use bytemuck::Pod;

use super::{
    commands::Command,
    context::Context,
    memory::Buffer,
    readback::Mapped,
    submit::Submitter,
    view::{View, padded},
};
use crate::{error::Result, footprint::spare_bytes, gpu::kernels::Variant, weights::Format};

/// Commands in the first batch after the GPU fell idle, and the most in any. Batches double, so
/// that the GPU starts at once and yet there are few submissions.
const BATCH: Range<usize> = 8..64;

/// The device's temporaries, each as large as its largest use so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::gpu) enum Scratch {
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
    /// The routes of one slab, when kernels cannot take all rows at once.
    SlabRoutes,
    /// Weights as they arrive from RAM, and the bank that they go to.
    Strips,
    StreamedWeights,
    StreamedTerms,
}

/// What the streaming of weights keeps from call to call.
#[derive(Default)]
pub(in crate::gpu) struct Streamer {
    /// Oldest first, each on its way back to the host.
    pub staging: VecDeque<(Buffer, Mapped)>,
    /// The table that rearranges each format.
    pub moves: HashMap<Format, Buffer>,
}

pub(in crate::gpu) struct Recorder {
    submitter: Submitter,
    commands: Vec<Command>,
    /// Commands submitted since the GPU last fell idle.
    ahead: usize,
    scratch: HashMap<Scratch, Buffer>,
    pub streamer: Streamer,
}

impl Recorder {
    pub(super) fn new(submitter: Submitter) -> Self {
        Self {
            submitter,
            commands: Vec::new(),
            ahead: 0,
            scratch: HashMap::new(),
            streamer: Streamer::default(),
        }
    }
}

/// The right to append to a device's commands and to use its temporaries.
pub(in crate::gpu) struct Work<'a> {
    pub gpu: &'a Context,
    pub recorder: MutexGuard<'a, Recorder>,
}

impl Work<'_> {
    pub(in crate::gpu) fn dispatch(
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
    pub(in crate::gpu) fn copy(
        &mut self,
        from: &Buffer,
        span: Range<usize>,
        to: &Buffer,
        at: usize,
    ) {
        let (from, to) = (wgpu::Buffer::clone(from), wgpu::Buffer::clone(to));
        self.recorder
            .commands
            .push(Command::Copy { from, span, to, at });
    }

    pub(in crate::gpu) fn clear(&mut self, buffer: &Buffer, span: Range<usize>) {
        self.recorder
            .commands
            .push(Command::Clear(wgpu::Buffer::clone(buffer), span));
    }

    /// Submits what has been recorded.
    pub(in crate::gpu) fn flush(&mut self) -> Result<()> {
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
    pub(in crate::gpu) fn finish(mut self) -> Result<()> {
        self.flush()?;
        self.recorder.ahead = 0;
        self.recorder.submitter.restock();
        Ok(())
    }

    /// Runs what has been recorded to its end, which frees the buffers that only it still held.
    pub(in crate::gpu) fn settle(&mut self) -> Result<()> {
        self.flush()?;
        self.gpu.settle()
    }

    /// Frees all temporaries.
    pub(in crate::gpu) fn tidy(&mut self) -> Result<()> {
        self.settle()?;
        self.recorder.scratch.clear();
        self.recorder.streamer = Streamer::default();
        Ok(())
    }

    /// A temporary of at least `bytes`, with no particular contents.
    pub(in crate::gpu) fn scratch(&mut self, which: Scratch, bytes: usize) -> Result<Buffer> {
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
    pub(in crate::gpu) fn roomy(&self, bytes: usize) -> usize {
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
    pub(in crate::gpu) fn rows(
        &mut self,
        which: Scratch,
        count: usize,
        width: usize,
    ) -> Result<View> {
        let buffer = self.scratch(which, count * padded(width) * size_of::<f32>())?;
        Ok(View {
            buffer,
            rows: 0..count,
            width,
        })
    }
}
