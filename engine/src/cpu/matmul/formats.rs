//! The formats that have tuned kernels. To tune another, describe it here and list it in [`codec`].
#![allow(non_camel_case_types, clippy::upper_case_acronyms, reason = "GGUF's own names")]

use std::ops::Range;

use super::{
    Strip,
    float::{self, Float},
    generic,
    integer::{self, Lanes, Quantized, Run},
    operand::ByteLine,
    pack::{Packer, interleave_blocks, interleave_floats},
};
use crate::{
    cpu::simd::{HalfLine, Isa, LINE, Line, Simd},
    weights::Format,
};

#[derive(Clone, Copy)]
pub(super) enum Kernel {
    Float(fn(Isa, Strip<'_>, &[Line], &mut [Line])),
    Integer(fn(Isa, Strip<'_>, &[ByteLine], &mut [Line])),
    Generic(Format),
}

/// How `format` is laid out in strips, and what multiplies them.
pub(super) fn codec(format: Format) -> (Packer, Kernel) {
    fn floats<F: Float>() -> (Packer, Kernel) {
        (interleave_floats::<F>, Kernel::Float(float::multiply::<F>))
    }
    fn quantized<Q: Quantized>() -> (Packer, Kernel) {
        (interleave_blocks::<Q>, Kernel::Integer(integer::multiply::<Q>))
    }
    match format {
        Format::F32 => floats::<F32>(),
        Format::F16 => floats::<F16>(),
        Format::BF16 => floats::<BF16>(),
        Format::Q8_0 => quantized::<Q8_0>(),
        Format::Q4_0 => quantized::<Q4_0>(),
        Format::Q5_0 => quantized::<Q5_0>(),
        Format::MXFP4 => quantized::<MXFP4>(),
        Format::Q4_K => quantized::<Q4_K>(),
        Format::Q5_K => quantized::<Q5_K>(),
        Format::Q6_K => quantized::<Q6_K>(),
        _ => (generic::pack, Kernel::Generic(format)),
    }
}

pub(super) struct F32;

impl Float for F32 {
    type Value = u32;
    type Column = Line;

    #[inline(always)]
    fn widen<S: Simd>(simd: S, column: &Line, vector: usize) -> S::Floats {
        column.get(simd, vector)
    }
}

pub(in crate::cpu) struct F16;

impl Float for F16 {
    type Value = u16;
    type Column = HalfLine;

    #[inline(always)]
    fn widen<S: Simd>(simd: S, column: &HalfLine, vector: usize) -> S::Floats {
        simd.load_halves(&column.0[vector * S::LANES..])
    }
}

/// Rows `i` and `i + 16` share a word, so that a shift widens one and a mask the other.
pub(super) struct BF16;

impl Float for BF16 {
    type Value = u16;
    type Column = [u8; 2 * LINE];

    const PAIRS: bool = true;

    fn slot(row: usize) -> usize {
        row % (LINE / 2) * 2 + row / (LINE / 2)
    }

    #[inline(always)]
    fn widen<S: Simd>(simd: S, column: &Self::Column, vector: usize) -> S::Floats {
        let words = simd.load_words(&column[vector % (S::VECTORS / 2) * 4 * S::LANES..]);
        simd.as_floats(if vector < S::VECTORS / 2 {
            simd.shift_left(words, 16)
        } else {
            simd.and(words, simd.splat_word(0xffff_0000))
        })
    }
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

const NIBBLES: u32 = 0x0f0f_0f0f;

/// An f16 scale, then 32 signed bytes.
struct Q8_0;

impl Quantized for Q8_0 {
    const FORMAT: Format = Format::Q8_0;
    const ODD_BYTES: Range<usize> = 0..2;
    const MAX_CODE: u8 = 255;

    #[inline(always)]
    fn unpack<S: Simd>(block: Lanes<'_, S>, _: usize) -> Run<S> {
        let (simd, scale) = (block.simd, block.odd_half(0));
        if S::SIGNED_BYTES {
            return Run::new(codes!(simd, |i| block.word(i)), scale, None);
        }
        let codes = codes!(simd, |i| simd.xor(block.word(i), simd.splat_word(0x8080_8080)));
        Run::new(codes, scale, Some(simd.mul(scale, simd.splat(-128.0))))
    }
}

/// An f16 scale, then 16 bytes: the first weights in their low nibbles, the last in their high.
struct Q4_0;

impl Quantized for Q4_0 {
    const FORMAT: Format = Format::Q4_0;
    const ODD_BYTES: Range<usize> = 0..2;
    const MAX_CODE: u8 = 15;

    #[inline(always)]
    fn unpack<S: Simd>(block: Lanes<'_, S>, _: usize) -> Run<S> {
        let (simd, scale) = (block.simd, block.odd_half(0));
        let codes = codes!(simd, |i| block.bits(i % 4, i / 4 * 4, NIBBLES));
        Run::new(codes, scale, Some(simd.mul(scale, simd.splat(-8.0))))
    }
}

/// Q4_0 with a word of fifth bits before the nibbles. Files hold it in place of Q4_K where rows
/// are not multiples of 256.
struct Q5_0;

impl Quantized for Q5_0 {
    const FORMAT: Format = Format::Q5_0;
    const ODD_BYTES: Range<usize> = 0..2;
    const MAX_CODE: u8 = 31;

    #[inline(always)]
    fn unpack<S: Simd>(block: Lanes<'_, S>, _: usize) -> Run<S> {
        let (simd, scale) = (block.simd, block.odd_half(0));
        let codes = codes!(simd, |i| {
            // Four copies of four bits, seven apart, put each at the bottom of its own byte.
            let bits = block.bits(0, 4 * i, 0xf);
            let bits = simd.or(bits, simd.shift_left(bits, 14));
            let bits = simd.or(simd.shift_left(bits, 4), simd.shift_left(bits, 11));
            let high = simd.and(bits, simd.splat_word(0x1010_1010));
            simd.or(block.bits(1 + i % 4, i / 4 * 4, NIBBLES), high)
        });
        Run::new(codes, scale, Some(simd.mul(scale, simd.splat(-16.0))))
    }
}

/// An exponent, then nibbles as in Q4_0, each of which is a 4-bit float.
struct MXFP4;

impl Quantized for MXFP4 {
    const FORMAT: Format = Format::MXFP4;
    const ODD_BYTES: Range<usize> = 0..1;
    const MAX_CODE: u8 = 24;

    #[inline(always)]
    fn unpack<S: Simd>(block: Lanes<'_, S>, _: usize) -> Run<S> {
        // Twice each float, plus 12.
        const TABLE: [u8; 16] = [12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0];
        let simd = block.simd;
        let power = simd.as_floats(simd.shift_left(block.odd_byte(), 23));
        let codes = codes!(simd, |i| simd.look_up(TABLE, block.bits(i % 4, i / 4 * 4, NIBBLES)));
        Run::new(codes, simd.mul(power, simd.splat(0.5)), Some(simd.mul(power, simd.splat(-6.0))))
    }
}

/// Two f16, three words of scales, then 32 bytes for each two runs.
struct Q4_K;

impl Quantized for Q4_K {
    const FORMAT: Format = Format::Q4_K;
    const ODD_BYTES: Range<usize> = 0..4;
    const MAX_CODE: u8 = 15;

    #[inline(always)]
    fn unpack<S: Simd>(block: Lanes<'_, S>, run: usize) -> Run<S> {
        let simd = block.simd;
        with_k_scales(block, run, codes!(simd, |i| k_nibbles(block, 3, run, i)))
    }
}

/// Q4_K with 32 bytes of fifth bits before the nibbles.
struct Q5_K;

impl Quantized for Q5_K {
    const FORMAT: Format = Format::Q5_K;
    const ODD_BYTES: Range<usize> = 0..4;
    const MAX_CODE: u8 = 31;

    #[inline(always)]
    fn unpack<S: Simd>(block: Lanes<'_, S>, run: usize) -> Run<S> {
        let simd = block.simd;
        let codes = codes!(simd, |i| {
            let high = block.bits(3 + i, run, 0x0101_0101);
            simd.or(k_nibbles(block, 11, run, i), simd.shift_left(high, 4))
        });
        with_k_scales(block, run, codes)
    }
}

#[inline(always)]
fn k_nibbles<S: Simd>(block: Lanes<'_, S>, first: usize, run: usize, word: usize) -> S::Words {
    block.bits(first + run / 2 * 8 + word, run % 2 * 4, NIBBLES)
}

/// Each run has a 6-bit scale and minimum. Those of the last four borrow bits from the first four.
#[inline(always)]
fn with_k_scales<S: Simd>(block: Lanes<'_, S>, run: usize, codes: [S::Words; 8]) -> Run<S> {
    let (simd, byte) = (block.simd, run % 4 * 8);
    let mut factors = [simd.splat(0.0); 2];
    for (which, factor) in factors.iter_mut().enumerate() {
        let steps = if run < 4 {
            block.bits(which, byte, 0x3f)
        } else {
            simd.or(block.bits(which, byte + 2, 0x30), block.bits(2, byte + 4 * which, 0x0f))
        };
        *factor = simd.mul(simd.to_floats(steps), block.odd_half(which));
    }
    Run::new(codes, factors[0], Some(simd.sub(simd.splat(-0.0), factors[1])))
}

/// 128 bytes of nibbles, 64 of the two bits above them, a signed scale for every 16, and an f16.
struct Q6_K;

impl Quantized for Q6_K {
    const FORMAT: Format = Format::Q6_K;
    const ODD_BYTES: Range<usize> = 208..210;
    const MAX_CODE: u8 = 63;
    const HALVES: bool = true;

    #[inline(always)]
    fn unpack<S: Simd>(block: Lanes<'_, S>, run: usize) -> Run<S> {
        let (simd, half, quarter) = (block.simd, run / 4, run % 4);
        let codes = codes!(simd, |i| {
            let low = block.bits(half * 16 + quarter % 2 * 8 + i, quarter / 2 * 4, NIBBLES);
            let high = block.bits(32 + half * 8 + i, quarter * 2, 0x0303_0303);
            simd.or(low, simd.shift_left(high, 4))
        });
        let (mut scales, mut offsets) = ([simd.splat(0.0); 2], [simd.splat(0.0); 2]);
        for i in 0..2 {
            // At the top of its word a byte keeps its sign, and is 2^24 times too large.
            let top = simd.shift_left(block.bits(48 + run / 2, run % 2 * 16 + i * 8, 0xff), 24);
            let step = simd.mul(block.odd_half(0), simd.splat(1.0 / (1 << 24) as f32));
            scales[i] = simd.mul(simd.to_floats(top), step);
            offsets[i] = simd.mul(scales[i], simd.splat(-32.0));
        }
        Run { codes, scales, offsets: Some(offsets) }
    }
}
