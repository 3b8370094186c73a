//! The latest responses, for `previous_response_id`. They are in memory, and go with the server.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use crate::server::error::{ApiError, Result};

/// Past either, the oldest go. This much text holds hundreds of turns of 100,000 tokens.
const MAX_BYTES: usize = 256 << 20;
const MAX_RESPONSES: usize = 1024;

/// All in JSON, so that its length is its size.
pub(in crate::server) struct Stored {
    pub response: String,
    /// The items that it answers, those of earlier turns included. So it needs no older response.
    pub(super) input: String,
    pub(super) output: Vec<String>,
}

impl Stored {
    fn bytes(&self) -> usize {
        self.response.len() + self.input.len() + self.output.iter().map(String::len).sum::<usize>()
    }
}

#[derive(Default)]
pub(in crate::server) struct Store(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    by_id: HashMap<String, Arc<Stored>>,
    oldest_first: VecDeque<String>,
    bytes: usize,
}

impl Entries {
    fn remove(&mut self, id: &str) -> Option<()> {
        self.oldest_first.retain(|other| other != id);
        self.bytes -= self.by_id.remove(id)?.bytes();
        Some(())
    }
}

impl Store {
    pub(super) fn insert(&self, id: &str, stored: Stored) {
        let mut entries = self.lock();
        entries.bytes += stored.bytes();
        entries.by_id.insert(id.into(), Arc::new(stored));
        entries.oldest_first.push_back(id.into());
        while (entries.bytes > MAX_BYTES || entries.by_id.len() > MAX_RESPONSES)
            && let Some(oldest) = entries.oldest_first.pop_front()
        {
            entries.remove(&oldest);
        }
    }

    pub(in crate::server) fn get(&self, id: &str) -> Result<Arc<Stored>> {
        self.lock()
            .by_id
            .get(id)
            .cloned()
            .ok_or_else(|| unknown(id))
    }

    pub(in crate::server) fn delete(&self, id: &str) -> Result<()> {
        self.lock().remove(id).ok_or_else(|| unknown(id))
    }

    fn lock(&self) -> MutexGuard<'_, Entries> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn unknown(id: &str) -> ApiError {
    ApiError::not_found(format!(
        "the response {id:.100} is not found; the server keeps the latest {MAX_RESPONSES}, \
         within {} MiB, until it stops",
        MAX_BYTES >> 20
    ))
}

#[test]
fn the_oldest_responses_make_room() {
    let stored = |bytes| Stored {
        response: " ".repeat(bytes),
        input: String::new(),
        output: Vec::new(),
    };
    let store = Store::default();
    (0..=MAX_RESPONSES).for_each(|id| store.insert(&id.to_string(), stored(1)));
    assert!(store.get("0").is_err() && store.get("1").is_ok());
    store.insert("large", stored(MAX_BYTES - 1));
    let newest = MAX_RESPONSES.to_string();
    assert_eq!(store.lock().oldest_first, [&newest, "large"]);
}
