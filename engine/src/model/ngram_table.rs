//! A table with a row for the hash of each n-gram. It is far too large to load, so a step reads
//! only its own rows from the checkpoint.

use super::batch::{Batch, Span};
use crate::{
    error::{Result, ensure},
    grouped::Rows,
    weights::Matrix,
};

#[derive(Clone, Debug)]
pub(crate) struct NgramTable {
    /// Consecutive runs of its rows.
    pub parts: Vec<Matrix>,
    /// For a token, the one before it, and so on.
    pub multipliers: Vec<i64>,
    /// Equally many for the n-grams of each length from 2 on.
    pub heads: Vec<NgramHead>,
    /// Stands for all tokens before it, and for those before a sequence.
    pub end_token: u32,
}

/// The rows that one hash chooses from.
#[derive(Clone, Copy, Debug)]
pub(crate) struct NgramHead {
    pub first_row: usize,
    pub rows: usize,
}

impl NgramTable {
    /// Of one row for each head.
    pub(super) fn width(&self) -> usize {
        self.heads.len() * self.parts[0].columns()
    }

    /// For each token of `batch`, the rows of all heads side by side.
    pub(super) fn look_up(&self, batch: &Batch) -> Result<Rows> {
        let mut wanted = Vec::new();
        for span in &batch.spans {
            let history = self.history(span)?;
            for ngram in history.windows(self.multipliers.len()) {
                wanted.extend(self.rows_of(ngram).map(|row| self.row(row)));
            }
        }
        // A disk serves many reads at once far faster than one after another.
        wanted.iter().for_each(Matrix::prefetch);
        let mut rows = Rows::zeros(batch.rows(), self.width());
        let places = rows.values_mut().chunks_mut(self.parts[0].columns());
        for (stored, values) in wanted.iter().zip(places) {
            stored.format().decode(&stored.read()?, values);
        }
        Ok(rows)
    }

    /// The tokens of `span`, after as many earlier ones as its first n-gram needs.
    fn history(&self, span: &Span) -> Result<Vec<u32>> {
        let needed = self.multipliers.len() - 1;
        let known = needed.min(span.start);
        ensure(
            span.earlier.len() >= known,
            format_args!("this model needs the {known} tokens before a span"),
        )?;
        let earlier = &span.earlier[span.earlier.len() - known..];
        Ok([&vec![self.end_token; needed - known], earlier, &span.tokens].concat())
    }

    /// Each head's row for the last token of `ngram`.
    fn rows_of(&self, ngram: &[u32]) -> impl Iterator<Item = usize> {
        let (mut hashes, mut hash, mut has_ended) = (Vec::new(), 0, false);
        for (back, (&token, multiplier)) in ngram.iter().rev().zip(&self.multipliers).enumerate() {
            has_ended |= back > 0 && token == self.end_token;
            let token = if has_ended { self.end_token } else { token };
            hash ^= i64::from(token).wrapping_mul(*multiplier);
            hashes.push(hash);
        }
        let per_length = self.heads.len() / (ngram.len() - 1);
        self.heads.iter().enumerate().map(move |(index, head)| {
            head.first_row + hashes[1 + index / per_length].rem_euclid(head.rows as i64) as usize
        })
    }

    fn row(&self, mut row: usize) -> Matrix {
        let mut parts = &self.parts[..];
        while row >= parts[0].rows() {
            (row, parts) = (row - parts[0].rows(), &parts[1..]);
        }
        parts[0].slice_rows(row..row + 1)
    }
}
