//! How the kernels read each format. To add one, describe it here and list it in [`codec`].
#![allow(
    non_camel_case_types,
    clippy::upper_case_acronyms,
    reason = "GGUF's own names"
)]

use std::ops::Range;

use super::{
    Form, Kernel, Kernels,
    float::{self, Float},
    float_formats::{BF16, F16, F32},
    fp8,
    grid_formats::{IQ1_M, IQ1_S, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS},
    integer::{self, Column, Lanes, Quantized, Run, codes, small_float},
    pack::{interleave_blocks, interleave_floats, move_bits},
};
use crate::{
    cpu::simd::{LINE, Simd},
    device::Packer,
    weights::Format,
};

/// How `format` is laid out in strips, and what multiplies them.
pub(super) fn codec(format: Format) -> (Packer, Kernel) {
    fn floats<F: Float>() -> (Packer, Kernel) {
        let kernels = Kernels {
            one_stream: float::output_stationary::<F, 1>,
            two_streams: float::output_stationary::<F, 2>,
            four_streams: Some(float::output_stationary::<F, 4>),
            weight_stationary: float::weight_stationary::<F>,
        };
        (interleave_floats::<F>, Kernel::Float(kernels))
    }
    fn quantized<Q: Quantized>() -> (Packer, Kernel) {
        let kernels = Kernels {
            one_stream: integer::output_stationary::<Q, 1>,
            two_streams: integer::output_stationary::<Q, 2>,
            four_streams: None,
            weight_stationary: integer::weight_stationary::<Q>,
        };
        let form = match Q::MAX_CODE {
            u8::MAX => Form::BytePairs,
            _ => Form::Bytes,
        };
        (interleave_blocks::<Q>, Kernel::Integer(kernels, form))
    }
    match format {
        Format::F32 => floats::<F32>(),
        Format::F16 => floats::<F16>(),
        Format::BF16 => floats::<BF16>(),
        Format::Q8_0 => quantized::<Q8_0>(),
        Format::Q4_0 => quantized::<Q4_0>(),
        Format::Q4_1 => quantized::<Q4_1>(),
        Format::Q5_0 => quantized::<Q5_0>(),
        Format::Q5_1 => quantized::<Q5_1>(),
        Format::IQ4_NL => quantized::<IQ4_NL>(),
        Format::MXFP4 => quantized::<MXFP4>(),
        Format::Q2_K => quantized::<Q2_K>(),
        Format::Q3_K => quantized::<Q3_K>(),
        Format::Q4_K => quantized::<Q4_K>(),
        Format::Q5_K => quantized::<Q5_K>(),
        Format::Q6_K => quantized::<Q6_K>(),
        Format::IQ4_XS => quantized::<IQ4_XS>(),
        Format::IQ3_S => quantized::<IQ3_S>(),
        Format::IQ3_XXS => quantized::<IQ3_XXS>(),
        Format::IQ2_S => quantized::<IQ2_S>(),
        Format::IQ2_XS => quantized::<IQ2_XS>(),
        Format::IQ2_XXS => quantized::<IQ2_XXS>(),
        Format::IQ1_S => quantized::<IQ1_S>(),
        Format::IQ1_M => quantized::<IQ1_M>(),
        Format::Q2_0 => quantized::<Q2_0>(),
        Format::NVFP4 => quantized::<NVFP4<false>>(),
        Format::NVFP4_SCALED => quantized::<NVFP4<true>>(),
        Format::FP8 => (fp8::interleave, Kernel::Float(fp8::KERNELS)),
    }
}

const NIBBLES: u32 = 0x0f0f_0f0f;

/// The values of the IQ4 formats.
const NON_LINEAR: [i8; 16] = [
    -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113,
];

/// Twice each 4-bit float, plus 12.
const FLOAT4: [u8; 16] = [12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0];

/// An f16 scale, then 32 signed bytes.
struct Q8_0;

