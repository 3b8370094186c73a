//! Matrix products.
//!
//! - A **strip** is 32 rows of weights, interleaved so that each lane of a vector computes one
//!   output and memory is read in order. The layout is the same on every processor.
//! - A **slab** is up to [`SLAB_ROWS`] rows of input: the first 32 values of every row, then the
//!   next 32, and so on.
//! - A kernel multiplies a strip by a slab and adds to one [`Line`] per row. The lines of
//!   consecutive strips are therefore a slab themselves.

mod bf16_pairs;
mod float;
mod float_formats;
mod formats;
mod integer;
mod operand;
mod pack;
mod product;
#[cfg(test)]
mod tests;

use std::{ops::Range, sync::Arc};

pub(super) use float::multiply as multiply_floats;
pub(super) use float_formats::F16;
use formats::Kernel;
use memmap2::MmapMut;
pub(super) use operand::{Form, Input, Slab, SlabInput, SlabMut, Slabs};
pub(super) use pack::pack;
pub(super) use product::Product;

use super::{
    simd::{CACHE_LINE, Isa, LINE, Line, prefetch},
    tasks::Progress,
};
use crate::placement::DataflowPolicy;

/// Enough rows to repay unpacking the weights, and few enough to stay in a core's own cache.
pub(super) const SLAB_ROWS: usize = 96;

/// How many bytes are on their way from memory, beyond the blocks that a kernel is reading.
const PREFETCH_DISTANCE: usize = 1536;

/// With up to `in_registers` rows the sums stay in registers while the weights pass. With more,
/// each block of weights is unpacked once and stays while the rows pass.
fn dataflow(rows: usize, in_registers: usize) -> DataflowPolicy {
    if rows <= in_registers {
        DataflowPolicy::OutputStationary
    } else {
        DataflowPolicy::WeightStationary
    }
}

/// A matrix in strips, with its bias.
pub(super) struct Packed {
    memory: Arc<MmapMut>,
    start: usize,
    /// From one strip to the next. The strips of other matrices may lie between.
    stride: usize,
    strip_bytes: usize,
    /// How far ahead of a kernel the weights are fetched.
    lead: usize,
    outputs: usize,
    kernel: Kernel,
    /// One line per strip, or none.
    bias: Vec<Line>,
}

impl Packed {
    pub(super) fn outputs(&self) -> usize {
        self.outputs
    }

    pub(super) fn strips(&self) -> usize {
        self.outputs.div_ceil(LINE)
    }

    /// The form in which it takes its input.
    pub(super) fn form(&self) -> Form {
        match self.kernel {
            Kernel::Float(_) => Form::Floats,
            Kernel::Integer(_) => Form::Bytes,
        }
    }

    fn bytes(&self, strip: usize) -> &[u8] {
        &self.memory[self.start + strip * self.stride..][..self.strip_bytes]
    }

    /// Fetches the start of a strip, which kernels take to be on its way.
    pub(super) fn prefetch(&self, strip: usize) {
        let bytes = self.bytes(strip);
        Strip { bytes, ahead: bytes.as_ptr() }.prefetch(0, self.lead);
    }

    /// Sets the slab `out` to some strips' outputs for each row of `x`.
    pub(super) fn multiply_strips(
        &self,
        isa: Isa,
        strips: Range<usize>,
        x: Slab<'_>,
        out: &mut [Line],
        progress: &Progress,
    ) {
        let rows = out.len() / strips.len();
        for (strip, out) in strips.zip(out.chunks_mut(rows)) {
            self.multiply(isa, strip, x, out);
            progress.tick();
        }
    }

    /// Sets `out` to one strip's outputs for each row of `x`.
    pub(super) fn multiply(&self, isa: Isa, strip: usize, x: Slab<'_>, out: &mut [Line]) {
        out.fill(self.bias.get(strip).copied().unwrap_or(Line::ZERO));
        let bytes = self.bytes(strip);
        let strip = Strip { bytes, ahead: bytes.as_ptr().wrapping_add(self.lead) };
        match (self.kernel, x) {
            (Kernel::Float(kernel), Slab::Floats(x)) => kernel(isa, strip, x, out),
            (Kernel::Integer(kernel), Slab::Bytes(x)) => kernel(isa, strip, x, out),
            _ => unreachable!("a slab is made in its matrix's form"),
        }
    }
}

/// A strip's bytes, and the memory to fetch while they are read.
#[derive(Clone, Copy)]
pub(super) struct Strip<'a> {
    pub bytes: &'a [u8],
    pub ahead: *const u8,
}

impl Strip<'_> {
    /// Fetches what lies ahead of `length` bytes from `offset`.
    #[inline(always)]
    fn prefetch(self, offset: usize, length: usize) {
        for line in 0..length.div_ceil(CACHE_LINE) {
            prefetch(self.ahead.wrapping_add(offset + line * CACHE_LINE));
        }
    }
}
