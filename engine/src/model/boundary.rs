//! What passes from one layer to the next. It is all one row, so a model can be cut at any layer.

use serde::{Deserialize, Serialize};

use super::{
    backbone::BackboneBlock,
    batch::Batch,
    connection::MAX_STREAMS,
    mixers::{Mixer, Selection},
};
use crate::{
    error::{Error, Result, ensure},
    grouped::Rows,
};

/// Rows may travel as f16, so an entry's number is so many digits, each of which that keeps.
const DIGITS: usize = 3;
const BASE: u32 = 512;

/// The parts of a row between two layers, in their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Boundary {
    /// Of the residual. It is 1 without hyper-connections.
    pub streams: usize,
    /// Values from the n-gram table, for a later layer.
    pub ngrams: usize,
    /// The last indexer's selection, if a later layer shares it.
    pub selection: Option<Selection>,
}

/// What the rows of a step have beside the residual.
#[derive(Default)]
pub(crate) struct Extras {
    pub ngrams: Option<Rows>,
    /// For each row, as many entries as the budget. Empty if no row has to choose.
    pub selected: Vec<u32>,
}

impl Default for Boundary {
    fn default() -> Self {
        Self {
            streams: 1,
            ngrams: 0,
            selection: None,
        }
    }
}

impl Boundary {
    pub(crate) fn width(self, hidden: usize) -> usize {
        self.streams * hidden + self.ngrams + self.selection.map_or(0, |it| DIGITS * it.budget)
    }

    /// Whether any row has a selection to hand on.
    pub(crate) fn has_selected(self, batch: &Batch) -> bool {
        self.selection.is_some_and(|it| batch.is_sparse(it))
    }

    /// One row of the residual and the extras for each row of `batch`.
    pub(crate) fn join(self, batch: &Batch, residual: Rows, extras: &Extras) -> Rows {
        let width = self.width(residual.width() / self.streams);
        if width == residual.width() {
            return residual;
        }
        let mut rows = Rows::zeros(residual.count(), width);
        let all = rows.values_mut().chunks_mut(width).zip(residual.iter());
        for (index, ((row, residual), position)) in all.zip(batch.positions()).enumerate() {
            let (own, rest) = row.split_at_mut(residual.len());
            let (ngrams, digits) = rest.split_at_mut(self.ngrams);
            own.copy_from_slice(residual);
            if let Some(given) = &extras.ngrams {
                ngrams.copy_from_slice(&given.values()[index * self.ngrams..][..self.ngrams]);
            }
            if let Some(selection) = self.selection.filter(|it| it.is_sparse(position)) {
                let entries = &extras.selected[index * selection.budget..];
                for (digits, &entry) in digits.as_chunks_mut().0.iter_mut().zip(entries) {
                    *digits = to_digits(entry);
                }
            }
        }
        rows
    }

    /// The reverse, for rows that may come from a peer.
    pub(crate) fn split(self, batch: &Batch, hidden: usize, rows: Rows) -> Result<(Rows, Extras)> {
        let width = self.streams * hidden;
        if rows.width() == width {
            return Ok((rows, Extras::default()));
        }
        let columns = |first: usize, count: usize| {
            let values = rows.iter().flat_map(|row| &row[first..first + count]);
            Rows::new(count, values.copied().collect())
        };
        let mut selected = Vec::new();
        if let Some(selection) = self.selection.filter(|_| self.has_selected(batch)) {
            for (row, position) in rows.iter().zip(batch.positions()) {
                for digits in row[width + self.ngrams..].as_chunks().0 {
                    let entry = from_digits(digits);
                    if entry as usize >= selection.entries(position).max(1) {
                        let problem = format!("position {position} cannot select entry {entry}");
                        return Err(Error::Input(problem));
                    }
                    selected.push(entry);
                }
            }
        }
        let ngrams = (self.ngrams > 0).then(|| columns(width, self.ngrams));
        let ngrams = ngrams.transpose()?;
        Ok((columns(0, width)?, Extras { ngrams, selected }))
    }

    /// Fails unless `blocks`, which have been checked each by itself, find what they need here and
    /// leave what `next` has.
    pub(super) fn check(mut self, blocks: &[BackboneBlock], next: Self) -> Result<()> {
        ensure(
            (1..=MAX_STREAMS).contains(&self.streams) && self.ngrams <= 1 << 20,
            "a layer's input has too many streams or n-gram values",
        )?;
        self.selection.map_or(Ok(()), Selection::check)?;
        for mixer in blocks.iter().filter_map(BackboneBlock::held_mixer) {
            match mixer {
                Mixer::Indexer(indexer) => self.selection = Some(indexer.selects()),
                Mixer::Ngrams(block) => ensure(
                    block.streams == self.streams
                        && block.streams > 1
                        && block.norm.gain.len() == std::mem::take(&mut self.ngrams),
                    "an n-gram embedding needs its rows and its streams",
                )?,
                _ => ensure(
                    mixer
                        .selection()
                        .is_none_or(|it| self.selection == Some(it)),
                    "sparse attention needs an indexer before it, of the same budget",
                )?,
            }
        }
        self.selection = self.selection.filter(|_| next.selection.is_some());
        ensure(
            self == next,
            "a layer does not give what the next one takes",
        )
    }
}

fn to_digits(entry: u32) -> [f32; DIGITS] {
    std::array::from_fn(|place| (entry / BASE.pow(place as u32) % BASE) as f32)
}

fn from_digits(digits: &[f32; DIGITS]) -> u32 {
    let digits = digits.iter().rev().map(|it| (it.round() as u32).min(BASE));
    digits.fold(0, |number, digit| number * BASE + digit)
}

#[cfg(test)]
mod tests {
    use half::f16;

    use super::*;
    use crate::{Span, limits::*};

    const BOUNDARY: Boundary = Boundary {
        streams: 2,
        ngrams: 1,
        selection: Some(Selection {
            ratio: 1,
            budget: 3,
        }),
    };

    fn batch(position: usize) -> Batch {
        let span = Span {
            tokens: vec![0],
            start: position,
            ..Default::default()
        };
        Batch { spans: vec![span] }
    }

    #[test]
    fn a_selection_survives_the_rounding_of_its_row() {
        let last = MAX_PAGES * PAGE_TOKENS - 1;
        let extras = Extras {
            ngrams: Some(Rows::new(1, vec![0.5]).unwrap()),
            selected: vec![1, 511 * 513, last as u32],
        };
        let residual = Rows::new(2, vec![1.0, 30_000.0]).unwrap();
        let mut rows = BOUNDARY.join(&batch(last), residual, &extras);
        for value in rows.values_mut() {
            *value = f16::from_f32(*value / 30_000.0).to_f32() * 30_000.0;
        }
        let (residual, found) = BOUNDARY.split(&batch(last), 1, rows.clone()).unwrap();
        assert_eq!((residual.width(), found.selected), (2, extras.selected));

        let refusal = BOUNDARY.split(&batch(last - 1), 1, rows).err().unwrap();
        assert!(refusal.to_string().contains("cannot select entry"));
    }
}
