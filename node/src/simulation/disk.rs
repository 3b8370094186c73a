//! A rank's cache of weights, in memory.

use std::{collections::HashMap, sync::Mutex};

use bytes::Bytes;

use crate::{protocol::ShardKey, rank::Disk, runtime::lock};

#[derive(Default)]
pub(super) struct MemoryDisk(Mutex<HashMap<ShardKey, Vec<u8>>>);

impl MemoryDisk {
    /// Spoils one byte of every entry.
    pub(super) fn damage(&self) {
        for entry in lock(&self.0).values_mut() {
            let middle = entry.len() / 2;
            entry[middle] = entry[middle].wrapping_add(1);
        }
    }
}

impl Disk for MemoryDisk {
    fn read(&self, key: &ShardKey, length: usize) -> Option<Bytes> {
        let entry = lock(&self.0).get(key).cloned()?;
        (entry.len() == length && blake3::hash(&entry) == *key).then(|| entry.into())
    }

    fn write(&self, key: &ShardKey, parts: &[Bytes]) {
        lock(&self.0).insert(*key, parts.concat());
    }
}
