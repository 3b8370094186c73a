//! Rows on the GPU.

use std::ops::Range;

use super::memory::Buffer;
use crate::gpu::kernels::CHUNK;

pub(in crate::gpu) fn padded(width: usize) -> usize {
    width.next_multiple_of(CHUNK)
}

/// Rows of floats in a buffer.
#[derive(Clone)]
pub(in crate::gpu) struct View {
    pub buffer: Buffer,
    pub rows: Range<usize>,
    pub width: usize,
}

impl View {
    pub(in crate::gpu) fn count(&self) -> usize {
        self.rows.len()
    }

    /// Floats from one row to the next.
    pub(in crate::gpu) fn stride(&self) -> u32 {
        padded(self.width) as u32
    }

    /// Floats before the first row.
    pub(in crate::gpu) fn start(&self) -> u32 {
        self.rows.start as u32 * self.stride()
    }

    /// The bytes of the buffer that the rows take.
    pub(in crate::gpu) fn span(&self) -> Range<usize> {
        let row = padded(self.width) * size_of::<f32>();
        self.rows.start * row..self.rows.end * row
    }

    /// Some of the rows, counted from this view's first.
    pub(in crate::gpu) fn slice(&self, rows: Range<usize>) -> Self {
        Self {
            rows: self.rows.start + rows.start..self.rows.start + rows.end,
            ..self.clone()
        }
    }
}

/// Cuts `0..count` into ranges of at most `size`.
pub(in crate::gpu) fn slabs(count: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    (0..count)
        .step_by(size)
        .map(move |first| first..count.min(first + size))
}
