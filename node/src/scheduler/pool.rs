//! Pages or recurrent states: who uses each, and which ones a later prompt can reuse.

use std::collections::{BTreeSet, HashMap};

/// How many times over a pool is refilled with what is [`Worth::Little`] before the rest is evicted.
const REFILLS: u64 = 16;

/// The hash of a page's tokens and of all that come before them.
pub(super) type PrefixKey = [u8; 32];

pub(super) fn prefix_key(previous: Option<&PrefixKey>, tokens: &[u32]) -> PrefixKey {
    blake3::keyed_hash(previous.unwrap_or(&[0; 32]), bytemuck::cast_slice(tokens)).into()
}

/// How likely a later prompt is to want something that is released.
#[derive(Clone, Copy)]
pub(super) enum Worth {
    Little,
    Much,
}

#[derive(Default)]
struct Entry {
    users: usize,
    key: Option<PrefixKey>,
    /// Its place in `Pool::idle`, while it is there.
    expiry: u64,
}

#[derive(Default)]
pub(super) struct Pool {
    limit: usize,
    /// Those that were ever used; devices allocate no others.
    entries: Vec<Entry>,
    /// Unused, and holding nothing of worth.
    blank: BTreeSet<u32>,
    /// Unused but reusable, in the order of eviction.
    idle: BTreeSet<(u64, u32)>,
    by_key: HashMap<PrefixKey, u32>,
    clock: u64,
}

impl Pool {
    pub(super) fn new(limit: usize) -> Self {
        Self {
            limit,
            ..Self::default()
        }
    }

    pub(super) fn used(&self) -> usize {
        self.entries.len() - self.blank.len() - self.idle.len()
    }

    pub(super) fn free(&self) -> usize {
        self.limit - self.used()
    }

    /// One for new tokens. A reusable one is given up only when there is no other.
    pub(super) fn allocate(&mut self) -> Option<u32> {
        if self.blank.is_empty() && self.entries.len() < self.limit {
            self.blank.insert(self.entries.len() as u32);
            self.entries.push(Entry::default());
        }
        let id = self
            .blank
            .pop_first()
            .or_else(|| Some(self.idle.pop_first()?.1))?;
        let entry = &mut self.entries[id as usize];
        entry.users = 1;
        if let Some(key) = entry.key.take() {
            self.by_key.remove(&key);
        }
        Some(id)
    }

    pub(super) fn knows(&self, key: &PrefixKey) -> bool {
        self.by_key.contains_key(key)
    }

    /// Takes a share in the one that holds this prefix, if one does.
    pub(super) fn reuse(&mut self, key: &PrefixKey) -> Option<u32> {
        let id = *self.by_key.get(key)?;
        let entry = &mut self.entries[id as usize];
        self.idle.remove(&(entry.expiry, id));
        entry.users += 1;
        Some(id)
    }

    /// Offers one that has been filled for reuse.
    pub(super) fn publish(&mut self, id: u32, key: PrefixKey) {
        if *self.by_key.entry(key).or_insert(id) == id {
            self.entries[id as usize].key = Some(key);
        }
    }

    /// Withdraws an offer.
    pub(super) fn forget(&mut self, key: &PrefixKey) {
        if let Some(id) = self.reuse(key) {
            self.by_key.remove(key);
            self.entries[id as usize].key = None;
            self.release(id, Worth::Little);
        }
    }

    pub(super) fn release(&mut self, id: u32, worth: Worth) {
        let entry = &mut self.entries[id as usize];
        entry.users -= 1;
        if entry.users == 0 && entry.key.is_some() {
            self.clock += 1;
            entry.expiry = match worth {
                Worth::Little => self.clock,
                Worth::Much => self.clock + REFILLS * self.limit as u64,
            };
            self.idle.insert((entry.expiry, id));
        } else if entry.users == 0 {
            self.blank.insert(id);
        }
    }

    /// Gives up a sequence's pages. Its last ones are evicted first: they are worthless alone.
    pub(super) fn release_all(&mut self, table: impl DoubleEndedIterator<Item = u32>) {
        table.rev().for_each(|id| self.release(id, Worth::Much));
    }
}
