//! How the kernels read the formats whose weights are points of a grid.
//!
//! Indices are looked up two to a word. A word of four index bytes makes two such *pairs*: its
//! bytes 0 and 2, and its bytes 1 and 3.
#![allow(non_camel_case_types, reason = "GGUF's own names")]

use std::ops::Range;

use super::{
    integer::{Column, Lanes, Quantized, Run, codes, small_float},
    pack::move_bits,
};
use crate::{
    cpu::simd::Simd,
    weights::{Format, grids},
};

/// Each level plus the largest, and from entry 8 on the same for its negative.
const IQ2_CODES: [u8; 16] = [51, 68, 86, 0, 0, 0, 0, 0, 35, 18, 0, 0, 0, 0, 0, 0];
/// The same, halved.
const IQ3_XXS_CODES: [u8; 16] = [33, 37, 41, 45, 49, 53, 57, 62, 29, 25, 21, 17, 13, 9, 5, 0];
const IQ3_S_CODES: [u8; 16] = [8, 9, 10, 11, 12, 13, 14, 15, 7, 6, 5, 4, 3, 2, 1, 0];
/// Eight times each level, shifted up or from entry 8 on down, plus 9.
const IQ1_M_CODES: [u8; 16] = [2, 10, 18, 0, 0, 0, 0, 0, 0, 8, 16, 0, 0, 0, 0, 0];

/// The same bits in both halves of a word.
const fn twice(half: u32) -> u32 {
    half * 0x0001_0001
}

/// The bits of `set` where `mask` has ones, and those of `clear` elsewhere.
#[inline(always)]
fn select<S: Simd>(simd: S, mask: u32, set: S::Words, clear: S::Words) -> S::Words {
    simd.xor(clear, simd.and(simd.xor(set, clear), simd.splat_word(mask)))
}

/// The points of pair `pair` of the index bytes in `low`, with a byte for every fourth weight.
/// The halves of `high` hold the indices' further bits from bit 8 on; their other bits are ignored.
#[inline(always)]
fn points<S: Simd, const N: usize, const BITS: usize>(
    simd: S,
    grid: &grids::Grid<N>,
    low: S::Words,
    pair: usize,
    high: S::Words,
) -> [S::Words; 2] {
    let low = simd.shift_right(low, 8 * pair);
    let indices = if N > 256 {
        select(simd, twice(0xff), low, high)
    } else {
        low
    };
    let both = simd.look_up_pairs(&grid.points, indices);
    [
        select(simd, 0xffff, both, simd.shift_left(both, 16 - BITS)),
        select(
            simd,
            0xffff,
            simd.shift_right(both, 16),
            simd.shift_right(both, BITS),
        ),
    ]
}

/// The level of each weight of a run that is four points of eight, as its index.
#[inline(always)]
fn four_points<S: Simd, const N: usize>(
    simd: S,
    grid: &grids::Grid<N>,
    low: S::Words,
    high: [S::Words; 2],
) -> [S::Words; 8] {
    let pairs = [
        points::<S, N, 2>(simd, grid, low, 0, high[0]),
        points::<S, N, 2>(simd, grid, low, 1, high[1]),
    ];
    codes!(simd, |i| {
        let point = simd.shift_right(pairs[i / 2 % 2][i / 4], i % 2 * 4);
        simd.and(point, simd.splat_word(0x0303_0303))
    })
}

/// The same for eight points of four, whose index bytes are the words from `first` on. `high` has
/// the four pairs' ninth bits side by side in each half.
#[inline(always)]
fn eight_points<S: Simd, const N: usize>(
    simd: S,
    grid: &grids::Grid<N>,
    block: Lanes<'_, S>,
    first: usize,
    high: S::Words,
) -> [S::Words; 8] {
    let mut levels = [high; 8];
    for pair in 0..4 {
        let (low, high) = (
            block.word(first + pair / 2),
            simd.shift_left(high, 8 - pair),
        );
        let both = points::<S, N, 4>(simd, grid, low, pair % 2, high);
        for half in 0..2 {
            levels[pair / 2 * 4 + pair % 2 + 2 * half] =
                simd.and(both[half], simd.splat_word(0x0707_0707));
        }
    }
    levels
}