impl Quantized for Q8_0 {
    const FORMAT: Format = Format::Q8_0;
    const ODD_BYTES: Range<usize> = 0..2;
    const MAX_CODE: u8 = 255;

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, block: Lanes<'_, S>, _: usize) -> Run<S> {
        Run::signed(simd, codes!(simd, |i| block.word(i)), block.odd_half(0))
    }
}

/// From four words: the first 16 weights in their low nibbles, the last in their high.
#[inline(always)]
fn nibbles<S: Simd>(block: Lanes<'_, S>, first: usize, word: usize) -> S::Words {
    block.bits(first + word % 4, word / 4 * 4, NIBBLES)
}

/// An f16 scale, then nibbles.
struct Q4_0;

impl Quantized for Q4_0 {
    const FORMAT: Format = Format::Q4_0;
    const ODD_BYTES: Range<usize> = 0..2;
    const MAX_CODE: u8 = 15;

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, block: Lanes<'_, S>, _: usize) -> Run<S> {
        Run::centered(
            simd,
            codes!(simd, |i| nibbles(block, 0, i)),
            block.odd_half(0),
            8.0,
        )
    }
}

/// An f16 scale and offset, then nibbles.
struct Q4_1;

impl Quantized for Q4_1 {
    const FORMAT: Format = Format::Q4_1;
    const ODD_BYTES: Range<usize> = 0..4;
    const MAX_CODE: u8 = 15;

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, block: Lanes<'_, S>, _: usize) -> Run<S> {
        Run::new(
            codes!(simd, |i| nibbles(block, 0, i)),
            block.odd_half(0),
            Some(block.odd_half(1)),
        )
    }
}

/// From a word of fifth bits, then nibbles.
#[inline(always)]
fn five_bits<S: Simd>(simd: S, block: Lanes<'_, S>) -> [S::Words; 8] {
    codes!(simd, |i| {
        // Four copies of four bits, seven apart, put each bit at the same place in its own byte.
        let bits = block.bits(0, 4 * i, 0xf);
        let bits = simd.or(bits, simd.shift_left(bits, 14));
        let bits = simd.or(simd.shift_left(bits, 4), simd.shift_left(bits, 11));
        simd.or(
            nibbles(block, 1, i),
            simd.and(bits, simd.splat_word(0x1010_1010)),
        )
    })
}

/// Q4_0 with a fifth bit.
struct Q5_0;

impl Quantized for Q5_0 {
    const FORMAT: Format = Format::Q5_0;
    const ODD_BYTES: Range<usize> = 0..2;
    const MAX_CODE: u8 = 31;

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, block: Lanes<'_, S>, _: usize) -> Run<S> {
        Run::centered(simd, five_bits(simd, block), block.odd_half(0), 16.0)
    }
}

/// Q4_1 with a fifth bit.
struct Q5_1;

impl Quantized for Q5_1 {
    const FORMAT: Format = Format::Q5_1;
    const ODD_BYTES: Range<usize> = 0..4;
    const MAX_CODE: u8 = 31;

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, block: Lanes<'_, S>, _: usize) -> Run<S> {
        Run::new(
            five_bits(simd, block),
            block.odd_half(0),
            Some(block.odd_half(1)),
        )
    }
}

/// An exponent, then nibbles that are 4-bit floats.
struct MXFP4;

impl Quantized for MXFP4 {
    const FORMAT: Format = Format::MXFP4;
    const ODD_BYTES: Range<usize> = 0..1;
    const MAX_CODE: u8 = 24;

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, block: Lanes<'_, S>, _: usize) -> Run<S> {
        let power = simd.as_floats(simd.shift_left(block.odd_byte(0), 23));
        let codes = codes!(simd, |i| simd.look_up(FLOAT4, nibbles(block, 0, i)));
        Run::centered(simd, codes, simd.mul(power, simd.splat(0.5)), 12.0)
    }
}

/// An f32 if `SCALED`, four 8-bit scales, then for each of them two words of 4-bit floats.
struct NVFP4<const SCALED: bool>;

