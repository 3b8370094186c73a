//! Functions built from a token's operations.

use std::f32::consts::LOG2_E;

use super::Simd;

/// `e^x` to a few units in the last place. It is exactly 0 from -88 down, and stops growing at 88.
#[inline(always)]
pub(in crate::cpu) fn exp<S: Simd>(simd: S, x: S::Floats) -> S::Floats {
    // Adding this rounds to an integer, and leaves that plus the exponent's bias in the low bits.
    const ROUND: f32 = ((3 << 22) + 127) as f32;
    // ln 2 in two parts, the first so short that its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];

    let x = simd.min(simd.splat(88.0), simd.max(simd.splat(-88.0), x));
    let biased = simd.mul_add(x, simd.splat(LOG2_E), simd.splat(ROUND));
    let power = simd.sub(biased, simd.splat(ROUND));
    let rest = simd.mul_add(power, simd.splat(-LN_2[0]), x);
    let rest = simd.mul_add(power, simd.splat(-LN_2[1]), rest);
    let mut series = simd.splat(1.0 / 720.0);
    for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = simd.mul_add(series, rest, simd.splat(coefficient));
    }
    simd.mul(series, simd.as_floats(simd.shift_left(simd.as_words(biased), 23)))
}

#[inline(always)]
pub(in crate::cpu) fn sigmoid<S: Simd>(simd: S, x: S::Floats) -> S::Floats {
    let one = simd.splat(1.0);
    simd.div(one, simd.add(one, exp(simd, simd.sub(simd.splat(0.0), x))))
}