/// Where the sign of a run's weight goes: to the byte that the weight has in its word of codes.
/// The last weights of the groups of eight get the top nibble.
fn sign_place(weight: usize) -> usize {
    weight % 4 * 8 + weight % 8 / 4 * 4 + weight / 8
}

/// The same for sign `index` of the 28 that a run has when each group leaves out its last.
fn short_sign_place(index: usize) -> usize {
    if index < 28 {
        sign_place(index / 7 * 8 + index % 7)
    } else {
        index
    }
}

/// Puts the four signs that follow from the others into the top nibble.
#[inline(always)]
fn with_parity<S: Simd>(simd: S, word: S::Words) -> S::Words {
    let mut parity = simd.and(word, simd.splat_word(0x0fff_ffff));
    for shift in [16, 8, 4] {
        parity = simd.xor(parity, simd.shift_left(parity, shift));
    }
    select(simd, 0x0fff_ffff, word, parity)
}

#[inline(always)]
fn signed<S: Simd>(
    simd: S,
    table: [u8; 16],
    levels: [S::Words; 8],
    signs: S::Words,
) -> [S::Words; 8] {
    codes!(simd, |i| {
        let signs = match i % 2 {
            0 => simd.shift_left(signs, 3 - i / 2),
            _ => simd.shift_right(signs, 1 + i / 2),
        };
        simd.look_up(table, select(simd, 0x0808_0808, signs, levels[i]))
    })
}

/// Moves fields of `width` bits, one for each index, to the half of their word in which their pair
/// has that index. They stay in the order of the pairs.
fn arrange_high_bits(words: &mut [Column], width: usize) {
    for word in words.as_chunks_mut::<1>().0 {
        move_bits(word, |bit| {
            let index = bit / width;
            index / 2 % 2 * 16 + (index / 4 * 2 + index % 2) * width + bit % width
        });
    }
}

fn arrange_signs<'a>(
    words: impl IntoIterator<Item = &'a mut Column>,
    place: impl Fn(usize) -> usize + Copy,
) {
    for word in words {
        move_bits(std::array::from_mut(word), place);
    }
}

/// `unit * (2 * steps + 1)`.
#[inline(always)]
fn odd_multiple<S: Simd>(simd: S, steps: S::Words, unit: S::Floats) -> S::Floats {
    simd.mul_add(simd.to_floats(steps), simd.add(unit, unit), unit)
}

/// The block's f16 times `factor` and the odd number that `steps` stands for.
#[inline(always)]
fn scale<S: Simd>(simd: S, block: Lanes<'_, S>, steps: S::Words, factor: f32) -> S::Floats {
    odd_multiple(simd, steps, simd.mul(block.odd_half(0), simd.splat(factor)))
}

/// The scales of IQ2_XS and IQ2_S, a nibble for each half of a run, from word `first` on.
#[inline(always)]
fn half_scales<S: Simd>(simd: S, block: Lanes<'_, S>, first: usize, run: usize) -> [S::Floats; 2] {
    let (word, shift) = (first + run / 4, run % 4 * 8);
    [
        scale(simd, block, block.bits(word, shift, 0xf), 0.125),
        scale(simd, block, block.bits(word, shift + 4, 0xf), 0.125),
    ]
}

/// An f16, then for each run a word of indices and one of signs under a scale.
pub(super) struct IQ2_XXS;

impl Quantized for IQ2_XXS {
    const FORMAT: Format = Format::IQ2_XXS;
    const ODD_BYTES: Range<usize> = 0..2;
    const MAX_CODE: u8 = 86;

