//! A mixer's pages or recurrent states.

use std::{ops::Range, sync::Mutex};

use super::table::Resumed;
use crate::{
    error::Result,
    gpu::runtime::{Buffer, Scratch, Work},
    sync::lock,
};

/// Slots of one size, in memory that grows and keeps its contents. It is one buffer until that is
/// as large as a kernel can see, and then several.
pub(super) struct Pool {
    slot_bytes: usize,
    /// Names the memory if it does not fit.
    purpose: &'static str,
    /// In order. All but the last are full.
    segments: Mutex<Vec<Segment>>,
}

/// One buffer of a [`Pool`].
#[derive(Clone)]
pub(super) struct Segment {
    pub buffer: Buffer,
    /// The slots that it holds.
    pub slots: Range<usize>,
    pub slot_bytes: usize,
}

/// How many slots a pool must have, and how many it takes if it has to grow.
#[derive(Clone, Copy)]
pub(super) struct Growth {
    pub needed: usize,
    pub ample: usize,
}

impl Pool {
    /// With no slots yet. If `slot_bytes` is 0, it never takes any memory.
    pub(super) fn new(slot_bytes: usize, purpose: &'static str) -> Self {
        Self {
            slot_bytes,
            purpose,
            segments: Mutex::default(),
        }
    }

    pub(super) fn slot_bytes(&self) -> usize {
        self.slot_bytes
    }

    /// The segments that hold some of `slots`.
    pub(super) fn segments(&self, slots: &Range<usize>) -> Vec<Segment> {
        let overlaps = |it: &&Segment| it.slots.start < slots.end && slots.start < it.slots.end;
        lock(&self.segments)
            .iter()
            .filter(overlaps)
            .cloned()
            .collect()
    }

    /// Copies one slot to another, by way of a temporary since both may lie in one buffer.
    pub(super) fn copy(&self, work: &mut Work, Resumed { from, to }: Resumed) -> Result<()> {
        let (segments, bytes) = (lock(&self.segments), self.slot_bytes);
        let place = |slot: usize| {
            let segment = segments.iter().find(|it| it.slots.contains(&slot))?;
            Some((&segment.buffer, (slot - segment.slots.start) * bytes))
        };
        if let Some(((source, start), (target, at))) = place(from).zip(place(to)) {
            let temporary = work.scratch(Scratch::Partials, bytes)?;
            work.copy(source, start..start + bytes, &temporary, 0);
            work.copy(&temporary, 0..bytes, target, at);
        }
        Ok(())
    }

    /// Grows unless it has the needed slots. A failure changes nothing.
    pub(super) fn grow(&self, work: &mut Work, Growth { needed, ample }: Growth) -> Result<()> {
        let mut segments = lock(&self.segments);
        let held = segments.last().map_or(0, |last| last.slots.end);
        if self.slot_bytes == 0 || held >= needed {
            return Ok(());
        }
        let per_buffer = (work.gpu.abilities.binding / 16 * 16 / self.slot_bytes).max(1);
        let (full, wanted) = (held / per_buffer, ample.max(needed));
        let allocate = |first: usize| {
            let slots = first..wanted.min(first + per_buffer);
            let buffer = work
                .gpu
                .allocate(slots.len() * self.slot_bytes, self.purpose)?;
            Ok(Segment {
                buffer,
                slots,
                slot_bytes: self.slot_bytes,
            })
        };
        let firsts = (full * per_buffer..wanted).step_by(per_buffer);
        let added = firsts.map(allocate).collect::<Result<Vec<_>>>()?;
        if let Some(outgrown) = segments.drain(full..).next() {
            let bytes = outgrown.slots.len() * self.slot_bytes;
            work.copy(&outgrown.buffer, 0..bytes, &added[0].buffer, 0);
        }
        segments.extend(added);
        work.settle()
    }
}
