//! The keys and values of one KV head, in pages that are F16 strips as they lie.
//!
//! A page's keys are one strip with a token in each lane. Its values are one strip for every 32
//! values of the head, with a token in each column. Latents are kept as keys alone.

use std::ops::Range;

use half::{f16, slice::HalfFloatSliceExt};

use super::q8;
use crate::{
    cpu::simd::{HalfLine, LINE, Line},
    limits::PAGE_TOKENS,
    model::{AttentionShape, KvFormat},
};

const _: () = assert!(PAGE_TOKENS == LINE);

pub(super) struct HeadCache {
    /// Keys, then values. Empty until a sequence uses the page.
    pages: Vec<Box<[HalfLine]>>,
    key_lines: usize,
    value_lines: usize,
    pub format: KvFormat,
}

impl HeadCache {
    pub(super) fn new(shape: AttentionShape) -> Self {
        let square_lines = match shape.kv_format {
            KvFormat::F16 => LINE,
            KvFormat::Q8 => size_of::<q8::Square>() / size_of::<HalfLine>(),
        };
        let key_lines = shape.head_size.div_ceil(LINE) * square_lines;
        Self {
            pages: Vec::new(),
            format: shape.kv_format,
            key_lines,
            value_lines: if shape.latent.is_some() { 0 } else { key_lines },
        }
    }

    /// Makes sure that the pages of `positions` exist.
    pub(super) fn allocate(&mut self, table: &[u32], positions: Range<usize>) {
        for &page in &table[positions.start / LINE..positions.end.div_ceil(LINE)] {
            let page = page as usize;
            if self.pages.len() <= page {
                self.pages.resize_with(page + 1, Box::default);
            }
            if self.pages[page].is_empty() {
                let lines = self.key_lines + self.value_lines;
                self.pages[page] = vec![HalfLine::default(); lines].into();
            }
        }
    }

    pub(super) fn store(&mut self, table: &[u32], position: usize, key: &[f32], value: &[f32]) {
        let (page, token) = (
            &mut self.pages[table[position / LINE] as usize],
            position % LINE,
        );
        let (keys, values) = page.split_at_mut(self.key_lines);
        if self.format == KvFormat::Q8 {
            let [keys, values] = [keys, values].map(bytemuck::cast_slice_mut);
            return q8::store(keys, values, token, key, value);
        }
        if token == 0 {
            // Later tokens get weight 0, which would not hide a NaN that another sequence left.
            let weighed = if values.is_empty() {
                &mut *keys
            } else {
                &mut *values
            };
            weighed.fill(HalfLine::default());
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
        bytes.split_at(self.key_lines * size_of::<HalfLine>())
    }
}

/// Rounds to f16, never to an infinity.
pub(super) fn narrow(values: &[f32]) -> HalfLine {
    let limit = f16::MAX.to_f32_const();
    let mut line = HalfLine::default();
    line.0
        .convert_from_f32_slice(&Line::padded(values).map(|x| x.clamp(-limit, limit)));
    line
}