impl<const SCALED: bool> Quantized for NVFP4<SCALED> {
    const FORMAT: Format = if SCALED {
        Format::NVFP4_SCALED
    } else {
        Format::NVFP4
    };
    const ODD_BYTES: Range<usize> = 0..0;
    const MAX_CODE: u8 = 24;
    const HALVES: bool = true;

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, block: Lanes<'_, S>, run: usize) -> Run<S> {
        let (first, mut scales) = (usize::from(SCALED), [simd.splat(0.5); 2]);
        for half in 0..2 {
            let scale = small_float::<S, 4, 3>(simd, block.bits(first, 16 * run + 8 * half, 0x7f));
            // The code of NaN comes out as 480 and counts as 0. The largest scale is 448.
            let limit = simd.mul_add(scale, simd.splat(-14.0), simd.splat(14.0 * 480.0));
            scales[half] = simd.mul(scales[half], simd.min(scale, limit));
            if SCALED {
                scales[half] = simd.mul(scales[half], simd.as_floats(block.word(0)));
            }
        }
        let codes = codes!(simd, |i| {
            let word = first + 1 + 4 * run + i / 4 * 2 + i % 2;
            simd.look_up(FLOAT4, block.bits(word, i / 2 % 2 * 4, NIBBLES))
        });
        Run::halves(simd, codes, scales, 12.0)
    }
}

/// An f16 scale, then two bits for each of 64 weights.
struct Q2_0;

impl Quantized for Q2_0 {
    const FORMAT: Format = Format::Q2_0;
    const ODD_BYTES: Range<usize> = 0..2;
    const MAX_CODE: u8 = 3;

    /// Four neighbours share a byte, and must each have their own.
    fn arrange(words: &mut [Column]) {
        for word in words.as_chunks_mut::<1>().0 {
            move_bits(word, |bit| bit / 2 % 4 * 8 + bit / 8 * 2 + bit % 2);
        }
    }

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, block: Lanes<'_, S>, run: usize) -> Run<S> {
        let codes = codes!(simd, |i| block.bits(
            2 * run + i / 4,
            i % 4 * 2,
            0x0303_0303
        ));
        Run::centered(simd, codes, block.odd_half(0), 1.0)
    }
}

#[inline(always)]
fn non_linear<S: Simd>(simd: S, block: Lanes<'_, S>, first: usize) -> [S::Words; 8] {
    codes!(simd, |i| simd
        .look_up(bytemuck::cast(NON_LINEAR), nibbles(block, first, i)))
}

/// An f16 scale, then nibbles that index a table.
struct IQ4_NL;

impl Quantized for IQ4_NL {
    const FORMAT: Format = Format::IQ4_NL;
    const ODD_BYTES: Range<usize> = 0..2;
    const MAX_CODE: u8 = 255;

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, block: Lanes<'_, S>, _: usize) -> Run<S> {
        Run::signed(simd, non_linear(simd, block, 0), block.odd_half(0))
    }
}

/// An f16, the high and the low bits of eight 6-bit scales, then eight runs as in IQ4_NL.
struct IQ4_XS;

impl Quantized for IQ4_XS {
    const FORMAT: Format = Format::IQ4_XS;
    const ODD_BYTES: Range<usize> = 0..4;
    const MAX_CODE: u8 = 255;
    const ODD_HALVES: usize = 1;

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, block: Lanes<'_, S>, run: usize) -> Run<S> {
        let high = simd.shift_right(block.odd_byte(2 + run / 4), run % 4 * 2);
        let steps = join(
            simd,
            simd.and(high, simd.splat_word(3)),
            4,
            block.bits(0, 4 * run, 0xf),
        );
        Run::signed(
            simd,
            non_linear(simd, block, 1 + 4 * run),
            centered_scale(simd, block, steps),
        )
    }
}

/// `high` above `bits` bits of `low`.
#[inline(always)]
fn join<S: Simd>(simd: S, high: S::Words, bits: usize, low: S::Words) -> S::Words {
    simd.or(simd.shift_left(high, bits), low)
}

/// The block's f16 times a 6-bit scale whose zero is 32.
#[inline(always)]
fn centered_scale<S: Simd>(simd: S, block: Lanes<'_, S>, steps: S::Words) -> S::Floats {
    simd.mul(
        simd.sub(simd.to_floats(steps), simd.splat(32.0)),
        block.odd_half(0),
    )
}

