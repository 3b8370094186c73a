//! Filling the KV cache of new backbones while the old ones go on answering.
//!
//! The pipeline takes turns: steps under the table in force, then a short spell of prefill under the
//! next. That fills a prefix cache with the tokens of the running requests. When it has caught up,
//! the requests move over, and recompute only their last page.

use std::{collections::HashSet, sync::Arc, time::Duration};

use partita_engine::PAGE_TOKENS;
use tokio::{sync::mpsc, time::Instant};

use crate::{
    Result,
    group::Table,
    pipeline::Installed,
    planner::Capacity,
    scheduler::{Pipelining, Sampled, Scheduler, Sequence},
};

/// No further batch is begun in a turn that has lasted this long, since answers wait meanwhile.
const TURN: Duration = Duration::from_millis(30);

/// A batch has this many rows, or more where that would not outrun the answers.
const LEAST_ROWS: usize = 8;
const ROWS_PER_ANSWER: usize = 4;

/// The move waits this long for a moment when the requests' last pages have at most [`LEAST_ROWS`].
const LONGEST_WAIT_FOR_SHORT_PAGES: Duration = Duration::from_secs(2);

pub(super) struct WarmUp {
    pub table: Arc<Table>,
    scheduler: Scheduler,
    /// The runs of tokens that the scheduler was last given.
    given: HashSet<Vec<u32>>,
    /// Keeps those from counting as abandoned.
    readers: Vec<mpsc::UnboundedReceiver<Result<Sampled>>>,
    /// The answers have the pipeline until then, and for at least one step.
    next_turn: Instant,
    has_stepped: bool,
    first_caught_up: Option<Instant>,
}

/// What is to be done next.
#[derive(PartialEq, Eq)]
pub(super) enum Due {
    Step,
    Turn,
    Move,
}

impl WarmUp {
    /// `None` if the cache of `next` cannot be filled beside that of `current`.
    pub(super) fn new(current: &Table, next: Arc<Table>, running: usize) -> Option<Self> {
        let capacity = next.capacity?;
        if !next.is_usable() || next.shares_backbone_with(current) {
            return None;
        }
        let chunk = capacity
            .chunk
            .min(LEAST_ROWS.max(ROWS_PER_ANSWER * running));
        Some(Self {
            table: next,
            scheduler: Scheduler::new(Capacity { chunk, ..capacity }, Default::default()),
            given: HashSet::new(),
            readers: Vec::new(),
            next_turn: Instant::now(),
            has_stepped: true,
            first_caught_up: None,
        })
    }

    /// Takes up what the `answering` scheduler has computed since the last round.
    pub(super) fn due(&mut self, answering: &Scheduler, vocabulary: usize) -> Result<Due> {
        if self.scheduler.is_idle() {
            let full_pages = |tokens: &[u32]| (tokens.len() - 1) / PAGE_TOKENS * PAGE_TOKENS;
            let wanted = answering.shared_tokens().map(|it| &it[..full_pages(it)]);
            let wanted: Vec<_> = wanted.filter(|tokens| !tokens.is_empty()).collect();
            self.readers.clear();
            for tokens in wanted.iter().filter(|it| !self.given.contains(**it)) {
                let (sequence, reader) = Sequence::prefill(tokens.to_vec(), vocabulary)?;
                self.scheduler.add(sequence);
                self.readers.push(reader);
            }
            if self.scheduler.is_idle() {
                let rest = answering
                    .shared_tokens()
                    .map(|it| it.len() - full_pages(it));
                let rest = Vec::from_iter(rest);
                // A request that takes nothing from the prefix cache had better end first.
                let all_gain = rest.len() == answering.counters().running;
                return Ok(match all_gain {
                    true => self.when_caught_up(rest.iter().sum()),
                    false => Due::Step,
                });
            }
            self.given = wanted.into_iter().map(Vec::from).collect();
        }
        let is_its_turn = self.has_stepped && self.next_turn <= Instant::now();
        Ok(if is_its_turn { Due::Turn } else { Due::Step })
    }

    fn when_caught_up(&mut self, rows_left: usize) -> Due {
        let waited = self.first_caught_up.get_or_insert(Instant::now()).elapsed();
        let is_short = self.has_stepped && rows_left <= LEAST_ROWS;
        if is_short || waited >= LONGEST_WAIT_FOR_SHORT_PAGES {
            Due::Move
        } else {
            Due::Step
        }
    }

    /// Takes note that the answers have had a step.
    pub(super) fn stepped(&mut self) {
        self.has_stepped = true;
    }

    /// Prefills through `pipeline`, which has its table installed. If this fails or is dropped
    /// midway, the warm-up is of no more use.
    pub(super) async fn take_turn(&mut self, pipeline: &Arc<Installed>) -> Result<()> {
        let began = Instant::now();
        let pipelining = Pipelining {
            stages: 1,
            on_gpus: pipeline.is_on_gpus(),
        };
        for number in 0.. {
            let Some(batch) = self.scheduler.schedule(pipelining) else {
                break;
            };
            let computed = pipeline.clone().forward(number, batch).await?;
            self.scheduler.record(computed.logits, None);
            if began.elapsed() >= TURN {
                break;
            }
        }
        (self.next_turn, self.has_stepped) = (Instant::now() + began.elapsed(), false);
        Ok(())
    }

    /// The scheduler whose prefix cache is in the new backbones.
    pub(super) fn finish(self) -> Scheduler {
        self.scheduler
    }
}
