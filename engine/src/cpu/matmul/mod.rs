//! Matrix products.
//!
//! - A **strip** is 32 rows of weights, interleaved so that each lane of a vector computes one
//!   output and memory is read in order. The layout is the same on every processor.
//! - A **slab** is up to [`SLAB_ROWS`] rows of input: the first 32 values of every row, then the
//!   next 32, and so on.
//! - A kernel multiplies strips by a slab, into one [`Line`] per strip and row. The lines of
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

pub(super) use float::weight_stationary as multiply_floats;
pub(super) use float_formats::F16;
use memmap2::MmapMut;
use operand::ByteLine;
pub(super) use operand::{Form, Input, Slab, SlabInput, SlabMut, Slabs};
pub(super) use pack::pack;
pub(super) use product::Product;

use super::{
    simd::{CACHE_LINE, Isa, LINE, Line, prefetch},
    tasks::Core,
};
use crate::{device::Strips, placement::DataflowPolicy, weights::Shape};

/// Enough rows to repay unpacking the weights, and few enough to stay in a core's own cache.
pub(super) const SLAB_ROWS: usize = 96;

/// How many bytes are on their way from memory, beyond the blocks that a kernel is reading.
const PREFETCH_DISTANCE: usize = 1536;

/// The two ways to add strips times a slab of `X` to lines of sums.
struct Kernels<X> {
    /// One row by two strips. A core reads two distant streams much faster than one.
    output_stationary: fn(Isa, [Strip<'_>; 2], &[X], [&mut Line; 2]),
    /// Any number of rows by one strip.
    weight_stationary: fn(Isa, Strip<'_>, &[X], &mut [Line]),
}

enum Kernel {
    Float(Kernels<Line>),
    Integer(Kernels<ByteLine>),
}

/// A matrix in strips, with its bias.
pub(super) struct Packed {
    memory: Arc<MmapMut>,
    start: usize,
    strip_bytes: usize,
    /// The size of one block of each row of a strip.
    block_bytes: usize,
    shape: Shape,
    kernel: Kernel,
    /// One line per strip, or none.
    bias: Vec<Line>,
}

impl Packed {
    pub(super) fn outputs(&self) -> usize {
        self.shape.rows
    }

    pub(super) fn strips(&self) -> usize {
        self.outputs().div_ceil(LINE)
    }

    /// The matrix as it lies, for a GPU to fetch.
    pub(super) fn lend(&self) -> Strips<'_> {
        Strips {
            shape: self.shape,
            bytes: &self.memory[self.start..][..self.strips() * self.strip_bytes],
            bias: bytemuck::cast_slice(&self.bias),
            packer: formats::codec(self.shape.format).0,
        }
    }

    /// The form in which it takes its input.
    pub(super) fn form(&self) -> Form {
        match self.kernel {
            Kernel::Float(_) => Form::Floats,
            Kernel::Integer(_) => Form::Bytes,
        }
    }

    /// Sets the slab `out` to some strips' outputs for each row of `x`.
    pub(super) fn multiply(
        &self,
        core: &Core,
        strips: Range<usize>,
        x: Slab<'_>,
        out: &mut [Line],
    ) {
        match (&self.kernel, x) {
            (Kernel::Float(kernels), Slab::Floats(x)) => self.run(core, kernels, strips, x, out),
            (Kernel::Integer(kernels), Slab::Bytes(x)) => self.run(core, kernels, strips, x, out),
            _ => unreachable!("a slab is made in its matrix's form"),
        }
    }

    fn run<X>(
        &self,
        core: &Core,
        kernels: &Kernels<X>,
        strips: Range<usize>,
        x: &[X],
        out: &mut [Line],
    ) {
        let rows = out.len() / strips.len();
        let pairs = match DataflowPolicy::on_cpu(rows) {
            DataflowPolicy::OutputStationary => strips.len() / 2,
            DataflowPolicy::WeightStationary => 0,
        };
        let (low, rest) = out.split_at_mut(pairs);
        let (high, rest) = rest.split_at_mut(pairs);
        let first = strips.start;
        let [low, high] = [(first, low), (first + pairs, high)]
            .map(|(first, out)| self.stream(first, PREFETCH_DISTANCE / 2, out, 1));
        for ((low, low_sums), (high, high_sums)) in low.zip(high) {
            let sums = [&mut low_sums[0], &mut high_sums[0]];
            (kernels.output_stationary)(core.isa, [low, high], x, sums);
            core.progress.tick();
        }
        for (strip, sums) in self.stream(first + 2 * pairs, PREFETCH_DISTANCE, rest, rows) {
            (kernels.weight_stationary)(core.isa, strip, x, sums);
            core.progress.tick();
        }
    }

    /// Strips from `first` on, each with its `rows` lines of `out`, which start as the bias.
    fn stream<'a>(
        &'a self,
        first: usize,
        distance: usize,
        out: &'a mut [Line],
        rows: usize,
    ) -> impl Iterator<Item = (Strip<'a>, &'a mut [Line])> {
        let lead = self.block_bytes + distance;
        (first..).zip(out.chunks_mut(rows)).map(move |(index, sums)| {
            let bytes = &self.memory[self.start + index * self.strip_bytes..][..self.strip_bytes];
            if index == first {
                Strip { bytes, ahead: bytes.as_ptr() }.prefetch(0, lead);
            }
            sums.fill(self.bias.get(index).copied().unwrap_or(Line::ZERO));
            (Strip { bytes, ahead: bytes.as_ptr().wrapping_add(lead) }, sums)
        })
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
