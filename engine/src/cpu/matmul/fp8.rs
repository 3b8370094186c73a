//! The kernels for FP8. They turn one block at a time into f16, which loses nothing, and leave the
//! product to the kernels for floats.
//!
//! A strip's block is a line of scales, then pairs of columns: two bytes of each row in turn.

use super::{Kernels, SLAB_ROWS, Strip, float, float_formats::F16};
use crate::{
    cpu::simd::{Isa, LINE, Line, Simd, vectorized},
    weights::Format,
};

const VALUES: usize = Format::FP8.block_values();
const SCALE_BYTES: usize = size_of::<f32>();
const BLOCK_BYTES: usize = LINE * Format::FP8.bytes(VALUES);
const PAIR_BYTES: usize = 2 * LINE;
/// An f16 with the same exponent bits as an E4M3 is this much smaller.
const EXPONENT_GAP: f32 = 256.0;

pub(super) const KERNELS: Kernels<Line> = Kernels {
    one_stream: output_stationary::<1>,
    two_streams: output_stationary::<2>,
    four_streams: None,
    weight_stationary,
};

pub(super) fn interleave(rows: &[u8], row_bytes: usize, strip: &mut [u8]) {
    let size = BLOCK_BYTES / LINE;
    for (index, all_rows) in strip.chunks_exact_mut(BLOCK_BYTES).enumerate() {
        let (scales, pairs) = all_rows.split_at_mut(LINE * SCALE_BYTES);
        let pairs = pairs.as_chunks_mut::<2>().0.as_chunks_mut::<LINE>().0;
        for (row, bytes) in rows.chunks_exact(row_bytes).take(LINE).enumerate() {
            let (scale, weights) = bytes[index * size..][..size].split_at(SCALE_BYTES);
            scales[row * SCALE_BYTES..][..SCALE_BYTES].copy_from_slice(scale);
            for (all, own) in pairs.iter_mut().zip(weights.as_chunks().0) {
                all[row] = *own;
            }
        }
    }
}

fn output_stationary<const N: usize>(
    isa: Isa,
    strips: &[Strip<'_>; N],
    x: &[Line],
    sums: &mut [Line; N],
) {
    for (strip, sum) in strips.iter().zip(sums.chunks_mut(1)) {
        multiply(isa, *strip, x, &mut [Line::ZERO], sum);
    }
}

fn weight_stationary(isa: Isa, strip: Strip<'_>, x: &[Line], sums: &mut [Line]) {
    multiply(
        isa,
        strip,
        x,
        &mut [Line::ZERO; SLAB_ROWS][..sums.len()],
        sums,
    );
}

/// `unscaled` is room for each row's sums over one block, and holds zeros.
fn multiply(isa: Isa, strip: Strip<'_>, x: &[Line], unscaled: &mut [Line], sums: &mut [Line]) {
    let mut halves = [Line::ZERO; VALUES / 2];
    let inputs = x.chunks_exact(VALUES / LINE * sums.len());
    for (index, (block, x)) in strip
        .bytes
        .chunks_exact(BLOCK_BYTES)
        .zip(inputs)
        .enumerate()
    {
        let (scales, pairs) = block.split_at(LINE * SCALE_BYTES);
        strip.prefetch(index * BLOCK_BYTES, scales.len());
        vectorized!(
            isa,
            |simd| for (pair, line) in halves.iter_mut().enumerate() {
                strip.prefetch(
                    index * BLOCK_BYTES + scales.len() + pair * PAIR_BYTES,
                    PAIR_BYTES,
                );
                widen(simd, &pairs[pair * PAIR_BYTES..][..PAIR_BYTES], line);
            }
        );
        let widened = Strip::followed_by(bytemuck::cast_slice(&halves), &[]);
        float::weight_stationary::<F16>(isa, widened, x, unscaled);
        vectorized!(isa, |simd| add_scaled(simd, scales, unscaled, sums));
    }
}

/// Writes two columns of f16 into the bytes of `line`.
#[inline(always)]
fn widen<S: Simd>(simd: S, pair: &[u8], line: &mut Line) {
    for v in 0..S::VECTORS / 2 {
        let words = simd.load_words(&pair[4 * S::LANES * v..]);
        for (column, tops) in [simd.shift_left(words, 8), words].into_iter().enumerate() {
            let size = simd.and(simd.shift_right(tops, 1), simd.splat_word(0x3f80_3f80));
            let halves = simd.or(size, simd.and(tops, simd.splat_word(0x8000_8000)));
            line.set(simd, column * S::VECTORS / 2 + v, simd.as_floats(halves));
        }
    }
}

/// Adds `unscaled` times `scales` to `sums`, and clears it.
#[inline(always)]
fn add_scaled<S: Simd>(simd: S, scales: &[u8], unscaled: &mut [Line], sums: &mut [Line]) {
    for v in 0..S::VECTORS {
        let scale = simd.as_floats(simd.load_words(&scales[4 * S::LANES * v..]));
        let scale = simd.mul(scale, simd.splat(EXPONENT_GAP));
        for (unscaled, sums) in unscaled.iter_mut().zip(&mut *sums) {
            sums.set(
                simd,
                v,
                simd.mul_add(unscaled.get(simd, v), scale, sums.get(simd, v)),
            );
            unscaled.set(simd, v, simd.splat(0.0));
        }
    }
}
