//! The kernels for quantised weights, which multiply their codes by 8-bit input.
//!
//! A strip holds the first block of its 32 rows, then the second, and so on. Those 32 blocks are
//! interleaved word by word, so a format is unpacked as one row would be, with a row in each lane.

use std::ops::Range;

use super::{Strip, float::Tile, operand::ByteLine};
use crate::{
    cpu::simd::{Isa, LINE, Line, MAX_VECTORS, Simd, vectorized},
    weights::Format,
};

/// One word of a block of each row of a strip.
pub(super) type Column = [u32; LINE];

/// A format whose weights are `scale * code + offset`.
pub(super) trait Quantized {
    const FORMAT: Format;
    /// The bytes at one end of a block that are not read as words: some f16, then single bytes.
    const ODD_BYTES: Range<usize>;
    const ODD_HALVES: usize = (Self::ODD_BYTES.end - Self::ODD_BYTES.start) / 2;
    /// Under 128, or 255: see [`Simd::dot`].
    const MAX_CODE: u8;
    /// Whether each half of a run has a scale and an offset of its own.
    const HALVES: bool = false;

    /// Runs of 32 weights in a block.
    const RUNS: usize = Self::FORMAT.block_values() / LINE;
    /// The size of one block of all the rows of a strip.
    const BYTES: usize = LINE * Self::FORMAT.bytes(Self::FORMAT.block_values());

    /// Moves bits about at load, to make unpacking cheaper.
    fn arrange(_words: &mut [Column]) {}

    /// Run `run` of a block.
    fn unpack<S: Simd>(simd: S, block: Lanes<'_, S>, run: usize) -> Run<S>;
}

/// The eight words of a run's codes, from an expression in the word's index.
macro_rules! codes {
    ($simd:ident, |$word:ident| $code:expr) => {{
        let mut codes = [$simd.splat_word(0); 8];
        for ($word, code) in codes.iter_mut().enumerate() {
            *code = $code;
        }
        codes
    }};
}
pub(super) use codes;

/// The value of a float without a sign, whose exponent has `EXPONENT` bits and whose mantissa has
/// `MANTISSA`. No step meets a subnormal f32, which would stall some processors.
#[inline(always)]
pub(super) fn small_float<S: Simd, const EXPONENT: u32, const MANTISSA: usize>(
    simd: S,
    bits: S::Words,
) -> S::Floats {
    let (bias, raised) = ((1 << (EXPONENT - 1)) - 1, 128 - (1 << EXPONENT));
    let power = |exponent: u32| f32::from_bits(exponent << 23);
    let moved = simd.or(
        simd.shift_left(bits, 23 - MANTISSA),
        simd.splat_word(raised << 23),
    );
    let normal = simd.mul(
        simd.as_floats(moved),
        simd.splat(power(254 - raised - bias)),
    );
    // This is the smaller exactly if the exponent is 0.
    let subnormal = simd.mul_add(normal, simd.splat(2.0), simd.splat(-power(128 - bias)));
    simd.min(normal, subnormal)
}

/// 32 consecutive weights in each lane.
#[derive(Clone, Copy)]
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
        Self {
            codes,
            scales: [scale; 2],
            offsets: offset.map(|offset| [offset; 2]),
        }
    }

    #[inline(always)]
    pub(super) fn zero(simd: S) -> Self {
        Self::new([simd.splat_word(0); 8], simd.splat(0.0), None)
    }

    /// Codes that stand for `scale * (code - zero)`, with a scale for each half.
    #[inline(always)]
    pub(super) fn halves(simd: S, codes: [S::Words; 8], scales: [S::Floats; 2], zero: f32) -> Self {
        let offsets = [
            simd.mul(scales[0], simd.splat(-zero)),
            simd.mul(scales[1], simd.splat(-zero)),
        ];
        Self {
            codes,
            scales,
            offsets: Some(offsets),
        }
    }

    /// Codes that stand for `scale * (code - zero)`.
    #[inline(always)]
    pub(super) fn centered(simd: S, codes: [S::Words; 8], scale: S::Floats, zero: f32) -> Self {
        Self::halves(simd, codes, [scale; 2], zero)
    }

    /// Codes that are signed bytes.
    #[inline(always)]
    pub(super) fn signed(simd: S, mut codes: [S::Words; 8], scale: S::Floats) -> Self {
        if S::SIGNED_BYTES {
            return Self::new(codes, scale, None);
        }
        for code in &mut codes {
            *code = simd.xor(*code, simd.splat_word(0x8080_8080));
        }
        Self::centered(simd, codes, scale, 128.0)
    }

    /// `sum` plus these weights times `x`.
    #[inline(always)]
    fn add_product<Q: Quantized>(&self, simd: S, x: &ByteLine, sum: S::Floats) -> S::Floats {
        let (codes, x_codes) = (&self.codes, x.codes.as_chunks().0);
        let dots = if Q::HALVES {
            [
                simd.dot(&codes[..4], &x_codes[..4], Q::MAX_CODE),
                simd.dot(&codes[4..], &x_codes[4..], Q::MAX_CODE),
            ]
        } else {
            [simd.dot(codes, x_codes, Q::MAX_CODE); 2]
        };
        self.add_dots::<Q>(simd, dots, x, sum)
    }

    /// The same, given the products of the codes. The second is used only with
    /// [`Quantized::HALVES`].
    #[inline(always)]
    pub(super) fn add_dots<Q: Quantized>(
        &self,
        simd: S,
        [low, high]: [S::Words; 2],
        x: &ByteLine,
        mut sum: S::Floats,
    ) -> S::Floats {
        let (low, high) = (simd.to_floats(low), simd.to_floats(high));
        let scaled = if Q::HALVES {
            simd.mul_add(low, self.scales[0], simd.mul(high, self.scales[1]))
        } else {
            simd.mul(low, self.scales[0])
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
    simd: S,
    /// The odd bytes of all 32 rows, then their words.
    bytes: &'a [u8],
    odd_bytes: usize,
    vector: usize,
}

impl<'a, S: Simd> Lanes<'a, S> {
    #[inline(always)]
    pub(super) fn new<Q: Quantized>(simd: S, bytes: &'a [u8], vector: usize) -> Self {
        Self {
            simd,
            bytes,
            odd_bytes: Q::ODD_BYTES.end - Q::ODD_BYTES.start,
            vector,
        }
    }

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
        simd.and(
            simd.shift_right(self.word(index), shift),
            simd.splat_word(mask),
        )
    }

    /// One f16 of the odd bytes.
    #[inline(always)]
    pub(super) fn odd_half(self, index: usize) -> S::Floats {
        self.simd
            .load_halves(&self.bytes[2 * (index * LINE + S::LANES * self.vector)..])
    }

    /// A single one of the odd bytes.
    #[inline(always)]
    pub(super) fn odd_byte(self, index: usize) -> S::Words {
        self.simd
            .load_bytes(&self.bytes[index * LINE + S::LANES * self.vector..])
    }
}

