//! Functions built from a token's operations.

use std::f32::consts::LOG2_E;

use super::Simd;

/// `2^x` to about one part in five million, for `x` up to 127. It is exactly 0 from -127 down.
#[inline(always)]
pub(super) fn exp2<S: Simd>(simd: S, x: S::Floats) -> S::Floats {
    // Adding this rounds to an integer, and leaves that plus the exponent's bias in the low bits.
    const ROUND: f32 = ((3 << 22) + 127) as f32;
    // A least-squares fit between -0.5 and 0.5, the highest power first.
    #[allow(
        clippy::approx_constant,
        reason = "the fit is better than ln 2 would be"
    )]
    const POLYNOMIAL: [f32; 6] = [
        0.001_321_867_7,
        0.009_671_708,
        0.055_508_93,
        0.240_222_38,
        0.693_146_9,
        1.0,
    ];

    let x = simd.max(simd.splat(-127.0), x);
    let biased = simd.add(x, simd.splat(ROUND));
    let fraction = simd.sub(x, simd.sub(biased, simd.splat(ROUND)));
    let mut power = simd.splat(POLYNOMIAL[0]);
    for &coefficient in &POLYNOMIAL[1..] {
        power = simd.mul_add(power, fraction, simd.splat(coefficient));
    }
    simd.mul(
        power,
        simd.as_floats(simd.shift_left(simd.as_words(biased), 23)),
    )
}

#[inline(always)]
pub(in crate::cpu) fn sigmoid<S: Simd>(simd: S, x: S::Floats) -> S::Floats {
    let (one, exponent) = (simd.splat(1.0), simd.mul(x, simd.splat(-LOG2_E)));
    simd.div(
        one,
        simd.add(one, exp2(simd, simd.min(simd.splat(100.0), exponent))),
    )
}
