//! The run of values that every kernel works on, whatever the width of its vectors.

use std::{
    f32::consts::LOG2_E,
    ops::{Deref, DerefMut},
};

use bytemuck::{Pod, Zeroable};
use half::f16;

use super::{Isa, Simd, math::exp2, vectorized};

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
        if let Some(whole) = values.first_chunk() {
            return Self(*whole);
        }
        let mut line = Self::ZERO;
        copy_part(values, &mut line[..values.len()]);
        line
    }

    /// Copies as much of the line as fits.
    #[inline(always)]
    pub(in crate::cpu) fn copy_to(&self, values: &mut [f32]) {
        match values.first_chunk_mut() {
            Some(whole) => *whole = self.0,
            None => copy_part(&self[..values.len()], values),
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
            let excess = simd.sub(self.get(simd, v), simd.splat(largest));
            let power = exp2(simd, simd.mul(excess, simd.splat(LOG2_E)));
            self.set(simd, v, power);
            sum = simd.add(sum, power);
        }
        sum
    }
}

/// Out of line, or the compiler would make every copy of a whole line a call too.
#[cold]
#[inline(never)]
fn copy_part(from: &[f32], to: &mut [f32]) {
    to.copy_from_slice(from);
}

/// Adds `factor` times consecutive `lines` to `sums`.
pub(in crate::cpu) fn add_lines<'a>(
    isa: Isa,
    sums: &mut [f32],
    factor: f32,
    lines: impl Iterator<Item = &'a Line>,
) {
    vectorized!(
        isa,
        |simd| for (sums, line) in sums.chunks_mut(LINE).zip(lines) {
            let mut sum = Line::padded(sums);
            sum.add_scaled(simd, factor, line);
            sum.copy_to(sums);
        }
    );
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
