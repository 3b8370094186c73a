//! Continuous batching: which tokens of which requests go into the next batch.
//!
//! Several batches may be in flight. Every stage takes them in the order in which they were made, so
//! a page that one gives up can go straight to a later one.

mod allocation;
mod cache;
mod drafting;
mod pool;
mod request_kind;
mod results;
mod sequence;
mod state;
#[cfg(test)]
mod tests;
mod window;

use std::{
    collections::{HashMap, VecDeque},
    ops::Range,
};

use cache::Cache;
use partita_engine::{Batch, PAGE_TOKENS, Rows};
use rayon::prelude::*;
pub(crate) use request_kind::{Answering, DraftCounts, RequestKind, Sampled};
pub use results::{Constraint, FinishReason, Score, Token};
use sequence::Recorded;
pub(crate) use sequence::Sequence;
use tokio::time::Instant;

use crate::{
    Error,
    limits::MAX_LOGIT_ROWS,
    monitor::Counters,
    planner::Capacity,
    speculation::{FinalRows, Speculator},
};

/// Prompt tokens per step while others are decoding, who wait for a whole step between tokens.
/// A GPU takes little longer over four times as many.
const SHARED_CHUNK: usize = 128;
const SHARED_GPU_CHUNK: usize = 512;

/// Logits of a step from which its sequences are sampled on several threads.
const MANY_LOGITS: usize = 1 << 20;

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
        let (waiting, running, in_flight) = Default::default();
        Self {
            capacity,
            waiting,
            running,
            in_flight,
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

    /// When pages run out, the youngest sequence gives up its own.
    fn grow_or_preempt(&mut self) {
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
    fn preempt(&mut self, index: usize) {
        let mut sequence = self.running.remove(index);
        sequence.vacate(&mut self.cache);
        sequence.hash_full_pages();
        self.waiting.push_front(sequence);
    }

    /// First come, first served, except that groups share the places equally, and that one who
    /// waits for a twin's prefix lets others pass.
    fn admit(&mut self) {
        // The cache can shrink when a rank is lost.
        let room = self.capacity.cache.pages * PAGE_TOKENS;
        while let Some(index) = self
            .waiting
            .iter()
            .position(|sequence| sequence.length() > room)
        {
            let too_long = |it: Sequence| {
                (
                    Error::ContextExceeded {
                        tokens: it.length(),
                        room,
                    },
                    it.kind,
                )
            };
            self.waiting
                .remove(index)
                .map(too_long)
                .into_iter()
                .for_each(|(cause, kind)| kind.end(Err(cause)));
        }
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
                let victim = self.running.iter().rposition(|it| places_of(it) == most);
                victim.into_iter().for_each(|index| self.preempt(index));
                self.preemptions += 1;
            } else {
                return;
            }
        }
    }

    fn places_by_group(&self) -> HashMap<u64, usize> {
        let mut places = HashMap::new();
        self.running
            .iter()
            .filter_map(|sequence| sequence.group)
            .for_each(|group| *places.entry(group).or_default() += 1);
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

    /// The rows of each running sequence in the next batch. Those that decode go in as many groups
    /// as there are stages. Prompts share the chunk equally, so a long one stalls nobody.
    fn divide_rows(&self, Pipelining { stages, on_gpus }: Pipelining) -> Vec<usize> {
        let (running, mut rows) = (&self.running, vec![0; self.running.len()]);
        let (decoding, mut prompts): (Vec<_>, Vec<_>) =
            (0..running.len()).partition(|&index| running[index].is_decoding());
        let ready = decoding
            .iter()
            .filter(|&&index| running[index].pending() > 0);
        let group = Vec::from_iter(ready.take(decoding.len().div_ceil(stages)));
        let mut spare = self.decode_rows() - group.len();
        for &index in group {
            let unwanted = running[index].guesses.len() * usize::from(!prompts.is_empty());
            rows[index] = (running[index].pending().saturating_sub(unwanted)).min(1 + spare);
            spare -= rows[index].saturating_sub(1);
        }

        let prompt_tokens = prompts
            .iter()
            .map(|&index| running[index].prompt_rows)
            .sum();
        let mut chunk = self
            .capacity
            .pipelined_chunk(prompt_tokens, stages, on_gpus);
        if !decoding.is_empty() {
            let left = self.capacity.rows() - rows.iter().sum::<usize>();
            let shared = if on_gpus {
                SHARED_GPU_CHUNK
            } else {
                SHARED_CHUNK
            };
            chunk = chunk.min(shared).min(left);
        }
        let mut logits = MAX_LOGIT_ROWS - rows.iter().sum::<usize>();
        prompts.retain(|&index| running[index].pending() > 0);
        prompts.sort_by_key(|&index| running[index].pending());
        for (served, &index) in prompts.iter().enumerate() {
            let sequence = &running[index];
            let fair = sequence
                .pending()
                .min(chunk.div_ceil(prompts.len() - served));
            rows[index] = fair - sequence.outputs(fair).saturating_sub(logits);
            chunk -= rows[index];
            logits -= sequence.outputs(rows[index]);
        }
        rows
    }

    /// Hands each sequence its rows of the oldest batch's logits, lets the finished ones go, and
    /// drafts for the others. Gives the numbers of the tokens that it has sampled, counted over all
    /// requests. An MTP layer needs the `final_rows` of the whole batch.
    pub(crate) fn record(&mut self, mut logits: Rows, final_rows: Option<Rows>) -> Range<u64> {
        let (width, before) = (logits.width(), self.generated);
        let Some(batch) = self.in_flight.pop_front() else {
            return before..before;
        };
        if logits.values().len() >= MANY_LOGITS {
            self.sample_ahead(&batch.spans, &mut logits);
        }
        let (mut logits, mut first_row) = (logits.values_mut().chunks_mut(width), 0);
        for sent in &batch.spans {
            let rows = first_row..first_row + sent.rows;
            first_row = rows.end;
            self.computed += sent.rows as u64;
            let logits = logits.by_ref().take(sent.outputs).collect();
            self.record_span(sent, logits, final_rows.as_ref().map(|it| it.slice(rows)));
        }
        self.time_step(&batch);
        self.draft();
        before..self.generated
    }

    /// Samples the first row of each sequence's `logits` at once.
    fn sample_ahead(&mut self, spans: &[Sent], logits: &mut Rows) {
        let width = logits.width();
        let (mut rows, mut firsts) = (logits.values_mut().chunks_mut(width), HashMap::new());
        for sent in spans {
            let own: Vec<_> = rows.by_ref().take(sent.outputs).collect();
            let first = own.into_iter().next().filter(|_| !sent.is_void);
            firsts.extend(first.map(|row| (sent.admission, row)));
        }
        let running = self.running.iter_mut();
        let work: Vec<_> = running
            .filter_map(|it| Some((firsts.remove(&it.admission)?, it)))
            .collect();
        work.into_par_iter()
            .for_each(|(row, sequence)| sequence.sample_ahead(row));
    }

    fn record_span(&mut self, sent: &Sent, logits: Vec<&mut [f32]>, final_rows: Option<Rows>) {
        let is_owner = |it: &Sequence| it.admission == sent.admission && !sent.is_void;
        let Some(index) = self.running.iter().position(is_owner) else {
            return;
        };
        let sequence = &mut self.running[index];
        let (length, accepted) = (sequence.length(), sequence.drafts.accepted);
        let outcome = sequence.record(sent.rows, logits, &mut self.cache);
        self.generated += (sequence.length() - length) as u64;
        self.drafts.accepted += sequence.drafts.accepted - accepted;
        if let Ok(Recorded { kept, rejects, .. }) = &outcome {
            let final_rows = final_rows.map(|rows| FinalRows {
                start: kept.start,
                rows: rows.slice(0..kept.len()),
            });
            (self.speculator).follow(sequence.context(), final_rows.as_ref());
            let later = self.in_flight.iter_mut().flat_map(|batch| &mut batch.spans);
            for later in later.filter(|it| *rejects && it.admission == sent.admission) {
                later.is_void = true;
            }
        }
        if outcome.as_ref().map_or(true, |it| it.finishes) {
            let mut ended = self.running.remove(index);
            ended.vacate(&mut self.cache);
            ended.kind.end(outcome.map(drop));
            self.speculator.change_load();
        }
    }

    /// Forgets the batches in flight, which may have passed some layers. Writing keys and values
    /// twice does no harm, but a recurrent state cannot go back but to its last snapshot.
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
        (0..self.running.len())
            .rev()
            .for_each(|index| self.preempt(index));
        (self.cache, self.capacity) = (Cache::new(&capacity), capacity);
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
