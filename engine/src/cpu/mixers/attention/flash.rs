//! A slab of queries against the pages of one KV head, with a running softmax, so that only one
//! page of scores exists at once.

use std::ops::Range;

use super::{cache::HeadCache, q8};
use crate::{
    cpu::{
        matmul::{F16, Strip, multiply_floats},
        simd::{HalfLine, Isa, LINE, Line, Simd, vectorized},
        tasks::Core,
    },
    model::KvFormat,
};

/// How far a score may exceed its query's reference before the sums are rescaled. Its exponential
/// is far from overflow, and it makes rescaling rare.
const HEADROOM: f32 = 2.0;

/// 32 values of each token of a page.
pub(super) type Square = [HalfLine; LINE];

/// One query's softmax so far.
#[derive(Clone, Copy)]
pub(super) struct Softmax {
    /// A score that is near the largest.
    pub reference: f32,
    /// Of `exp(score - reference)`.
    pub sum: f32,
}

impl Default for Softmax {
    /// Finite, so that a query that has seen nothing yet makes no NaN.
    fn default() -> Self {
        Self {
            reference: f32::MIN,
            sum: 0.0,
        }
    }
}

/// The query heads that share a KV head, for consecutive tokens of one sequence.
pub(super) struct Queries<'a> {
    /// A slab, already scaled, with `group` rows for each token.
    pub lines: &'a [Line],
    pub group: usize,
    pub first_position: usize,
    pub window: usize,
    pub cache: &'a HeadCache,
    pub table: &'a [u32],
}

impl Queries<'_> {
    /// Sets the slab `out` to the values in `pages`, weighted by `exp(score - reference)`.
    pub(super) fn attend(
        &self,
        &Core { isa, ref progress }: &Core,
        pages: Range<usize>,
        scores: &mut [Line],
        (out, softmax): (&mut [Line], &mut [Softmax]),
    ) {
        out.fill(Line::ZERO);
        softmax.fill(Softmax::default());
        for index in pages.clone() {
            let (keys, values) = self.cache.page(self.table[index]);
            let (next_keys, _) = self.cache.page(self.table[(pages.end - 1).min(index + 1)]);
            scores.fill(Line::ZERO);
            let ahead = if values.is_empty() { next_keys } else { values };
            match self.cache.format {
                KvFormat::F16 => {
                    multiply_floats::<F16>(isa, Strip::followed_by(keys, ahead), self.lines, scores)
                }
                KvFormat::Q8 => q8::score(isa, keys, ahead, self.lines, scores),
            }
            self.mask(index * LINE, scores);
            vectorized!(isa, |simd| update(simd, scores, out, softmax));
            match self.cache.format {
                KvFormat::F16 if values.is_empty() => weigh_keys(isa, keys, scores, out),
                KvFormat::F16 => weigh_values(isa, values, next_keys, scores, out),
                KvFormat::Q8 => q8::weigh(isa, values, next_keys, scores, out),
            }
            progress.tick();
        }
    }

    /// Hides the keys, from position `start` on, that lie in a query's future or before its window.
    fn mask(&self, start: usize, scores: &mut [Line]) {
        let last_position = self.first_position + scores.len() / self.group - 1;
        if start + LINE <= self.first_position && last_position - start < self.window {
            return;
        }
        let lane = |position: usize| position.saturating_sub(start).min(LINE);
        for (end, lines) in (self.first_position + 1..).zip(scores.chunks_mut(self.group)) {
            for line in lines {
                line[..lane(end.saturating_sub(self.window))].fill(f32::NEG_INFINITY);
                line[lane(end)..].fill(f32::NEG_INFINITY);
            }
        }
    }
}

/// Adds a page's `values` to the slab `out`, by `weights`. `next` is read next.
pub(super) fn weigh_values(
    isa: Isa,
    values: &[u8],
    next: &[u8],
    weights: &[Line],
    out: &mut [Line],
) {
    let strips = values
        .chunks(size_of::<Square>())
        .zip(next.chunks(size_of::<Square>()));
    for ((bytes, next), out) in strips.zip(out.chunks_mut(weights.len())) {
        multiply_floats::<F16>(isa, Strip::followed_by(bytes, next), weights, out);
    }
}

/// Adds the first values of a page's keys to the slab `out`, by `weights`. Turning them into the
/// layout of values costs less than keeping and reading them twice.
fn weigh_keys(isa: Isa, keys: &[u8], weights: &[Line], out: &mut [Line]) {
    let mut turned = Square::default();
    for (square, out) in keys
        .chunks(size_of::<Square>())
        .zip(out.chunks_mut(weights.len()))
    {
        transpose(isa, bytemuck::cast_slice(square), &mut turned);
        let values = Strip::followed_by(bytemuck::cast_slice(&turned), &[]);
        multiply_floats::<F16>(isa, values, weights, out);
    }
}

/// Five riffles transpose a square of 32.
pub(super) fn transpose(isa: Isa, square: &[u16], turned: &mut Square) {
    let mut spare = Square::default();
    riffle(isa, square, turned);
    for _ in 0..2 {
        riffle(isa, bytemuck::cast_slice(turned), &mut spare);
        riffle(isa, bytemuck::cast_slice(&spare), turned);
    }
}

/// Alternates the values of the two halves of `from`.
fn riffle(isa: Isa, from: &[u16], to: &mut Square) {
    let (first, second) = from.split_at(LINE * LINE / 2);
    let pairs: &mut [u32] = bytemuck::cast_slice_mut(to);
    vectorized!(isa, |_| for (pair, (&first, &second)) in
        pairs.iter_mut().zip(first.iter().zip(second))
    {
        *pair = u32::from(first) | u32::from(second) << 16;
    });
}

/// Turns `scores` into weights, and rescales `out` where a query has a new reference.
#[inline(always)]
pub(super) fn update<S: Simd>(
    simd: S,
    scores: &mut [Line],
    out: &mut [Line],
    softmax: &mut [Softmax],
) {
    for (row, (line, softmax)) in scores.iter().zip(softmax.iter_mut()).enumerate() {
        let mut largest = line.get(simd, 0);
        for v in 1..S::VECTORS {
            largest = simd.max(largest, line.get(simd, v));
        }
        let largest = simd.max_lane(largest);
        if largest > softmax.reference + HEADROOM {
            let factor = (softmax.reference - largest).exp();
            *softmax = Softmax {
                reference: largest,
                sum: softmax.sum * factor,
            };
            for line in out[row..].iter_mut().step_by(scores.len()) {
                for value in line.iter_mut() {
                    *value *= factor;
                }
            }
        }
    }
    for (line, softmax) in scores.iter_mut().zip(softmax) {
        softmax.sum += simd.sum_lanes(line.exponentiate(simd, softmax.reference));
    }
}
