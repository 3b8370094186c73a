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
    pub resumed: Vec<Resumed>,
}

/// A recurrent state that starts as a copy of another.
#[derive(Clone, Copy)]
pub(super) struct Resumed {
    pub from: usize,
    pub to: usize,
}

/// From the lowest to the highest page, and state slot, that a batch uses.
pub(super) struct Slots {
    pub pages: Range<usize>,
    pub states: Range<usize>,
}

impl Slots {
    fn of(batch: &Batch, window: Option<usize>) -> Self {
        let spans = batch.spans.iter();
        Self {
            pages: hull(spans.clone().flat_map(|it| used_pages(it, window)).copied()),
            states: hull(spans.flat_map(|it| it.resume.into_iter().chain([it.state]))),
        }
    }
}

impl BatchTable {
    /// For the layers with that sliding `window`, or none. `buffer` holds its [`BatchTable::words`].
    pub(super) fn new(batch: &Batch, window: Option<usize>, buffer: Buffer) -> Self {
        let resumed = |span: &Span| {
            Some(Resumed {
                from: span.resume? as usize,
                to: span.state as usize,
            })
        };
        Self {
            buffer,
            spans: batch.spans.iter().map(|it| it.start..it.end()).collect(),
            rows: batch.rows(),
            slots: Slots::of(batch, window),
            resumed: batch.spans.iter().filter_map(resumed).collect(),
        }
    }

    /// The highest position of any row.
    pub(super) fn last_position(&self) -> usize {
        self.spans.iter().map(|it| it.end - 1).max().unwrap_or(0)
    }

    /// The place of the spans in the buffer.
    pub(super) fn spans_start(&self) -> u32 {
        2 * self.rows as u32
    }

    pub(super) fn words(batch: &Batch, window: Option<usize>) -> Vec<u32> {
        let (mut rows, mut spans, mut pages) = (Vec::new(), Vec::new(), Vec::new());
        let pages_start = 2 * batch.rows() + 3 * batch.spans.len();
        for span in &batch.spans {
            let (first_row, table) = (rows.len(), (pages_start + pages.len()) as u32);
            rows.extend((span.start..span.end()).map(|position| [position as u32, table]));
            spans.push([first_row as u32, rows.len() as u32, span.state]);
            pages.extend_from_slice(used_pages(span, window));
        }
        [rows.as_flattened(), spans.as_flattened(), &pages].concat()
    }
}

fn used_pages(span: &Span, window: Option<usize>) -> &[u32] {
    &span.page_table(window)[..span.end().div_ceil(PAGE_TOKENS)]
}

/// The shortest range that holds all of `numbers`, of which there is at least one.
fn hull(numbers: impl Iterator<Item = u32>) -> Range<usize> {
    let widen = |(least, most): (u32, u32), next: u32| (least.min(next), most.max(next));
    let (least, most) = numbers.fold((u32::MAX, 0), widen);
    least as usize..most as usize + 1
}
