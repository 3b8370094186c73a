//! A sequence's recurrent state. That holds only its latest position, so a sequence leaves snapshots
//! for later prompts: it moves on to a new slot, and the old one stays as it was.

use std::collections::VecDeque;

use partita_engine::PAGE_TOKENS;

use super::pool::{Pool, PrefixKey, Worth};

pub(super) struct State {
    pub slot: u32,
    /// The slot that its next span continues from, if that is another.
    pub resume: Option<u32>,
    /// Those that a batch has yet to fill or to copy, oldest first.
    snapshots: VecDeque<Snapshot>,
    /// The one snapshot that is kept of its answer.
    latest: Option<PrefixKey>,
    /// The state as it was before a draft, until a later one is certain.
    kept: Option<u32>,
}

#[derive(Clone, Copy)]
struct Snapshot {
    slot: u32,
    /// The tokens that it has taken in: a number of whole pages.
    position: usize,
}

impl State {
    /// Continues from the snapshot after the pages with these `keys`, if there are any.
    pub(super) fn start(keys: &[PrefixKey], pool: &mut Pool) -> Option<Self> {
        let resume = keys.last().and_then(|key| pool.reuse(key));
        let Some(slot) = pool.allocate() else {
            pool.release_all(resume.into_iter());
            return None;
        };
        let position = keys.len() * PAGE_TOKENS;
        Some(Self {
            slot,
            resume,
            snapshots: VecDeque::from_iter(resume.map(|slot| Snapshot { slot, position })),
            latest: None,
            kept: None,
        })
    }

    /// Keeps the state as the span that ends at `position` leaves it, if a slot is free.
    pub(super) fn save(&mut self, position: usize, pool: &mut Pool) {
        if let Some(next) = pool.allocate() {
            let slot = std::mem::replace(&mut self.slot, next);
            self.resume = Some(slot);
            self.snapshots.push_back(Snapshot { slot, position });
        }
    }

    /// Has the next span work on a copy, so that it can be taken back. Says `false` if no slot is free.
    pub(super) fn keep(&mut self, pool: &mut Pool) -> bool {
        if self.resume.is_none()
            && let Some(next) = pool.allocate()
        {
            self.kept = Some(std::mem::replace(&mut self.slot, next));
            self.resume = self.kept;
        }
        self.resume.is_some()
    }

    /// Offers the snapshots of the first `computed` tokens, and lets go of those that were copied.
    /// After the `prompt`'s tokens, each replaces the one before.
    pub(super) fn publish(
        &mut self,
        computed: usize,
        prompt: usize,
        keys: &[PrefixKey],
        pool: &mut Pool,
    ) {
        for Snapshot { slot, position } in self.snapshots.iter().copied() {
            if position <= computed {
                let key = keys[position / PAGE_TOKENS - 1];
                pool.publish(slot, key);
                if position >= prompt
                    && let Some(older) = self.latest.replace(key).filter(|it| *it != key)
                {
                    pool.forget(&older);
                }
            }
        }
        pool.release_all(self.kept.take().into_iter());
        while let Some(copied) = self.snapshots.pop_front_if(|it| it.position < computed) {
            pool.release(copied.slot, Worth::Much);
        }
    }

    pub(super) fn vacate(self, pool: &mut Pool) {
        pool.release_all(
            self.snapshots
                .iter()
                .map(|it| it.slot)
                .chain([self.slot])
                .chain(self.kept),
        );
    }
}
