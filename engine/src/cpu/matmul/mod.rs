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
mod fp8;
mod grid_formats;
mod integer;
#[cfg(target_arch = "x86_64")]
mod integer_tiles;
mod operand;
mod pack;
mod product;
mod reading;
#[cfg(test)]
mod tests;

use std::{array::from_fn, ops::Range, sync::Arc};

pub(super) use float::weight_stationary as multiply_floats;
pub(super) use float_formats::{F16, F32};
use memmap2::MmapMut;
use operand::ByteLine;
pub(super) use operand::{ByForm, Form, Input, Slab, SlabInput, SlabMut, Slabs};
pub(super) use pack::{pack, pack_each};
pub(super) use product::Product;
use reading::Reading;

use super::{
    simd::{CACHE_LINE, Cache, Isa, LINE, Line, prefetch},
    tasks::{Core, take},
};
use crate::{
    device::{DataflowPolicy, Strips},
    weights::Shape,
};

/// Enough rows to repay unpacking the weights, and few enough to stay in a core's own cache.
pub(super) const SLAB_ROWS: usize = 96;

/// One row by `N` distant strips: see [`Reading`].
type OutputStationary<X, const N: usize> = fn(Isa, &[Strip<'_>; N], &[X], &mut [Line; N]);

/// The ways to add strips times a slab of `X` to lines of sums.
struct Kernels<X> {
    one_stream: OutputStationary<X, 1>,
    two_streams: OutputStationary<X, 2>,
    /// Not for weights that must be unpacked, which four streams slow down.
    four_streams: Option<OutputStationary<X, 4>>,
    /// Any number of rows by one strip.
    weight_stationary: fn(Isa, Strip<'_>, &[X], &mut [Line]),
}

enum Kernel {
    Float(Kernels<Line>),
    Integer(Kernels<ByteLine>, Form),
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
            Kernel::Integer(_, form) => form,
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
            (Kernel::Integer(kernels, _), Slab::Bytes(x)) => {
                self.run(core, kernels, strips, x, out)
            }
            _ => unreachable!("a slab is made in its matrix's form"),
        }
    }

    fn run<X>(
        &self,
        core: &Core,
        kernels: &Kernels<X>,
        mut strips: Range<usize>,
        x: &[X],
        mut out: &mut [Line],
    ) {
        let rows = out.len() / strips.len();
        if DataflowPolicy::on_cpu(rows) == DataflowPolicy::OutputStationary {
            let streams = Reading::here().streams;
            if let Some(kernel) = kernels.four_streams.filter(|_| streams >= 4) {
                self.in_streams(core, kernel, &mut strips, x, &mut out);
            }
            if streams >= 2 {
                self.in_streams(core, kernels.two_streams, &mut strips, x, &mut out);
            }
            return self.in_streams(core, kernels.one_stream, &mut strips, x, &mut out);
        }
        for (step, sums) in out.chunks_mut(rows).enumerate() {
            let [strip] = self.streams(&strips, step);
            sums.fill(self.bias(strips.start + step));
            (kernels.weight_stationary)(core.isa, strip, x, sums);
            core.progress.tick();
        }
    }

    /// Takes from the front of `strips` and `out` as many as make `N` equal streams.
    fn in_streams<X, const N: usize>(
        &self,
        core: &Core,
        kernel: OutputStationary<X, N>,
        strips: &mut Range<usize>,
        x: &[X],
        out: &mut &mut [Line],
    ) {
        let length = strips.len() / N;
        let out = take(out, N * length);
        for step in 0..length {
            let mut sums = from_fn(|n| self.bias(strips.start + n * length + step));
            kernel(core.isa, &self.streams(strips, step), x, &mut sums);
            (0..N).for_each(|n| out[n * length + step] = sums[n]);
            core.progress.tick();
        }
        strips.start += out.len();
    }

    /// Strip `step` of each of `N` equal streams through `strips`.
    fn streams<const N: usize>(&self, strips: &Range<usize>, step: usize) -> [Strip<'_>; N] {
        let (length, size) = (strips.len() / N, self.strip_bytes);
        let reading = Reading::here();
        let (lead, cache) = (reading.lead(N, self.block_bytes), reading.cache);
        let wanted = ((length - step) * size).saturating_sub(lead);
        let streams = from_fn(|n| {
            let bytes = &self.memory[self.start + (strips.start + n * length + step) * size..];
            Strip {
                bytes: &bytes[..size],
                ahead: bytes.as_ptr().wrapping_add(lead),
                wanted,
                cache,
            }
        });
        if step == 0 {
            for offset in (0..lead).step_by(CACHE_LINE) {
                streams
                    .iter()
                    .for_each(|it| prefetch(it.bytes.as_ptr().wrapping_add(offset), cache));
            }
        }
        streams
    }

    fn bias(&self, strip: usize) -> Line {
        self.bias.get(strip).copied().unwrap_or(Line::ZERO)
    }
}

/// A strip's bytes, and the memory to fetch while they are read.
#[derive(Clone, Copy)]
pub(super) struct Strip<'a> {
    bytes: &'a [u8],
    ahead: *const u8,
    /// How much lies `ahead`. What follows is another task's, and would only take bandwidth.
    wanted: usize,
    cache: Cache,
}

impl<'a> Strip<'a> {
    /// `next` is fetched while `bytes` are read.
    pub(super) fn followed_by(bytes: &'a [u8], next: &[u8]) -> Self {
        Self {
            bytes,
            ahead: next.as_ptr(),
            wanted: next.len(),
            cache: Reading::here().cache,
        }
    }

    /// Fetches what lies ahead of `length` bytes from `offset`.
    #[inline(always)]
    fn prefetch(self, offset: usize, length: usize) {
        if offset < self.wanted {
            for line in 0..length.div_ceil(CACHE_LINE) {
                prefetch(
                    self.ahead.wrapping_add(offset + line * CACHE_LINE),
                    self.cache,
                );
            }
        }
    }
}
