//! The kernels for quantised weights, which multiply their codes by 8-bit input.
//!
//! A strip holds the first block of its 32 rows, then the second, and so on. Those 32 blocks are
//! interleaved word by word, so a format is unpacked as one row would be, with a row in each lane.

use std::ops::Range;

use half::f16;

use super::{Strip, dataflow, operand::ByteLine};
use crate::{
    cpu::simd::{Isa, LINE, Line, Simd, vectorized},
    placement::DataflowPolicy,
    weights::Format,
};

/// A format whose weights are `scale * code + offset`.
pub(super) trait Quantized {
    const FORMAT: Format;
    /// The two bytes, one or none of a block that are not part of a word.
    const ODD_BYTES: Range<usize>;
    /// Under 128, or 255: see [`Simd::dot`].
    const MAX_CODE: u8;
    /// Whether each half of a run has a scale and an offset of its own.
    const HALVES: bool = false;

    /// Run `run` of a block.
    fn unpack<S: Simd>(block: Lanes<'_, S>, run: usize) -> Run<S>;
}

/// 32 consecutive weights in each lane.
pub(super) struct Run<S: Simd> {
    /// Four to a word.
    pub codes: [S::Words; 8],
    /// The second is used only with [`Quantized::HALVES`].
    pub scales: [S::Floats; 2],
    pub offsets: Option<[S::Floats; 2]>,
}

impl<S: Simd> Run<S> {
    #[inline(always)]
    pub(super) fn new(codes: [S::Words; 8], scale: S::Floats, offset: Option<S::Floats>) -> Self {
        Self { codes, scales: [scale; 2], offsets: offset.map(|offset| [offset; 2]) }
    }

    /// `sum` plus these weights times `x`.
    #[inline(always)]
    fn add_product<Q: Quantized>(&self, simd: S, x: &ByteLine, mut sum: S::Floats) -> S::Floats {
        let (codes, x_codes) = (&self.codes, x.codes.as_chunks().0);
        let scaled = if Q::HALVES {
            let low = simd.to_floats(simd.dot(&codes[..4], &x_codes[..4], Q::MAX_CODE));
            let high = simd.to_floats(simd.dot(&codes[4..], &x_codes[4..], Q::MAX_CODE));
            simd.mul_add(low, self.scales[0], simd.mul(high, self.scales[1]))
        } else {
            simd.mul(simd.to_floats(simd.dot(codes, x_codes, Q::MAX_CODE)), self.scales[0])
        };
        match self.offsets {
            Some([low, high]) if Q::HALVES => {
                sum = simd.mul_add(low, simd.splat(x.half_sums[0]), sum);
                sum = simd.mul_add(high, simd.splat(x.half_sums[1]), sum);
            }
            Some([offset, _]) => sum = simd.mul_add(offset, simd.splat(x.sum), sum),
            None => {}
        }
        simd.mul_add(scaled, simd.splat(x.scale), sum)
    }
}

/// One block of as many rows as a vector has lanes.
#[derive(Clone, Copy)]
pub(super) struct Lanes<'a, S> {
    pub simd: S,
    /// The odd bytes of all 32 rows, then their words.
    bytes: &'a [u8],
    odd_bytes: usize,
    vector: usize,
}

impl<S: Simd> Lanes<'_, S> {
    /// Counts from the start of the block, and skips its odd bytes.
    #[inline(always)]
    pub(super) fn word(self, index: usize) -> S::Words {
        let start = LINE * (self.odd_bytes + 4 * index) + 4 * S::LANES * self.vector;
        self.simd.load_words(&self.bytes[start..])
    }

    /// `mask` of word `index` once it is shifted right.
    #[inline(always)]
    pub(super) fn bits(self, index: usize, shift: usize, mask: u32) -> S::Words {
        let simd = self.simd;
        simd.and(simd.shift_right(self.word(index), shift), simd.splat_word(mask))
    }

    /// The two odd bytes, as an f16.
    #[inline(always)]
    pub(super) fn odd_half(self) -> S::Floats {
        let halves: &[f16] = bytemuck::cast_slice(&self.bytes[..2 * LINE]);
        self.simd.load_halves(&halves[S::LANES * self.vector..])
    }

    /// The one odd byte, looked up in `table`.
    #[inline(always)]
    pub(super) fn odd_byte(self, table: &[f32; 256]) -> S::Floats {
        let mut values = Line::ZERO;
        for lane in 0..S::LANES {
            values[lane] = table[usize::from(self.bytes[S::LANES * self.vector + lane])];
        }
        values.get(self.simd, 0)
    }
}

/// Adds `strip * x` to `sums`.
pub(super) fn multiply<Q: Quantized>(
    isa: Isa,
    strip: Strip<'_>,
    x: &[ByteLine],
    sums: &mut [Line],
) {
    match dataflow(sums.len(), 1) {
        DataflowPolicy::OutputStationary => vectorized!(isa, |simd| {
            let mut sum = [sums[0]];
            pass::<_, Q>(simd, strip, x, &mut sum);
            sums[0] = sum[0];
        }),
        DataflowPolicy::WeightStationary => {
            vectorized!(isa, |simd| pass::<_, Q>(simd, strip, x, sums));
        }
    }
}

/// Unpacks each run into registers once, and passes the rows by it.
#[inline(always)]
fn pass<S: Simd, Q: Quantized>(simd: S, strip: Strip<'_>, x: &[ByteLine], sums: &mut [Line]) {
    let runs = const { Q::FORMAT.block_values() / LINE };
    let block_bytes = const { LINE * Q::FORMAT.bytes(Q::FORMAT.block_values()) };
    let odd_bytes = const { Q::ODD_BYTES.end - Q::ODD_BYTES.start };
    let (rows, run_bytes) = (sums.len(), block_bytes / runs);
    let blocks = strip.bytes.chunks_exact(block_bytes).zip(x.chunks_exact(runs * rows));
    for (block, (bytes, x)) in blocks.enumerate() {
        for run in 0..runs {
            strip.prefetch(block * block_bytes + run * run_bytes, run_bytes);
            let x = &x[run * rows..][..rows];
            for vector in 0..S::VECTORS {
                let weights = Q::unpack(Lanes { simd, bytes, odd_bytes, vector }, run);
                for (x, sum) in x.iter().zip(sums.iter_mut()) {
                    sum.set(simd, vector, weights.add_product::<Q>(simd, x, sum.get(simd, vector)));
                }
            }
        }
    }
}
