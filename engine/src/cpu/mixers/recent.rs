//! The last few rows of each sequence, for mixers that look a fixed way back.

use std::ops::Range;

use super::recurrent::States;
use crate::model::Batch;

/// A ring for each sequence, in which position `p` is row `p % length`.
pub(super) struct Recent<T> {
    rings: States<T>,
    length: usize,
    width: usize,
}

/// A step's rows, and those before them.
pub(super) struct Timeline<'a, T> {
    batch: &'a Batch,
    spans: &'a [Range<usize>],
    rows: &'a [T],
    rings: &'a [Vec<T>],
    length: usize,
    width: usize,
}

impl<T: Copy + Default> Recent<T> {
    /// Keeps `length` rows of `width`.
    pub(super) fn new(length: usize, width: usize) -> Self {
        Self {
            rings: States::new(length * width),
            length,
            width,
        }
    }

    /// Calls `read`, and then keeps the last of the step's `rows`.
    pub(super) fn advance(&mut self, batch: &Batch, rows: &[T], read: impl FnOnce(Timeline<T>)) {
        let (length, width, spans) = (self.length, self.width, &batch.span_rows());
        self.rings.update(batch, |rings| {
            read(Timeline {
                batch,
                spans,
                rows,
                rings,
                length,
                width,
            });
            for ((ring, span), own) in rings.iter_mut().zip(&batch.spans).zip(spans) {
                let latest = (span.start..span.end()).zip(own.clone()).rev().take(length);
                for (position, row) in latest {
                    let kept = &mut ring[position % length * width..][..width];
                    kept.copy_from_slice(&rows[row * width..][..width]);
                }
            }
        });
    }
}

impl<'a, T> Timeline<'a, T> {
    /// The row at `position` of the sequence of the step's `span`th span.
    pub(super) fn at(&self, span: usize, position: usize) -> &'a [T] {
        let start = match position.checked_sub(self.batch.spans[span].start) {
            Some(offset) => &self.rows[(self.spans[span].start + offset) * self.width..],
            None => &self.rings[span][position % self.length * self.width..],
        };
        &start[..self.width]
    }
}

/// Where a row of a step lies in its sequence.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub span: usize,
    pub position: usize,
}

/// One for each row.
pub(super) fn places(batch: &Batch) -> Vec<Place> {
    let mut places = Vec::with_capacity(batch.rows());
    for (span, own) in batch.spans.iter().enumerate() {
        places.extend((own.start..own.end()).map(|position| Place { span, position }));
    }
    places
}
