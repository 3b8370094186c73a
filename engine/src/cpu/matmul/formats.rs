//! The formats that have tuned kernels. To tune another, describe it here and list it in [`codec`].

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
        _ => (generic::pack, Kernel::Generic(format)),
    }
}

pub(super) struct F32;

impl Float for F32 {
    type Column = Line;

    #[inline(always)]
    fn widen<S: Simd>(simd: S, column: &Line, vector: usize) -> S::Floats {
        column.get(simd, vector)
    }
}

pub(in crate::cpu) struct F16;

impl Float for F16 {
    type Column = HalfLine;

    #[inline(always)]
    fn widen<S: Simd>(simd: S, column: &HalfLine, vector: usize) -> S::Floats {
        simd.load_halves(&column.0[vector * S::LANES..])
    }
}

/// Rows `i` and `i + 16` share a word, so that a shift widens one and a mask the other.
pub(super) struct BF16;

impl Float for BF16 {
    type Column = [u8; 2 * LINE];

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
        let (simd, scale) = (block.simd, block.odd_half());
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
        let (simd, scale) = (block.simd, block.odd_half());
        let codes = codes!(simd, |i| block.bits(i % 4, i / 4 * 4, NIBBLES));
        Run::new(codes, scale, Some(simd.mul(scale, simd.splat(-8.0))))
    }
}