pub(super) fn output_stationary<Q: Quantized, const N: usize>(
    isa: Isa,
    strips: &[Strip<'_>; N],
    x: &[ByteLine],
    sums: &mut [Line; N],
) {
    vectorized!(isa, |simd| pass_strips::<_, Q, N>(simd, *strips, x, sums));
}

pub(super) fn weight_stationary<Q: Quantized>(
    isa: Isa,
    strip: Strip<'_>,
    x: &[ByteLine],
    sums: &mut [Line],
) {
    #[cfg(target_arch = "x86_64")]
    if let (Isa::Avx2(simd), super::integer_tiles::LEAST_ROWS..) = (isa, sums.len()) {
        return super::integer_tiles::multiply::<Q>(simd, strip, x, sums);
    }
    vectorized!(isa, |simd| pass_rows::<_, Q>(simd, strip, x, sums));
}

#[inline(always)]
fn pass_strips<S: Simd, Q: Quantized, const N: usize>(
    simd: S,
    strips: [Strip<'_>; N],
    x: &[ByteLine],
    sums: &mut [Line; N],
) {
    let (mut tile, share) = (
        Tile::<S, N>::load(simd, sums),
        Q::BYTES / (S::VECTORS * Q::RUNS),
    );
    for (index, x) in x.chunks_exact(Q::RUNS).enumerate() {
        for n in 0..N {
            let block = &strips[n].bytes[index * Q::BYTES..][..Q::BYTES];
            for run in 0..Q::RUNS {
                for v in 0..S::VECTORS {
                    strips[n].prefetch(index * Q::BYTES + (run * S::VECTORS + v) * share, share);
                    let weights = Q::unpack(simd, Lanes::new::<Q>(simd, block, v), run);
                    tile.0[n][v] = weights.add_product::<Q>(simd, &x[run], tile.0[n][v]);
                }
            }
        }
    }
    tile.store(simd, sums);
}

/// Unpacks each run once, and passes the rows by it.
#[inline(always)]
fn pass_rows<S: Simd, Q: Quantized>(simd: S, strip: Strip<'_>, x: &[ByteLine], sums: &mut [Line]) {
    let (rows, run_bytes) = (sums.len(), Q::BYTES / Q::RUNS);
    let blocks = strip
        .bytes
        .chunks_exact(Q::BYTES)
        .zip(x.chunks_exact(Q::RUNS * rows));
    for (index, (bytes, x)) in blocks.enumerate() {
        for run in 0..Q::RUNS {
            strip.prefetch(index * Q::BYTES + run * run_bytes, run_bytes);
            let x = &x[run * rows..][..rows];
            for first in (0..S::VECTORS).step_by(S::RUNS_AT_ONCE) {
                let mut runs = [Run::zero(simd); MAX_VECTORS];
                for v in 0..S::RUNS_AT_ONCE {
                    runs[v] = Q::unpack(simd, Lanes::new::<Q>(simd, bytes, first + v), run);
                }
                for (x, sums) in x.iter().zip(sums.iter_mut()) {
                    // A store between two products would make the second load its input again.
                    let mut new = [simd.splat(0.0); MAX_VECTORS];
                    for v in 0..S::RUNS_AT_ONCE {
                        new[v] = runs[v].add_product::<Q>(simd, x, sums.get(simd, first + v));
                    }
                    for v in 0..S::RUNS_AT_ONCE {
                        sums.set(simd, first + v, new[v]);
                    }
                }
            }
        }
    }
}