/// In the K formats several runs share eight words, each taking `WIDTH` bits of every byte. This
/// gives each run `WIDTH` words of its own, so that all runs unpack with the same shifts.
fn separate_runs<const WIDTH: usize>(words: &mut [Column]) {
    let mask = ((1 << WIDTH) - 1) * 0x0101_0101;
    for words in words.as_chunks_mut::<8>().0 {
        let shared = std::mem::take(words);
        for (run, own) in words.chunks_exact_mut(WIDTH).enumerate() {
            for (word, from) in shared.iter().enumerate() {
                for (to, from) in own[word % WIDTH].iter_mut().zip(from) {
                    *to |= (from >> (run * WIDTH) & mask) << (word / WIDTH * WIDTH);
                }
            }
        }
    }
}

/// `width` bits of four weights of a run that [`separate_runs`] has given its own words.
#[inline(always)]
fn plane<S: Simd>(
    block: Lanes<'_, S>,
    first: usize,
    width: usize,
    run: usize,
    word: usize,
) -> S::Words {
    let mask = ((1 << width) - 1) * 0x0101_0101;
    block.bits(
        first + run * width + word % width,
        word / width * width,
        mask,
    )
}

/// A byte of scale and minimum for every 16, two bits of each weight, then two f16.
struct Q2_K;

impl Quantized for Q2_K {
    const FORMAT: Format = Format::Q2_K;
    const ODD_BYTES: Range<usize> = 80..84;
    const MAX_CODE: u8 = 3;
    const HALVES: bool = true;

    fn arrange(words: &mut [Column]) {
        separate_runs::<2>(&mut words[4..]);
    }

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, block: Lanes<'_, S>, run: usize) -> Run<S> {
        let (mut scales, mut offsets) = ([simd.splat(0.0); 2], [simd.splat(0.0); 2]);
        for half in 0..2 {
            let (word, shift) = (run / 2, run % 2 * 16 + half * 8);
            scales[half] = simd.mul(
                simd.to_floats(block.bits(word, shift, 0xf)),
                block.odd_half(0),
            );
            let minimum = simd.mul(
                simd.to_floats(block.bits(word, shift + 4, 0xf)),
                block.odd_half(1),
            );
            offsets[half] = simd.sub(simd.splat(-0.0), minimum);
        }
        Run {
            codes: codes!(simd, |i| plane(block, 4, 2, run, i)),
            scales,
            offsets: Some(offsets),
        }
    }
}

/// The third bit of each weight, the two below, a 6-bit scale for every 16, and an f16.
struct Q3_K;

impl Quantized for Q3_K {
    const FORMAT: Format = Format::Q3_K;
    const ODD_BYTES: Range<usize> = 108..110;
    const MAX_CODE: u8 = 7;
    const HALVES: bool = true;

    fn arrange(words: &mut [Column]) {
        separate_runs::<1>(&mut words[..8]);
        separate_runs::<2>(&mut words[8..24]);
    }

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, block: Lanes<'_, S>, run: usize) -> Run<S> {
        let codes = codes!(simd, |i| join(
            simd,
            plane(block, 0, 1, run, i),
            2,
            plane(block, 8, 2, run, i)
        ));
        let mut scales = [simd.splat(0.0); 2];
        for half in 0..2 {
            let byte = run % 2 * 16 + half * 8;
            let low = block.bits(24 + run / 2 % 2, byte + run / 4 * 4, 0xf);
            let steps = join(simd, block.bits(26, byte + run / 2 * 2, 3), 4, low);
            scales[half] = centered_scale(simd, block, steps);
        }
        Run::halves(simd, codes, scales, 4.0)
    }
}

/// Two f16, three words of scales, then four bits of each weight.
struct Q4_K;

impl Quantized for Q4_K {
    const FORMAT: Format = Format::Q4_K;
    const ODD_BYTES: Range<usize> = 0..4;
    const MAX_CODE: u8 = 15;

