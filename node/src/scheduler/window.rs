//! A sequence's pages in the layers with a sliding window. It holds only those that it still reads.

use std::{collections::VecDeque, iter::repeat_n};

use partita_engine::PAGE_TOKENS;

use super::pool::{Pool, PrefixKey, Worth};

#[derive(Default)]
pub(super) struct Window {
    /// The place of the first of `pages` in the sequence's page table.
    first: usize,
    pages: VecDeque<u32>,
}

impl Window {
    /// Takes a share in the cached pages with these `keys`, from place `first` on.
    pub(super) fn reusing(keys: &[PrefixKey], first: usize, pool: &mut Pool) -> Self {
        let pages = keys[first..].iter().map_while(|key| pool.reuse(key));
        Self {
            first,
            pages: pages.collect(),
        }
    }

    /// Takes pages for the positions before `end`, while more than `spare` are free. Gives the
    /// position up to which it has them.
    pub(super) fn grow(&mut self, end: usize, pool: &mut Pool, spare: usize) -> usize {
        while self.end() < end && pool.free() > spare {
            self.pages.extend(pool.allocate());
        }
        self.end().min(end)
    }

    fn end(&self) -> usize {
        (self.first + self.pages.len()) * PAGE_TOKENS
    }

    /// The page at a place of the table that it has not slid past.
    pub(super) fn page(&self, place: usize) -> u32 {
        self.pages[place - self.first]
    }

    /// A page table of so many `places`. Those before the window are never read.
    pub(super) fn table(&self, places: usize) -> Vec<u32> {
        let unread = self.pages.front().map(|&page| repeat_n(page, self.first));
        let table = unread
            .into_iter()
            .flatten()
            .chain(self.pages.iter().copied());
        table.take(places).collect()
    }

    /// Gives up the pages before place `first`, each with the `worth` of its place.
    pub(super) fn slide(&mut self, first: usize, pool: &mut Pool, worth: impl Fn(usize) -> Worth) {
        for (place, page) in (self.first..).zip(self.pages.drain(..first - self.first)) {
            pool.release(page, worth(place));
        }
        self.first = first;
    }

    pub(super) fn vacate(self, pool: &mut Pool) {
        pool.release_all(self.pages.into_iter());
    }
}
