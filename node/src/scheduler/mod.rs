//! Continuous batching: which tokens of which requests go into the next step.

mod capacity;
mod goal;
mod pages;
mod sequence;

use std::collections::VecDeque;

pub(crate) use capacity::{Capacity, Limits};
pub(crate) use goal::{Answering, Goal, Sampled};
use pages::Pages;
use partita_engine::{Batch, Rows};
pub(crate) use sequence::Sequence;

use crate::{Error, Status, limits::MAX_LOGIT_ROWS};

/// Prompt tokens per step while others are decoding, who wait for a whole step between tokens.
const SHARED_CHUNK: usize = 128;

pub(crate) struct Scheduler {
    capacity: Capacity,
    waiting: VecDeque<Sequence>,
    /// Oldest first.
    running: Vec<Sequence>,
    pages: Pages,
    computed: u64,
    generated: u64,
    pauses: u64,
}

impl Scheduler {
    pub(crate) fn new(capacity: Capacity) -> Self {
        let (waiting, running, pages) = (VecDeque::new(), Vec::new(), Pages::new(capacity.pages));
        Self {
            capacity,
            waiting,
            running,
            pages,
            computed: 0,
            generated: 0,
            pauses: 0,
        }
    }

    pub(crate) fn add(&mut self, mut sequence: Sequence) {
        sequence.shares_prefix &= self.capacity.reuses_prefixes;
        sequence.hash_full_pages();
        self.waiting.push_back(sequence);
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    /// The next step, if anyone still wants one. [`Scheduler::record`] must follow.
    pub(crate) fn schedule(&mut self) -> Option<Batch> {
        self.waiting
            .retain(|sequence| !sequence.goal.is_abandoned());
        for mut abandoned in self.running.extract_if(.., |s| s.goal.is_abandoned()) {
            abandoned.vacate(&mut self.pages);
        }
        self.grow_or_pause();
        self.admit();
        self.divide_rows();
        let scheduled = self
            .running
            .iter()
            .filter(|sequence| sequence.scheduled > 0);
        let spans: Vec<_> = scheduled.map(Sequence::span).collect();
        (!spans.is_empty()).then_some(Batch { spans })
    }

    /// When pages run out, the youngest sequence gives up its own and waits to be recomputed.
    fn grow_or_pause(&mut self) {
        let mut index = 0;
        while let Some(sequence) = self.running.get_mut(index) {
            if sequence.grow(&mut self.pages) {
                index += 1;
            } else if let Some(mut youngest) = self.running.pop() {
                youngest.vacate(&mut self.pages);
                youngest.hash_full_pages();
                self.waiting.push_front(youngest);
                self.pauses += 1;
            }
        }
    }

    /// First come, first served, except that one who waits for a twin's prefix lets others pass.
    fn admit(&mut self) {
        let mut index = 0;
        while self.running.len() < self.capacity.sequences && index < self.waiting.len() {
            let next = &mut self.waiting[index];
            if self
                .running
                .iter()
                .any(|other| next.should_follow(other, &self.pages))
            {
                index += 1;
                continue;
            }
            // A page is left for each that runs, or this one would be paused at once.
            if !next.start(&mut self.pages, self.running.len()) {
                return;
            }
            let taken = |state: &u32| self.running.iter().any(|other| other.state == *state);
            next.state = (0..).find(|state| !taken(state)).unwrap_or_default();
            self.running.extend(self.waiting.remove(index));
        }
    }

    /// Whoever decodes gets a row. Prompts share the chunk equally, so a long one stalls nobody.
    fn divide_rows(&mut self) {
        let (decoding, mut prompts): (Vec<_>, Vec<_>) = self
            .running
            .iter_mut()
            .partition(|sequence| sequence.pending() == 1);
        let mut rows = self.capacity.chunk.min(if decoding.is_empty() {
            usize::MAX
        } else {
            SHARED_CHUNK
        });
        let mut logits = MAX_LOGIT_ROWS - decoding.len();
        decoding
            .into_iter()
            .for_each(|sequence| sequence.scheduled = 1);
        prompts.sort_by_key(|sequence| sequence.pending());
        let count = prompts.len();
        for (index, sequence) in prompts.into_iter().enumerate() {
            let fair = sequence.pending().min(rows.div_ceil(count - index));
            sequence.scheduled = fair - sequence.outputs(fair).saturating_sub(logits);
            rows -= sequence.scheduled;
            logits -= sequence.outputs(sequence.scheduled);
        }
    }

    /// Hands each sequence its rows of the step's logits, and lets the finished ones go.
    pub(crate) fn record(&mut self, mut logits: Rows) {
        let width = logits.width();
        let mut rows = logits.values_mut().chunks_mut(width);
        for mut sequence in std::mem::take(&mut self.running) {
            let outputs = sequence.outputs(sequence.scheduled);
            self.computed += sequence.scheduled as u64;
            self.generated += if matches!(sequence.goal, Goal::Answer(_)) {
                outputs as u64
            } else {
                0
            };
            match sequence.record(rows.by_ref().take(outputs).collect(), &mut self.pages) {
                Ok(false) => self.running.push(sequence),
                outcome => {
                    sequence.vacate(&mut self.pages);
                    sequence.goal.end(outcome.map(drop));
                }
            }
        }
    }

    /// Ends every request with `cause`.
    pub(crate) fn fail_all(&mut self, cause: &Error) {
        for mut sequence in self.running.drain(..).chain(self.waiting.drain(..)) {
            sequence.vacate(&mut self.pages);
            sequence.goal.end(Err(cause.clone()));
        }
    }

    /// Tokens sampled so far, over all requests.
    pub(crate) fn generated(&self) -> u64 {
        self.generated
    }

    pub(crate) fn report(&self, status: &mut Status) {
        (status.waiting, status.running) = (self.waiting.len(), self.running.len());
        (status.kv_pages_used, status.kv_pages) = (self.pages.used(), self.capacity.pages);
        (status.computed_tokens, status.generated_tokens) = (self.computed, self.generated);
        status.pauses = self.pauses;
    }
}

#[cfg(test)]
mod tests;
