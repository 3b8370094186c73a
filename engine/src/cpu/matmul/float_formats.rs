//! The formats that store each weight by itself.

use super::float::Float;
use crate::cpu::simd::{LINE, Line, Simd};

pub(in crate::cpu) struct F32;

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
    type Column = [u8; 2 * LINE];

    #[inline(always)]
    fn widen<S: Simd>(simd: S, column: &Self::Column, vector: usize) -> S::Floats {
        simd.load_halves(&column[2 * S::LANES * vector..])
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
