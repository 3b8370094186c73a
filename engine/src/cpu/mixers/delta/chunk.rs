//! One head's state, advanced by a chunk of tokens at a time.
//!
//! Token `t` adds `outer(k[t], u[t])` to the state. With `S` the state before the chunk, and
//! `D(s, t)` the product of the decays after token `s` up to token `t`:
//!
//! ```text
//! u[t] = strength[t] * (v[t] - k[t] D(start, t) S - sum over s < t of (k[t] D(s, t) k[s]) u[s])
//! y[t] = q[t] D(start, t) S + sum over s <= t of (q[t] D(s, t) k[s]) u[s]
//! S    = D(start, end) S + sum over s of outer(D(s, end) k[s], u[s])
//! ```
//!
//! So a chunk reads the state twice and writes it once, and nothing is divided by a decay.

use std::ops::Range;

use crate::{
    cpu::{
        simd::{LINE, Line, MAX_VECTORS, Simd, vectorized},
        tasks::Core,
    },
    limits::SHORT_SPAN_ROWS,
    model::{DeltaRule, MAX_KEY_SIZE},
};

/// The most tokens whose sums all fit in registers.
const CHUNK_TOKENS: usize = 4;

/// One head's operands, among those of a whole step.
pub(super) struct Head<'a> {
    pub block: &'a DeltaRule,
    pub index: usize,
    pub convolved: &'a [f32],
    pub rates: &'a [f32],
}

/// One head's operands for one row.
struct Token<'a> {
    query: &'a [f32],
    key: &'a [f32],
    value: &'a [f32],
    strength: f32,
    /// One factor, or one for each value of the key.
    decays: &'a [f32],
}

/// What `N` tokens need for 32 rows of the state.
#[derive(Clone, Copy)]
struct Rows<const N: usize> {
    /// `k[t] D(start, t)` and `q[t] D(start, t)`.
    keys: [Line; N],
    queries: [Line; N],
    /// `D(s, end) k[s]`.
    written: [Line; N],
    /// `D(start, end)`.
    kept: Line,
}

struct Chunk<const N: usize> {
    rows: [Rows<N>; MAX_KEY_SIZE / LINE],
    /// `k[t] D(s, t) k[s]` and `q[t] D(s, t) k[s]`, by `t` and then `s`.
    key_overlaps: [[f32; N]; N],
    query_overlaps: [[f32; N]; N],
    strengths: [f32; N],
}

impl Head<'_> {
    /// Takes `rows` into `state`, and writes each one's `q S` to `out`.
    pub(super) fn scan(
        &self,
        core: &Core,
        rows: Range<usize>,
        state: &mut [Line],
        out: &mut [Line],
    ) {
        // Chunks round differently from single tokens.
        let chunked = match rows.len() {
            ..=SHORT_SPAN_ROWS => 0,
            tokens => tokens / CHUNK_TOKENS * CHUNK_TOKENS,
        };
        let strips = out.len() / rows.len();
        let (middle, (first, rest)) = (rows.start + chunked, out.split_at_mut(chunked * strips));
        if chunked > 0 {
            self.scan_by::<CHUNK_TOKENS>(core, rows.start..middle, state, first);
        }
        self.scan_by::<1>(core, middle..rows.end, state, rest);
    }

    fn scan_by<const N: usize>(
        &self,
        core: &Core,
        rows: Range<usize>,
        state: &mut [Line],
        out: &mut [Line],
    ) {
        let (key_size, strips) = (self.block.key_size, self.block.head_size.div_ceil(LINE));
        let mut chunk = Chunk::<N>::EMPTY;
        for (first, out) in rows.step_by(N).zip(out.chunks_mut(N * strips)) {
            let tokens: [_; N] = std::array::from_fn(|t| self.token(first + t));
            vectorized!(core.isa, |simd| chunk.prepare(simd, &tokens));
            for (strip, state) in state.chunks_mut(key_size).enumerate() {
                let mut lines = tokens
                    .each_ref()
                    .map(|it| Line::padded(&it.value[strip * LINE..]));
                vectorized!(core.isa, |simd| chunk.advance(simd, state, &mut lines));
                for t in 0..N {
                    out[t * strips + strip] = lines[t];
                }
            }
            core.progress.tick();
        }
    }

    fn token(&self, row: usize) -> Token<'_> {
        let (block, decays) = (self.block, self.block.decays_per_head());
        let convolved = &self.convolved[row * block.channels()..];
        let keys = &convolved[block.key_head_of(self.index) * block.key_size..];
        let values = &convolved[2 * block.key_width()..];
        let rates = &self.rates[row * block.heads * (1 + decays)..];
        Token {
            query: &keys[..block.key_size],
            key: &keys[block.key_width()..][..block.key_size],
            value: &values[self.index * block.head_size..][..block.head_size],
            strength: rates[self.index],
            decays: &rates[block.heads + self.index * decays..][..decays],
        }
    }
}

