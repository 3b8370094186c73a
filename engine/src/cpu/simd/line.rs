//! The run of values that every kernel works on, whatever the width of its vectors.

use std::ops::{Deref, DerefMut};

use bytemuck::{Pod, Zeroable};
use half::f16;

use super::{Simd, math::exp};

/// Values in a line: whole vectors on every processor, and one block of most quantised formats.
pub(in crate::cpu) const LINE: usize = 32;

/// Vectors in a line on the narrowest processor.
pub(in crate::cpu) const MAX_VECTORS: usize = 8;

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C, align(64))]
pub(in crate::cpu) struct Line(pub [f32; LINE]);

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C, align(64))]
pub(in crate::cpu) struct HalfLine(pub [f16; LINE]);

impl Line {
    pub(in crate::cpu) const ZERO: Self = Self([0.0; LINE]);

    /// Up to a line of `values`, then zeros.
    #[inline(always)]
    pub(in crate::cpu) fn padded(values: &[f32]) -> Self {
        values.first_chunk().map(|whole| Self(*whole)).unwrap_or_else(|| {
            let mut line = Self::ZERO;
            line[..values.len()].copy_from_slice(values);
            line
        })
    }

    /// Copies as much of the line as fits.
    #[inline(always)]
    pub(in crate::cpu) fn copy_to(&self, values: &mut [f32]) {
        match values.first_chunk_mut() {
            Some(whole) => *whole = self.0,
            None => values.copy_from_slice(&self[..values.len()]),
        }
    }

    #[inline(always)]
    pub(in crate::cpu) fn get<S: Simd>(&self, simd: S, vector: usize) -> S::Floats {
        simd.load(&self[vector * S::LANES..])
    }

    #[inline(always)]
    pub(in crate::cpu) fn set<S: Simd>(&mut self, simd: S, vector: usize, values: S::Floats) {
        simd.store(values, &mut self[vector * S::LANES..]);
    }

    /// Adds `factor * other`.
    #[inline(always)]
    pub(in crate::cpu) fn add_scaled<S: Simd>(&mut self, simd: S, factor: f32, other: &Self) {
        for v in 0..S::VECTORS {
            let sum = simd.mul_add(simd.splat(factor), other.get(simd, v), self.get(simd, v));
            self.set(simd, v, sum);
        }
    }

    /// Replaces each `x` by `exp(x - largest)`, and returns a vector that has the same sum.
    #[inline(always)]
    pub(in crate::cpu) fn exponentiate<S: Simd>(&mut self, simd: S, largest: f32) -> S::Floats {
        let mut sum = simd.splat(-0.0);
        for v in 0..S::VECTORS {
            let power = exp(simd, simd.sub(self.get(simd, v), simd.splat(largest)));
            self.set(simd, v, power);
            sum = simd.add(sum, power);
        }
        sum
    }
}

impl Deref for Line {
    type Target = [f32; LINE];

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for Line {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}
