//! A slab of queries against the pages of one KV head, with a running softmax, so that only a few
//! pages of scores exist at once.

use std::ops::Range;

use super::cache::HeadCache;
use crate::cpu::{
    matmul::{F16, Strip, multiply_floats},
    simd::{HalfLine, Isa, LINE, Line, Simd, vectorized},
    tasks::Progress,
};

/// Pages scored between two updates of the running softmax.
pub(super) const PAGES_AT_ONCE: usize = 8;

/// One query's softmax so far.
#[derive(Clone, Copy)]
pub(super) struct Softmax {
    pub largest: f32,
    /// Of `exp(score - largest)`.
    pub sum: f32,
}

impl Default for Softmax {
    /// Finite, so that a query that has seen nothing yet makes no NaN.
    fn default() -> Self {
        Self { largest: f32::MIN, sum: 0.0 }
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
    /// Sets the slab `out` to the values in `pages`, weighted by `exp(score - largest)`.
    pub(super) fn attend(
        &self,
        isa: Isa,
        pages: Range<usize>,
        scores: &mut [Line],
        (out, softmax): (&mut [Line], &mut [Softmax]),
        progress: &Progress,
    ) {
        let rows = softmax.len();
        out.fill(Line::ZERO);
        softmax.fill(Softmax::default());
        let page = |index: usize| self.cache.page(self.table[index.min(pages.end - 1)]);
        for first in pages.clone().step_by(PAGES_AT_ONCE) {
            let end = pages.end.min(first + PAGES_AT_ONCE);
            let scores = &mut scores[..(end - first) * rows];
            for (index, scores) in (first..).zip(scores.chunks_mut(rows)) {
                let next = if index + 1 < end { page(index + 1).0 } else { page(first).1 };
                let keys = Strip { bytes: page(index).0, ahead: next.as_ptr() };
                scores.fill(Line::ZERO);
                multiply_floats::<F16>(isa, keys, self.lines, scores);
                self.mask(index * LINE, scores);
            }
            vectorized!(isa, |simd| update(simd, scores, out, softmax));
            for (index, weights) in (first..).zip(scores.chunks(rows)) {
                let next = if index + 1 < end { page(index + 1).1 } else { page(end).0 };
                let strip_bytes = size_of::<[HalfLine; LINE]>();
                let strips = page(index).1.chunks(strip_bytes).zip(next.chunks(strip_bytes));
                for ((bytes, next), out) in strips.zip(out.chunks_mut(rows)) {
                    let values = Strip { bytes, ahead: next.as_ptr() };
                    multiply_floats::<F16>(isa, values, weights, out);
                }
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

/// Turns `scores` into weights, and rescales `out` where a query has a new largest score.
#[inline(always)]
fn update<S: Simd>(simd: S, scores: &mut [Line], out: &mut [Line], softmax: &mut [Softmax]) {
    let rows = softmax.len();
    for (row, softmax) in softmax.iter_mut().enumerate() {
        let mut largest = simd.splat(softmax.largest);
        for line in scores[row..].iter().step_by(rows) {
            let mut in_line = line.get(simd, 0);
            for v in 1..S::VECTORS {
                in_line = simd.max(in_line, line.get(simd, v));
            }
            largest = simd.max(largest, in_line);
        }
        let largest = simd.max_lane(largest);
        if largest > softmax.largest && softmax.sum > 0.0 {
            let factor = (softmax.largest - largest).exp();
            softmax.sum *= factor;
            for line in out[row..].iter_mut().step_by(rows) {
                for value in line.iter_mut() {
                    *value *= factor;
                }
            }
        }
        let mut sum = simd.splat(0.0);
        for line in scores[row..].iter_mut().step_by(rows) {
            sum = simd.add(sum, line.exponentiate(simd, largest));
        }
        *softmax = Softmax { largest, sum: softmax.sum + simd.sum_lanes(sum) };
    }
}