    fn arrange(words: &mut [Column]) {
        arrange_signs(words[1..].iter_mut().step_by(2), short_sign_place);
    }

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, block: Lanes<'_, S>, run: usize) -> Run<S> {
        let (low, signs) = (block.word(2 * run), block.word(2 * run + 1));
        let levels = four_points(simd, &grids::IQ2_XXS, low, [low; 2]);
        let codes = signed(simd, IQ2_CODES, levels, with_parity(simd, signs));
        let scale = scale(simd, block, simd.shift_right(signs, 28), 0.125);
        Run::centered(simd, codes, scale, 43.0)
    }
}

/// An f16, nine bits of index and seven signs for each point, then the scales.
pub(super) struct IQ2_XS;

impl Quantized for IQ2_XS {
    const FORMAT: Format = Format::IQ2_XS;
    const ODD_BYTES: Range<usize> = 0..2;
    const MAX_CODE: u8 = 86;
    const HALVES: bool = true;

    /// As in IQ2_XXS, with the ninth bits where that has its scale.
    fn arrange(words: &mut [Column]) {
        for run in words[..16].as_chunks_mut::<2>().0 {
            move_bits(run, |bit| match (bit / 16, bit % 16) {
                (point, bit @ ..8) => 8 * point + bit,
                (point, 8) => 60 + point,
                (point, bit) => 32 + sign_place(8 * point + bit - 9),
            });
        }
    }

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, block: Lanes<'_, S>, run: usize) -> Run<S> {
        let signs = block.word(2 * run + 1);
        let mut high = [signs; 2];
        for pair in 0..2 {
            let (first, second) = (
                simd.shift_right(signs, 20 + pair),
                simd.shift_right(signs, 6 + pair),
            );
            high[pair] = select(simd, 0xffff, first, second);
        }
        let levels = four_points(simd, &grids::IQ2_XS, block.word(2 * run), high);
        let codes = signed(simd, IQ2_CODES, levels, with_parity(simd, signs));
        Run::halves(simd, codes, half_scales(simd, block, 16, run), 43.0)
    }
}

/// An f16, eight words of indices, eight of signs, two of high bits and two of scales.
pub(super) struct IQ2_S;

impl Quantized for IQ2_S {
    const FORMAT: Format = Format::IQ2_S;
    const ODD_BYTES: Range<usize> = 0..2;
    const MAX_CODE: u8 = 86;
    const HALVES: bool = true;

    fn arrange(words: &mut [Column]) {
        arrange_signs(&mut words[8..16], sign_place);
        arrange_high_bits(&mut words[16..18], 2);
    }

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, block: Lanes<'_, S>, run: usize) -> Run<S> {
        let high = simd.shift_right(block.word(16 + run / 4), run % 4 * 4);
        let high = [simd.shift_left(high, 8), simd.shift_left(high, 6)];
        let levels = four_points(simd, &grids::IQ2_S, block.word(run), high);
        let codes = signed(simd, IQ2_CODES, levels, block.word(8 + run));
        Run::halves(simd, codes, half_scales(simd, block, 18, run), 43.0)
    }
}

/// An f16, sixteen words of indices, then for each run a word of signs under a scale.
pub(super) struct IQ3_XXS;

impl Quantized for IQ3_XXS {
    const FORMAT: Format = Format::IQ3_XXS;
    const ODD_BYTES: Range<usize> = 0..2;
    const MAX_CODE: u8 = 62;

    fn arrange(words: &mut [Column]) {
        arrange_signs(&mut words[16..], short_sign_place);
    }

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, block: Lanes<'_, S>, run: usize) -> Run<S> {
        let signs = block.word(16 + run);
        let levels = eight_points(simd, &grids::IQ3_XXS, block, 2 * run, signs);
        let codes = signed(simd, IQ3_XXS_CODES, levels, with_parity(simd, signs));
        let scale = scale(simd, block, simd.shift_right(signs, 28), 0.5);
        Run::centered(simd, codes, scale, 31.0)
    }
}

/// An f16, sixteen words of indices, two of high bits, eight of signs and one of scales.
pub(super) struct IQ3_S;

impl Quantized for IQ3_S {
    const FORMAT: Format = Format::IQ3_S;
    const ODD_BYTES: Range<usize> = 0..2;
    const MAX_CODE: u8 = 15;

