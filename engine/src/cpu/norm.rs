//! RMS normalisation.

use super::simd::{Isa, LINE, Line, Simd, vectorized};
use crate::model::Norm;

/// Replaces `x` by `gain * x / sqrt(mean(x^2) + epsilon)`.
pub(super) fn normalize(isa: Isa, x: &mut [f32], gain: &[f32], epsilon: f32) {
    vectorized!(isa, |simd| {
        let factor = (sum_of_squares(simd, x) / x.len() as f32 + epsilon)
            .sqrt()
            .recip();
        for (x, gain) in x.iter_mut().zip(gain) {
            *x = *x * factor * gain;
        }
    });
}

/// The same without a gain.
pub(super) fn normalize_plainly(isa: Isa, x: &mut [f32], epsilon: f32) {
    vectorized!(isa, |simd| {
        let factor = (sum_of_squares(simd, x) / x.len() as f32 + epsilon)
            .sqrt()
            .recip();
        x.iter_mut().for_each(|x| *x *= factor);
    });
}

/// Normalises each `run` of `x` apart, with its own part of the gain.
pub(super) fn normalize_runs(isa: Isa, x: &mut [f32], run: usize, norm: &Norm) {
    for (x, gain) in x.chunks_mut(run).zip(norm.gain.chunks(run)) {
        normalize(isa, x, gain, norm.epsilon);
    }
}

pub(super) fn mean_square(isa: Isa, x: &[f32]) -> f32 {
    vectorized!(isa, |simd| sum_of_squares(simd, x)) / x.len() as f32
}

#[inline(always)]
fn sum_of_squares<S: Simd>(simd: S, x: &[f32]) -> f32 {
    let mut sums = [simd.splat(0.0); 2];
    for values in x.chunks(LINE) {
        let line = Line::padded(values);
        for v in 0..S::VECTORS {
            sums[v % 2] = simd.mul_add(line.get(simd, v), line.get(simd, v), sums[v % 2]);
        }
    }
    simd.sum_lanes(simd.add(sums[0], sums[1]))
}
