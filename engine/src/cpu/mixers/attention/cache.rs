//! The keys and values of one KV head, in pages that are F16 strips as they lie.
//!
//! A page's keys are one strip with a token in each lane. Its values are one strip for every 32
//! values of the head, with a token in each column.

use std::ops::Range;

use half::{f16, slice::HalfFloatSliceExt};

use crate::{
    cpu::simd::{HalfLine, LINE, Line},
    limits::PAGE_TOKENS,
};

const _: () = assert!(PAGE_TOKENS == LINE);

#[derive(Default)]
pub(super) struct HeadCache {
    /// Keys, then values. Empty until a sequence uses the page.
    pages: Vec<Box<[HalfLine]>>,
}

impl HeadCache {
    /// Makes sure that the pages of `positions` exist.
    pub(super) fn allocate(&mut self, table: &[u32], positions: Range<usize>, head_size: usize) {
        for &page in &table[positions.start / LINE..positions.end.div_ceil(LINE)] {
            let page = page as usize;
            if self.pages.len() <= page {
                self.pages.resize_with(page + 1, Box::default);
            }
            if self.pages[page].is_empty() {
                let lines = 2 * head_size.next_multiple_of(LINE);
                self.pages[page] = vec![HalfLine::default(); lines].into();
            }
        }
    }

    pub(super) fn store(&mut self, table: &[u32], position: usize, key: &[f32], value: &[f32]) {
        let (page, token) = (
            &mut self.pages[table[position / LINE] as usize],
            position % LINE,
        );
        let (keys, values) = page.split_at_mut(page.len() / 2);
        if token == 0 {
            // Later tokens get weight 0, which would not hide a NaN that another sequence left.
            values.fill(HalfLine::default());
        }
        for (key, columns) in key.chunks(LINE).zip(keys.chunks_mut(LINE)) {
            columns
                .iter_mut()
                .zip(narrow(key).0)
                .for_each(|(column, key)| column.0[token] = key);
        }
        for (value, strip) in value.chunks(LINE).zip(values.chunks_mut(LINE)) {
            strip[token] = narrow(value);
        }
    }

    /// The keys and the values of a page.
    pub(super) fn page(&self, page: u32) -> (&[u8], &[u8]) {
        let bytes: &[u8] = bytemuck::cast_slice(&self.pages[page as usize]);
        bytes.split_at(bytes.len() / 2)
    }
}

/// Rounds to f16, never to an infinity.
fn narrow(values: &[f32]) -> HalfLine {
    let limit = f16::MAX.to_f32_const();
    let mut line = HalfLine::default();
    line.0
        .convert_from_f32_slice(&Line::padded(values).map(|x| x.clamp(-limit, limit)));
    line
}