    fn arrange(words: &mut [Column]) {
        arrange_high_bits(&mut words[16..18], 1);
        arrange_signs(&mut words[18..26], sign_place);
    }

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, block: Lanes<'_, S>, run: usize) -> Run<S> {
        let high = simd.shift_right(block.word(16 + run / 4), run % 4 * 4);
        let levels = eight_points(simd, &grids::IQ3_S, block, 2 * run, high);
        let codes = signed(simd, IQ3_S_CODES, levels, block.word(18 + run));
        let scale = scale(simd, block, block.bits(26, 4 * run, 0xf), 2.0);
        Run::centered(simd, codes, scale, 7.5)
    }
}

/// An f16, eight words of indices, then half a word for each run: high bits, a scale and a sign.
pub(super) struct IQ1_S;

impl Quantized for IQ1_S {
    const FORMAT: Format = Format::IQ1_S;
    const ODD_BYTES: Range<usize> = 0..2;
    const MAX_CODE: u8 = 2;

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, block: Lanes<'_, S>, run: usize) -> Run<S> {
        let (word, shift) = (8 + run / 2, run % 2 * 16);
        let own = block.bits(word, shift, 0xffff);
        let high = select(
            simd,
            0xf_ffff,
            simd.shift_left(own, 8),
            simd.shift_left(own, 18),
        );
        let high = [high, simd.shift_right(high, 3)];
        let codes = four_points(simd, &grids::IQ1, block.word(run), high);
        let scale = scale(simd, block, block.bits(word, shift + 12, 7), 1.0);
        let downwards = simd.to_floats(simd.shift_right(own, 15));
        let zero = simd.mul_add(downwards, simd.splat(-0.25), simd.splat(-0.875));
        Run::new(codes, scale, Some(simd.mul(scale, zero)))
    }
}

/// Eight words of indices, four of high bits and signs, and two of scales with the f16 among them.
pub(super) struct IQ1_M;

impl Quantized for IQ1_M {
    const FORMAT: Format = Format::IQ1_M;
    const ODD_BYTES: Range<usize> = 0..0;
    const MAX_CODE: u8 = 18;
    const HALVES: bool = true;

    /// Gives each word of scales its eight in three bytes, and a byte of the f16 on top.
    fn arrange(words: &mut [Column]) {
        arrange_high_bits(&mut words[8..12], 4);
        for word in words[12..].as_chunks_mut::<1>().0 {
            move_bits(word, |bit| match (bit / 16, bit % 16) {
                (half, bit @ ..12) => 12 * half + bit,
                (half, bit) => 12 + 4 * half + bit,
            });
        }
    }

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, block: Lanes<'_, S>, run: usize) -> Run<S> {
        let nibbles = simd.shift_right(block.word(8 + run / 2), run % 2 * 8);
        let high = [simd.shift_left(nibbles, 8), simd.shift_left(nibbles, 4)];
        let levels = four_points(simd, &grids::IQ1, block.word(run), high);
        let codes = codes!(simd, |i| {
            let nibble = simd.shift_right(nibbles, i / 4 * 16 + i / 2 % 2 * 4);
            let sign = simd.and(nibble, simd.splat_word(8));
            let signs = simd.or(sign, simd.shift_left(sign, 8));
            let signs = simd.or(signs, simd.shift_left(signs, 16));
            simd.look_up(IQ1_M_CODES, simd.or(levels[i], signs))
        });
        let size = simd.or(block.bits(12, 24, 0xff), block.bits(13, 16, 0x7f00));
        let unit = simd.mul(small_float::<S, 5, 10>(simd, size), simd.splat(0.125));
        let unit = simd.as_floats(simd.or(simd.as_words(unit), block.bits(13, 0, 1 << 31)));
        let (word, shift) = (12 + run / 4, run % 4 * 6);
        let scales = [
            odd_multiple(simd, block.bits(word, shift, 7), unit),
            odd_multiple(simd, block.bits(word, shift + 3, 7), unit),
        ];
        Run::halves(simd, codes, scales, 9.0)
    }
}
