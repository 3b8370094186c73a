//! Pages of 8-bit keys and values. They are laid out as f16 pages are, and widened a square at a
//! time for the same kernels.

use bytemuck::{Pod, Zeroable, cast_slice};
use half::{f16, slice::HalfFloatSliceExt};

use crate::cpu::{
    matmul::{F32, Strip, multiply_floats},
    simd::{HalfLine, Isa, LINE, Line, Simd, vectorized},
};

const LARGEST_CODE: f32 = 127.0;

/// Is added to each code, since vectors are loaded from unsigned bytes.
const OFFSET: f32 = 128.0;

/// 32 values of each token of a page. A key's lie in one lane of each row, and a value's in one row.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Square {
    codes: [[u8; LINE]; LINE],
    /// Each token's largest magnitude.
    scales: HalfLine,
}

impl Square {
    /// The codes of up to 32 `values` of `token`, whose scale it keeps. They are always finite.
    fn quantize(&mut self, token: usize, values: &[f32]) -> [u8; LINE] {
        let largest = values.iter().fold(0.0, |largest, x| x.abs().max(largest));
        let scale = f16::from_f32(largest.min(f16::MAX.into()));
        self.scales.0[token] = scale;
        let factor = LARGEST_CODE / f32::from(scale).max(f32::MIN_POSITIVE * OFFSET);
        let code = |x: f32| ((x * factor).clamp(-LARGEST_CODE, LARGEST_CODE) + OFFSET + 0.5) as u8;
        Line::padded(values).map(code)
    }

    fn steps(&self) -> Line {
        let mut steps = Line::ZERO;
        self.scales.0.convert_to_f32_slice(&mut steps[..]);
        Line(steps.map(|scale| scale * LARGEST_CODE.recip()))
    }

    /// `steps` gives what a code counts for in each lane of a row.
    #[inline(always)]
    fn widen<S: Simd>(&self, simd: S, steps: impl Fn(usize) -> Line, to: &mut [Line; LINE]) {
        for (row, (codes, line)) in self.codes.iter().zip(to).enumerate() {
            let steps = steps(row);
            for v in 0..S::VECTORS {
                let codes = simd.to_floats(simd.load_bytes(&codes[v * S::LANES..]));
                line.set(
                    simd,
                    v,
                    simd.mul(simd.sub(codes, simd.splat(OFFSET)), steps.get(simd, v)),
                );
            }
        }
    }
}

pub(super) fn store(
    keys: &mut [Square],
    values: &mut [Square],
    token: usize,
    key: &[f32],
    value: &[f32],
) {
    for (square, key) in keys.iter_mut().zip(key.chunks(LINE)) {
        let codes = square.quantize(token, key);
        square
            .codes
            .iter_mut()
            .zip(codes)
            .for_each(|(row, code)| row[token] = code);
    }
    for (square, value) in values.iter_mut().zip(value.chunks(LINE)) {
        square.codes[token] = square.quantize(token, value);
    }
}

/// Adds the products of a page's `keys` and the slab `queries` to `scores`. `next` is read next.
pub(super) fn score(isa: Isa, keys: &[u8], next: &[u8], queries: &[Line], scores: &mut [Line]) {
    let mut widened = [Line::ZERO; LINE];
    for ((square, next), queries) in squares(keys, next).zip(queries.chunks(scores.len())) {
        let steps = square.steps();
        vectorized!(isa, |simd| square.widen(simd, |_| steps, &mut widened));
        multiply_floats::<F32>(
            isa,
            Strip::followed_by(cast_slice(&widened), next),
            queries,
            scores,
        );
    }
}

/// Adds a page's `values` to the slab `out`, by `weights`. `next` is read next.
pub(super) fn weigh(isa: Isa, values: &[u8], next: &[u8], weights: &[Line], out: &mut [Line]) {
    let mut widened = [Line::ZERO; LINE];
    for ((square, next), out) in squares(values, next).zip(out.chunks_mut(weights.len())) {
        let steps = square.steps();
        vectorized!(isa, |simd| square.widen(
            simd,
            |token| Line([steps[token]; LINE]),
            &mut widened
        ));
        multiply_floats::<F32>(
            isa,
            Strip::followed_by(cast_slice(&widened), next),
            weights,
            out,
        );
    }
}

/// Each square of `bytes`, with the part of `next` to fetch meanwhile.
fn squares<'a>(bytes: &'a [u8], next: &'a [u8]) -> impl Iterator<Item = (&'a Square, &'a [u8])> {
    cast_slice(bytes)
        .iter()
        .zip(next.chunks(size_of::<Square>()))
}
