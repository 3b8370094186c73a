//! A batch as kernels see it.

use std::ops::Range;

use crate::{
    gpu::runtime::Buffer,
    limits::PAGE_TOKENS,
    model::{Batch, Span},
};

pub(super) struct BatchTable {
    /// Each row's position and the place of its page table; then each span's first row, end row
    /// and state; then the page tables.
    pub buffer: Buffer,
    /// Each span's positions.
    pub spans: Vec<Range<usize>>,
    pub rows: usize,
    pub slots: Slots,
}

/// From the lowest to the highest page, and state slot, that a batch uses.
pub(super) struct Slots {
    pub pages: Range<usize>,
    pub states: Range<usize>,
}

impl Slots {
    pub(super) fn of(batch: &Batch) -> Self {
        Self {
            pages: hull(batch.spans.iter().flat_map(used_pages).copied()),
            states: hull(batch.spans.iter().map(|span| span.state)),
        }
    }
}

impl BatchTable {
    /// `buffer` holds the [`BatchTable::words`] of `batch`.
    pub(super) fn new(batch: &Batch, slots: Slots, buffer: Buffer) -> Self {
        Self {
            buffer,
            spans: batch.spans.iter().map(|it| it.start..it.end()).collect(),
            rows: batch.rows(),
            slots,
        }
    }

    /// The place of the spans in the buffer.
    pub(super) fn spans_start(&self) -> u32 {
        2 * self.rows as u32
    }

    pub(super) fn words(batch: &Batch) -> Vec<u32> {
        let (mut rows, mut spans, mut pages) = (Vec::new(), Vec::new(), Vec::new());
        let pages_start = 2 * batch.rows() + 3 * batch.spans.len();
        for span in &batch.spans {
            let (first_row, table) = (rows.len(), (pages_start + pages.len()) as u32);
            rows.extend((span.start..span.end()).map(|position| [position as u32, table]));
            spans.push([first_row as u32, rows.len() as u32, span.state]);
            pages.extend_from_slice(used_pages(span));
        }
        [rows.as_flattened(), spans.as_flattened(), &pages].concat()
    }
}

fn used_pages(span: &Span) -> &[u32] {
    &span.pages[..span.end().div_ceil(PAGE_TOKENS)]
}

/// The shortest range that holds all of `numbers`, of which there is at least one.
fn hull(numbers: impl Iterator<Item = u32>) -> Range<usize> {
    let widen = |(least, most): (u32, u32), next: u32| (least.min(next), most.max(next));
    let (least, most) = numbers.fold((u32::MAX, 0), widen);
    least as usize..most as usize + 1
}
