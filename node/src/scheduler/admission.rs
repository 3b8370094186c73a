//! Which sequences run, and which wait or are preempted.

use std::collections::HashMap;

use partita_engine::PAGE_TOKENS;

use super::{Scheduler, Sequence};
use crate::Error;

impl Scheduler {
    /// When pages run out, the youngest sequence gives up its own.
    pub(super) fn grow_or_preempt(&mut self) {
        let mut index = 0;
        while let Some(sequence) = self.running.get_mut(index) {
            if sequence.grow(&mut self.cache) {
                index += 1;
            } else {
                self.preempt(self.running.len() - 1);
                self.preemptions += 1;
            }
        }
    }

    /// Sends a running sequence back to wait. What is not cached by then will be recomputed.
    pub(super) fn preempt(&mut self, index: usize) {
        let mut sequence = self.running.remove(index);
        sequence.vacate(&mut self.cache);
        sequence.hash_full_pages();
        self.waiting.push_front(sequence);
    }

    /// First come, first served, except that groups share the places equally. A sequence whose
    /// prefix a running one is about to cache waits for that, and lets others pass.
    pub(super) fn admit(&mut self) {
        self.refuse_too_long();
        loop {
            let places = self.places_by_group();
            let is_full = self.running.len() >= self.capacity.sequences;
            let most = places.values().copied().max().unwrap_or(0);
            if is_full && most < 2 {
                return;
            }
            let places_of = |it: &Sequence| {
                it.group
                    .and_then(|group| places.get(&group))
                    .copied()
                    .unwrap_or(0)
            };
            let mut order = Vec::from_iter(0..self.waiting.len());
            order.sort_by_key(|&index| places_of(&self.waiting[index]));
            let follows = |it: &Sequence| {
                self.running
                    .iter()
                    .any(|other| it.should_follow(other, &self.cache))
            };
            let Some(next) = order
                .into_iter()
                .find(|&index| !follows(&self.waiting[index]))
            else {
                return;
            };
            // A page is left for each that runs, or this one would be preempted at once.
            if !is_full && self.waiting[next].start(&mut self.cache, self.running.len()) {
                self.run(next);
            } else if most > places_of(&self.waiting[next]) + 1 {
                if let Some(victim) = self.running.iter().rposition(|it| places_of(it) == most) {
                    self.preempt(victim);
                }
                self.preemptions += 1;
            } else {
                return;
            }
        }
    }

    /// Ends the waiting sequences that the cache cannot hold. It can shrink when a rank is lost.
    fn refuse_too_long(&mut self) {
        let room = self.capacity.cache.pages * PAGE_TOKENS;
        while let Some(index) = self.waiting.iter().position(|it| it.length() > room)
            && let Some(sequence) = self.waiting.remove(index)
        {
            let tokens = sequence.length();
            sequence
                .kind
                .end(Err(Error::ContextExceeded { tokens, room }));
        }
    }

    /// How many sequences of each group are running.
    fn places_by_group(&self) -> HashMap<u64, usize> {
        let mut places = HashMap::new();
        for group in self.running.iter().filter_map(|sequence| sequence.group) {
            *places.entry(group).or_default() += 1;
        }
        places
    }

    /// Lets a waiting sequence run, which has its pages already.
    fn run(&mut self, index: usize) {
        let Some(mut sequence) = self.waiting.remove(index) else {
            return;
        };
        self.speculator.change_load();
        self.admissions += 1;
        sequence.admission = self.admissions;
        self.running.push(sequence);
    }
}
