//! The pages of the KV cache: who uses each, and which full ones a later prompt can reuse.

use std::collections::{BTreeMap, BTreeSet, HashMap};

/// The hash of a page's tokens and of all that come before them.
pub(super) type PrefixKey = [u8; 32];

pub(super) fn prefix_key(previous: Option<&PrefixKey>, tokens: &[u32]) -> PrefixKey {
    blake3::keyed_hash(previous.unwrap_or(&[0; 32]), bytemuck::cast_slice(tokens)).into()
}

#[derive(Default)]
struct Page {
    users: usize,
    key: Option<PrefixKey>,
    /// Its key in `Pages::idle`, while it is there.
    idle_since: u64,
}

#[derive(Default)]
pub(super) struct Pages {
    limit: usize,
    /// Those that were ever used; devices allocate no others.
    pages: Vec<Page>,
    /// Unused, and holding nothing of worth.
    blank: BTreeSet<u32>,
    /// Unused but reusable, least recently used first.
    idle: BTreeMap<u64, u32>,
    by_key: HashMap<PrefixKey, u32>,
    clock: u64,
}

impl Pages {
    pub(super) fn new(limit: usize) -> Self {
        Self {
            limit,
            ..Self::default()
        }
    }

    pub(super) fn used(&self) -> usize {
        self.pages.len() - self.blank.len() - self.idle.len()
    }

    pub(super) fn free(&self) -> usize {
        self.limit - self.used()
    }

    /// A page for new tokens. A reusable one is given up only when there is no other.
    pub(super) fn allocate(&mut self) -> Option<u32> {
        if self.blank.is_empty() && self.pages.len() < self.limit {
            self.blank.insert(self.pages.len() as u32);
            self.pages.push(Page::default());
        }
        let id = self
            .blank
            .pop_first()
            .or_else(|| Some(self.idle.pop_first()?.1))?;
        let old = std::mem::replace(
            &mut self.pages[id as usize],
            Page {
                users: 1,
                ..Page::default()
            },
        );
        if let Some(key) = old.key {
            self.by_key.remove(&key);
        }
        Some(id)
    }

    pub(super) fn knows(&self, key: &PrefixKey) -> bool {
        self.by_key.contains_key(key)
    }

    /// Takes a share in the page that holds this prefix, if one does.
    pub(super) fn reuse(&mut self, key: &PrefixKey) -> Option<u32> {
        let id = *self.by_key.get(key)?;
        let page = &mut self.pages[id as usize];
        if page.users == 0 {
            self.idle.remove(&page.idle_since);
        }
        page.users += 1;
        Some(id)
    }

    /// Offers a page that has been filled for reuse.
    pub(super) fn publish(&mut self, id: u32, key: PrefixKey) {
        if *self.by_key.entry(key).or_insert(id) == id {
            self.pages[id as usize].key = Some(key);
        }
    }

    /// Gives up a sequence's pages. Its last ones are evicted first: they are worthless alone.
    pub(super) fn release(&mut self, table: Vec<u32>) {
        for id in table.into_iter().rev() {
            let page = &mut self.pages[id as usize];
            page.users -= 1;
            if page.users == 0 && page.key.is_some() {
                self.clock += 1;
                page.idle_since = self.clock;
                self.idle.insert(self.clock, id);
            } else if page.users == 0 {
                self.blank.insert(id);
            }
        }
    }
}
