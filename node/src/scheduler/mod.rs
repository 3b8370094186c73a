//! Continuous batching: which tokens of which requests go into the next batch.
//!
//! Several batches may be in flight. Every stage takes them in the order in which they were made, so
//! a page that one gives up can go straight to a later one.

mod admission;
mod allocation;
mod cache;
mod chunking;
mod drafting;
mod pool;
mod recording;
mod request_kind;
mod results;
mod sequence;
mod state;
#[cfg(test)]
mod tests;
mod window;

use std::collections::VecDeque;

use cache::Cache;
use partita_engine::Batch;
pub(crate) use request_kind::{Answering, DraftCounts, RequestKind, Sampled};
pub use results::{Constraint, FinishReason, Score, Token};
pub(crate) use sequence::Sequence;
use tokio::time::Instant;

use crate::{Error, monitor::Counters, planner::Capacity, speculation::Speculator};

/// What batches are cut for.
#[derive(Clone, Copy)]
pub(crate) struct Pipelining {
    /// The stages that can work at the same time.
    pub stages: usize,
    pub on_gpus: bool,
}

/// One sequence's rows in a batch that is in flight.
struct Sent {
    /// The sequence's [`Sequence::admission`].
    admission: u64,
    rows: usize,
    outputs: usize,
    /// Whether it follows a guess that has since been rejected.
    is_void: bool,
}

struct InFlight {
    spans: Vec<Sent>,
    /// When it was sent, if its time shows what a step of so many rows costs.
    timed_since: Option<Instant>,
}

pub(crate) struct Scheduler {
    capacity: Capacity,
    waiting: VecDeque<Sequence>,
    /// Oldest first.
    running: Vec<Sequence>,
    in_flight: VecDeque<InFlight>,
    last_recorded: Instant,
    pub speculator: Speculator,
    cache: Cache,
    admissions: u64,
    computed: u64,
    generated: u64,
    drafts: DraftCounts,
    preemptions: u64,
}

impl Scheduler {
    pub(crate) fn new(capacity: Capacity, speculator: Speculator) -> Self {
        Self {
            capacity,
            waiting: VecDeque::new(),
            running: Vec::new(),
            in_flight: VecDeque::new(),
            last_recorded: Instant::now(),
            speculator,
            cache: Cache::new(&capacity),
            admissions: 0,
            computed: 0,
            generated: 0,
            drafts: DraftCounts::default(),
            preemptions: 0,
        }
    }

    pub(crate) fn add(&mut self, mut sequence: Sequence) {
        sequence.hash_full_pages();
        self.waiting.push_back(sequence);
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    /// Whether [`Scheduler::record`] runs a user's constraint or a draft model.
    pub(crate) fn may_take_long(&self) -> bool {
        self.speculator.computes() || self.running.iter().any(|it| it.kind.is_guided())
    }

    /// The next batch, if there is work and room for one. Each must be given to
    /// [`Scheduler::record`] in turn, unless it is rolled back.
    pub(crate) fn schedule(&mut self, pipelining: Pipelining) -> Option<Batch> {
        // One batch more than there are stages hides the time that rows spend on the links.
        if self.in_flight.len() >= pipelining.stages + usize::from(pipelining.stages > 1) {
            return None;
        }
        self.waiting
            .retain(|sequence| !sequence.kind.is_abandoned());
        for mut abandoned in self.running.extract_if(.., |it| it.kind.is_abandoned()) {
            abandoned.vacate(&mut self.cache);
        }
        self.grow_or_preempt();
        self.admit();
        self.draft_ahead();
        let (mut batch, mut sent) = (Batch::default(), Vec::new());
        let others = self.running.len().saturating_sub(1);
        // A lone sequence's batch that follows another would seem quicker than it is.
        let is_timed = !self.has_prompt() && (others > 0 || self.in_flight.is_empty());
        for (rows, sequence) in self
            .divide_rows(pipelining)
            .into_iter()
            .zip(&mut self.running)
        {
            if let Some(span) = sequence.send(rows, &mut self.cache, others) {
                self.drafts.drafted += sequence.guesses.len().min(span.tokens.len());
                sent.push(Sent {
                    admission: sequence.admission,
                    rows: span.tokens.len(),
                    outputs: span.outputs,
                    is_void: false,
                });
                batch.spans.push(span);
            }
        }
        if sent.is_empty() {
            return None;
        }
        self.in_flight.push_back(InFlight {
            spans: sent,
            timed_since: is_timed.then(Instant::now),
        });
        Some(batch)
    }

    /// Forgets the batches in flight, which may have passed some layers. Writing keys and values
    /// twice does no harm, but a recurrent state can only go back to its last snapshot.
    pub(crate) fn roll_back(&mut self) {
        self.in_flight.clear();
        for index in (0..self.running.len()).rev() {
            if self.running[index].take_back() && self.capacity.is_recurrent {
                self.preempt(index);
            }
        }
    }

    /// Begins again on an empty cache. Nothing may be in flight.
    pub(crate) fn lose_cache(&mut self, capacity: Capacity) {
        for index in (0..self.running.len()).rev() {
            self.preempt(index);
        }
        self.cache = Cache::new(&capacity);
        self.capacity = capacity;
    }

    /// The tokens of each running sequence that would take pages from the prefix cache.
    pub(crate) fn shared_tokens(&self) -> impl Iterator<Item = &[u32]> {
        self.running.iter().filter_map(Sequence::shared_tokens)
    }

    /// Takes the prefix cache that `other` has filled, in place of an empty one of the same size.
    pub(crate) fn inherit_cache(&mut self, mut other: Self) {
        other.fail_all(&Error::Stopped);
        self.cache = other.cache;
    }

    /// Ends every request with `cause`. Nothing may be in flight.
    pub(crate) fn fail_all(&mut self, cause: &Error) {
        for mut sequence in self.running.drain(..).chain(self.waiting.drain(..)) {
            sequence.vacate(&mut self.cache);
            sequence.kind.end(Err(cause.clone()));
        }
    }

    pub(crate) fn counters(&self) -> Counters {
        Counters {
            waiting: self.waiting.len(),
            running: self.running.len(),
            preemptions: self.preemptions,
            pages_used: self.cache.pages.used(),
            pages: self.capacity.cache.pages,
            computed_tokens: self.computed,
            generated_tokens: self.generated,
            drafted_tokens: self.drafts.drafted as u64,
            accepted_tokens: self.drafts.accepted as u64,
        }
    }
}