impl<const N: usize> Chunk<N> {
    const EMPTY: Self = Self {
        rows: [Rows {
            keys: [Line::ZERO; N],
            queries: [Line::ZERO; N],
            written: [Line::ZERO; N],
            kept: Line::ZERO,
        }; MAX_KEY_SIZE / LINE],
        key_overlaps: [[0.0; N]; N],
        query_overlaps: [[0.0; N]; N],
        strengths: [0.0; N],
    };

    #[inline(always)]
    fn prepare<S: Simd>(&mut self, simd: S, tokens: &[Token; N]) {
        for (t, token) in tokens.iter().enumerate() {
            let (mut with_key, mut with_query) = ([simd.splat(0.0); N], [simd.splat(0.0); N]);
            for (rows, start) in self.rows.iter_mut().zip((0..token.key.len()).step_by(LINE)) {
                let key = Line::padded(&token.key[start..]);
                let query = Line::padded(&token.query[start..]);
                let decays = match token.decays {
                    &[decay] => Line([decay; LINE]),
                    decays => Line::padded(&decays[start..]),
                };
                for v in 0..S::VECTORS {
                    let (key, query, decay) =
                        (key.get(simd, v), query.get(simd, v), decays.get(simd, v));
                    let kept = if t == 0 {
                        decay
                    } else {
                        simd.mul(rows.kept.get(simd, v), decay)
                    };
                    rows.kept.set(simd, v, kept);
                    rows.keys[t].set(simd, v, simd.mul(key, kept));
                    rows.queries[t].set(simd, v, simd.mul(query, kept));
                    for s in 0..t + 1 {
                        let written = if s == t {
                            key
                        } else {
                            simd.mul(rows.written[s].get(simd, v), decay)
                        };
                        rows.written[s].set(simd, v, written);
                        with_key[s] = simd.mul_add(written, key, with_key[s]);
                        with_query[s] = simd.mul_add(written, query, with_query[s]);
                    }
                }
            }
            for s in 0..t + 1 {
                self.key_overlaps[t][s] = simd.sum_lanes(with_key[s]);
                self.query_overlaps[t][s] = simd.sum_lanes(with_query[s]);
            }
            self.strengths[t] = token.strength;
        }
    }

    /// Advances 32 columns of the state, and replaces each token's `v` in `lines` by its `y`.
    #[inline(always)]
    fn advance<S: Simd>(&self, simd: S, state: &mut [Line], lines: &mut [Line; N]) {
        // Half of the registers hold sums: 16 of AVX-512's, or 8.
        let width = (S::LANES.max(8) / (2 * N)).clamp(1, S::VECTORS);
        for first in (0..S::VECTORS).step_by(width) {
            let zeros = [[simd.splat(0.0); MAX_VECTORS]; N];
            let (mut recalled, mut read, mut updates) = (zeros, zeros, zeros);
            for (rows, state) in self.rows.iter().zip(state.chunks(LINE)) {
                for (i, line) in (0..LINE).zip(state) {
                    for t in 0..N {
                        let (key, query) =
                            (simd.splat(rows.keys[t][i]), simd.splat(rows.queries[t][i]));
                        for w in 0..width {
                            let old = line.get(simd, first + w);
                            recalled[t][w] = simd.mul_add(old, key, recalled[t][w]);
                            read[t][w] = simd.mul_add(old, query, read[t][w]);
                        }
                    }
                }
            }
            for w in 0..width {
                for t in 0..N {
                    for s in 0..t {
                        let overlap = simd.splat(self.key_overlaps[t][s]);
                        recalled[t][w] = simd.mul_add(overlap, updates[s][w], recalled[t][w]);
                    }
                    let error = simd.sub(lines[t].get(simd, first + w), recalled[t][w]);
                    updates[t][w] = simd.mul(error, simd.splat(self.strengths[t]));
                    for s in 0..t + 1 {
                        let overlap = simd.splat(self.query_overlaps[t][s]);
                        read[t][w] = simd.mul_add(overlap, updates[s][w], read[t][w]);
                    }
                    lines[t].set(simd, first + w, read[t][w]);
                }
            }
            for (rows, state) in self.rows.iter().zip(state.chunks_mut(LINE)) {
                for (i, line) in (0..LINE).zip(state) {
                    let kept = simd.splat(rows.kept[i]);
                    let mut new = [kept; MAX_VECTORS];
                    for w in 0..width {
                        new[w] = simd.mul(line.get(simd, first + w), kept);
                    }
                    for t in 0..N {
                        let key = simd.splat(rows.written[t][i]);
                        for w in 0..width {
                            new[w] = simd.mul_add(key, updates[t][w], new[w]);
                        }
                    }
                    for w in 0..width {
                        line.set(simd, first + w, new[w]);
                    }
                }
            }
        }
    }
}