    fn arrange(words: &mut [Column]) {
        arrange_k_scales(words);
        separate_runs::<4>(&mut words[3..]);
    }

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, block: Lanes<'_, S>, run: usize) -> Run<S> {
        with_k_scales(
            simd,
            block,
            run,
            codes!(simd, |i| plane(block, 3, 4, run, i)),
        )
    }
}

/// Q4_K with the fifth bits before the others.
struct Q5_K;

impl Quantized for Q5_K {
    const FORMAT: Format = Format::Q5_K;
    const ODD_BYTES: Range<usize> = 0..4;
    const MAX_CODE: u8 = 31;

    fn arrange(words: &mut [Column]) {
        arrange_k_scales(words);
        separate_runs::<1>(&mut words[3..11]);
        separate_runs::<4>(&mut words[11..]);
    }

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, block: Lanes<'_, S>, run: usize) -> Run<S> {
        let codes = codes!(simd, |i| join(
            simd,
            plane(block, 3, 1, run, i),
            4,
            plane(block, 11, 4, run, i)
        ));
        with_k_scales(simd, block, run, codes)
    }
}

/// Each run has a 6-bit scale and minimum, stored one way for the first four runs and another for
/// the last. This gives every run a byte, with its scale under the top of its minimum, and a nibble
/// of the third word.
fn arrange_k_scales(words: &mut [Column]) {
    for row in 0..LINE {
        let [scales, minimums, rest] = [0, 1, 2].map(|word| words[word][row]);
        words[0][row] = scales & 0x3f3f_3f3f | (minimums & 0x3030_3030) << 2;
        words[1][row] = rest & NIBBLES | scales >> 2 & 0x3030_3030 | minimums & 0xc0c0_c0c0;
        words[2][row] = minimums & NIBBLES | rest & !NIBBLES;
    }
}

#[inline(always)]
fn with_k_scales<S: Simd>(
    simd: S,
    block: Lanes<'_, S>,
    run: usize,
    codes: [S::Words; 8],
) -> Run<S> {
    let byte = simd.shift_right(block.word(run / 4), run % 4 * 8);
    let scale = simd.to_floats(simd.and(byte, simd.splat_word(0x3f)));
    let top = simd.and(simd.shift_right(byte, 2), simd.splat_word(0x30));
    let minimum = simd.to_floats(simd.or(top, block.bits(2, run % 4 * 8 + run / 4 * 4, 0xf)));
    let offset = simd.sub(simd.splat(-0.0), simd.mul(minimum, block.odd_half(1)));
    Run::new(codes, simd.mul(scale, block.odd_half(0)), Some(offset))
}

/// Four bits of each weight, the two above, a signed scale for every 16, and an f16.
struct Q6_K;

impl Quantized for Q6_K {
    const FORMAT: Format = Format::Q6_K;
    const ODD_BYTES: Range<usize> = 208..210;
    const MAX_CODE: u8 = 63;
    const HALVES: bool = true;

    fn arrange(words: &mut [Column]) {
        separate_runs::<4>(&mut words[..32]);
        // The nibbles come as those of runs 0, 2, 1 and 3.
        for word in (4..8).chain(20..24) {
            words.swap(word, word + 4);
        }
        separate_runs::<2>(&mut words[32..48]);
    }

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, block: Lanes<'_, S>, run: usize) -> Run<S> {
        let codes = codes!(simd, |i| join(
            simd,
            plane(block, 32, 2, run, i),
            4,
            plane(block, 0, 4, run, i)
        ));
        // At the top of its word a byte keeps its sign, and is 2^24 times too large.
        let mut scales = [simd.mul(block.odd_half(0), simd.splat(1.0 / (1 << 24) as f32)); 2];
        for half in 0..2 {
            let top = simd.shift_left(block.bits(48 + run / 2, run % 2 * 16 + half * 8, 0xff), 24);
            scales[half] = simd.mul(simd.to_floats(top), scales[half]);
        }
        Run::halves(simd, codes, scales, 32.0)
    }
}
