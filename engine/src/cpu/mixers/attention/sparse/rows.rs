//! A cache whose entries lie one after another, and the gathering of some of them.

use super::super::{
    cache::narrow,
    flash::{Square, transpose},
};
use crate::{
    cpu::simd::{Cache, HalfLine, Isa, LINE, prefetch},
    limits::PAGE_TOKENS,
};

/// One entry for every `ratio` tokens, in the page of the last of them.
pub(super) struct RowCache {
    /// Empty until a sequence uses the page.
    pages: Vec<Box<[HalfLine]>>,
    /// Stands for an entry that was never stored.
    zeros: Box<[HalfLine]>,
    ratio: usize,
}

impl RowCache {
    /// For entries of so many `lines`.
    pub(super) fn new(lines: usize, ratio: usize) -> Self {
        Self {
            pages: Vec::new(),
            zeros: vec![HalfLine::default(); lines].into(),
            ratio,
        }
    }

    /// Each of `parts` starts a line.
    pub(super) fn store(&mut self, table: &[u32], entry: usize, parts: &[&[f32]]) {
        let (page, start) = self.place(table, entry);
        if self.pages.len() <= page {
            self.pages.resize_with(page + 1, Box::default);
        }
        if self.pages[page].is_empty() {
            self.pages[page] = self.zeros.repeat(PAGE_TOKENS.div_ceil(self.ratio)).into();
        }
        let runs = parts.iter().flat_map(|part| part.chunks(LINE));
        for (line, values) in self.pages[page][start..].iter_mut().zip(runs) {
            *line = narrow(values);
        }
    }

    pub(super) fn get(&self, table: &[u32], entry: usize) -> &[HalfLine] {
        let (page, start) = self.place(table, entry);
        let page = self.pages.get(page).map_or(&[][..], |page| page);
        (page.get(start..start + self.zeros.len())).unwrap_or(&self.zeros)
    }

    /// An entry's page, and its first line there.
    fn place(&self, table: &[u32], entry: usize) -> (usize, usize) {
        let last = (entry + 1) * self.ratio - 1;
        let slot = last % PAGE_TOKENS / self.ratio;
        (table[last / PAGE_TOKENS] as usize, slot * self.zeros.len())
    }
}

/// Up to 32 entries in both layouts that the kernels for floats take. Places that the last
/// gathering did not fill keep earlier entries.
pub(super) struct Gathered {
    /// A square for each line of an entry, with an entry in each row: the layout of values.
    pub by_entry: Vec<Square>,
    /// The first squares with an entry in each lane: the layout of keys.
    pub by_lane: Vec<Square>,
}

impl Gathered {
    /// For entries of `lines`, of which the first `key_lines` are keys.
    pub(super) fn new(lines: usize, key_lines: usize) -> Self {
        Self {
            by_entry: vec![Square::default(); lines],
            by_lane: vec![Square::default(); key_lines],
        }
    }

    /// `next` are fetched meanwhile.
    pub(super) fn fill(&mut self, isa: Isa, entries: &[&[HalfLine]], next: &[&[HalfLine]]) {
        for (index, entry) in entries.iter().enumerate() {
            for line in next.get(index).copied().unwrap_or_default() {
                prefetch(std::ptr::from_ref(line).cast(), Cache::Second);
            }
            for (square, line) in self.by_entry.iter_mut().zip(*entry) {
                square[index] = *line;
            }
        }
        for (turned, square) in self.by_lane.iter_mut().zip(&self.by_entry) {
            transpose(isa, bytemuck::cast_slice(square), turned);
        }
    }
}
