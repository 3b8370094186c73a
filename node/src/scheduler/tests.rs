//! The scheduler against a stand-in model whose next token is a hash of all that its page table
//! leads to, so that any wrong, shared or stale page changes the answer. Its window pages and its
//! recurrent state must tell the same history.

use std::{collections::HashMap, sync::Arc};

use partita_engine::{CacheSize, PAGE_TOKENS, Rows, Sampler, Sampling, Span};
use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::*;
use crate::{Result, speculation::Scripted};

const VOCABULARY: usize = 16;

fn next_token(history: &[u32]) -> u32 {
    u32::from(blake3::hash(bytemuck::cast_slice(history)).as_bytes()[0]) % VOCABULARY as u32
}

/// Guesses the stand-in model's next tokens, but gets `wrong` of 16 wrong.
fn guessing(wrong: u8) -> Speculator {
    let script = move |history: &[u32]| {
        let mut tokens = history.to_vec();
        for _ in 0..40 {
            let is_wrong = blake3::hash(bytemuck::cast_slice(&tokens)).as_bytes()[1] % 16 < wrong;
            tokens.push(next_token(&tokens) ^ u32::from(is_wrong));
        }
        tokens.split_off(history.len())
    };
    Scripted(Arc::new(script)).speculator()
}

struct Bench {
    scheduler: Scheduler,
    cache: Vec<[u32; PAGE_TOKENS]>,
    windows: HashMap<u32, [u32; PAGE_TOKENS]>,
    states: HashMap<u32, Vec<u32>>,
    stages: usize,
    /// Those that the model has not run yet.
    batches: VecDeque<Batch>,
}

impl Bench {
    fn new(pages: usize, chunk: usize) -> Self {
        let context = pages * PAGE_TOKENS;
        let capacity = Capacity {
            context,
            chunk,
            sequences: 6,
            cache: CacheSize {
                pages,
                window_pages: 0,
                states: 1,
            },
            bytes: 0,
            window: None,
            is_recurrent: false,
            sparsity: 4,
        };
        Self {
            scheduler: Scheduler::new(capacity, Speculator::default()),
            cache: vec![[0; PAGE_TOKENS]; pages],
            windows: HashMap::new(),
            states: HashMap::new(),
            stages: 1,
            batches: VecDeque::new(),
        }
    }

    fn with_window(mut self, tokens: usize, pages: usize) -> Self {
        let mut capacity = self.scheduler.capacity;
        (capacity.window, capacity.cache.window_pages) = (Some(tokens), pages);
        self.scheduler = Scheduler::new(capacity, Speculator::default());
        self
    }

    fn with_states(mut self, states: usize) -> Self {
        let mut capacity = self.scheduler.capacity;
        (capacity.is_recurrent, capacity.cache.states) = (true, states);
        self.scheduler = Scheduler::new(capacity, Speculator::default());
        self
    }

    /// How many tokens of `prompt` are cached. Its answer of `tokens` is added to it.
    fn turn(&mut self, prompt: &mut Vec<u32>, tokens: usize) -> usize {
        let answer = self.ask(prompt, tokens);
        self.finish();
        let answer = drain(answer);
        prompt.extend(answer.iter().map(|it| it.token.id));
        answer[0].cached_tokens
    }

    fn check_window_and_state(&mut self, span: &Span, history: &[u32]) {
        let capacity = self.scheduler.capacity;
        assert!(capacity.cache.holds(span));
        if let Some(window) = capacity.window {
            for at in (span.start + 1).saturating_sub(window)..history.len() {
                let page = self.windows.entry(span.window_pages[at / PAGE_TOKENS]);
                let kept = &mut page.or_default()[at % PAGE_TOKENS];
                // It stands for the keys of a later layer, which depend on all tokens so far.
                let key = history[..=at]
                    .iter()
                    .fold(7, |key: u32, it| key.wrapping_mul(31) ^ it);
                assert!(at >= span.start || *kept == key);
                *kept = key;
            }
        }
        if capacity.is_recurrent {
            let before = &history[..span.start];
            assert!(before.is_empty() || self.states[&span.resume.unwrap_or(span.state)] == before);
            self.states.insert(span.state, history.to_vec());
        }
    }

    fn ask(&mut self, prompt: &[u32], tokens: usize) -> UnboundedReceiver<Result<Sampled>> {
        self.ask_with(prompt, tokens, None, None)
    }

    fn ask_with(
        &mut self,
        prompt: &[u32],
        tokens: usize,
        group: Option<u64>,
        constraint: Option<Box<dyn Constraint>>,
    ) -> UnboundedReceiver<Result<Sampled>> {
        let (output, answer) = unbounded_channel();
        let answering = Answering {
            sampler: Sampler::new(&Sampling::greedy(), prompt, VOCABULARY).unwrap(),
            constraint,
            logprobs: None,
            stop_tokens: Vec::new(),
            max_length: prompt.len() + tokens,
            output,
        };
        let mut sequence = Sequence::new(prompt.to_vec(), RequestKind::Answer(answering));
        sequence.group = group;
        self.scheduler.add(sequence);
        answer
    }

    fn fill_pipeline(&mut self) {
        let pipelining = Pipelining {
            stages: self.stages,
            on_gpus: false,
        };
        self.batches
            .extend(std::iter::from_fn(|| self.scheduler.schedule(pipelining)));
    }

    /// Drops the batches in flight, and perhaps the cache.
    fn interrupt(&mut self, loses_cache: bool) {
        self.batches.clear();
        self.scheduler.roll_back();
        if loses_cache {
            self.cache.fill([0; PAGE_TOKENS]);
            (self.windows, self.states) = Default::default();
            self.scheduler.lose_cache(self.scheduler.capacity);
        }
    }

    fn step(&mut self) {
        self.fill_pipeline();
        let Some(batch) = self.batches.pop_front() else {
            return;
        };
        let mut logits = Vec::new();
        for span in batch.spans {
            let slot = |position: usize| {
                (
                    span.pages[position / PAGE_TOKENS] as usize,
                    position % PAGE_TOKENS,
                )
            };
            let end = span.start + span.tokens.len();
            for ((page, offset), token) in (span.start..end).map(slot).zip(&span.tokens) {
                self.cache[page][offset] = *token;
            }
            let history: Vec<_> = (0..end)
                .map(slot)
                .map(|(page, offset)| self.cache[page][offset])
                .collect();
            self.check_window_and_state(&span, &history);
            for length in end + 1 - span.outputs..=end {
                let next = next_token(&history[..length]);
                logits.extend((0..VOCABULARY as u32).map(|id| f32::from(id == next)));
            }
        }
        self.scheduler
            .record(Rows::new(VOCABULARY, logits).unwrap(), None);
    }

    fn finish(&mut self) {
        (0..100_000)
            .take_while(|_| (self.step(), !self.scheduler.is_idle()).1)
            .for_each(drop);
        assert!(self.scheduler.is_idle());
        let Cache {
            pages,
            window_pages,
            states,
            ..
        } = &self.scheduler.cache;
        assert_eq!(pages.used() + window_pages.used() + states.used(), 0);
    }
}

fn drain(mut answer: UnboundedReceiver<Result<Sampled>>) -> Vec<Sampled> {
    std::iter::from_fn(|| answer.try_recv().ok())
        .map(Result::unwrap)
        .collect()
}

#[test]
fn answers_survive_sharing_preemption_cancelling_and_lost_stages() {
    let (mut pauses, mut cached, mut drafts) = (0, 0, DraftCounts::default());
    for seed in 0..80 {
        let rng = &mut ChaCha8Rng::seed_from_u64(seed);
        let mut bench = Bench::new(rng.random_range(6..20), rng.random_range(1..200));
        if seed % 2 == 1 {
            let window: usize = rng.random_range(1..100);
            bench = bench.with_window(
                window,
                window.div_ceil(PAGE_TOKENS) + rng.random_range(1..12),
            );
        }
        if seed % 4 >= 2 {
            bench = bench.with_states(rng.random_range(1..12));
        }
        if seed % 3 > 0 {
            bench.scheduler.speculator = guessing([0, 1, 5, 16][rng.random_range(0..4)]);
        }
        bench.stages = rng.random_range(1..5);
        let mut asked = Vec::new();
        for _ in 0..25 {
            let mut prompt = vec![rng.random_range(0..2); rng.random_range(0..100)];
            prompt.extend((0..rng.random_range(1..20)).map(|_| rng.random_range(0..16)));
            let tokens = rng.random_range(1..70);
            asked.push((bench.ask(&prompt, tokens), prompt, tokens));
            (0..rng.random_range(0..9)).for_each(|_| bench.step());
            if rng.random_bool(0.1) {
                bench.interrupt(rng.random_bool(0.5));
            }
            if rng.random_bool(0.2) {
                asked.swap_remove(rng.random_range(0..asked.len()));
            }
        }
        bench.finish();
        pauses += bench.scheduler.preemptions;
        drafts.drafted += bench.scheduler.drafts.drafted;
        drafts.accepted += bench.scheduler.drafts.accepted;
        for (answer, mut history, tokens) in asked {
            let answer = drain(answer);
            assert_eq!(answer.len(), tokens, "seed {seed}");
            cached += answer[0].cached_tokens;
            for sampled in answer {
                assert_eq!(sampled.token.id, next_token(&history), "seed {seed}");
                history.push(sampled.token.id);
            }
        }
    }
    assert!(
        pauses > 0 && cached > 0,
        "{pauses} pauses, {cached} cached tokens"
    );
    assert!(drafts.accepted > 5000 && drafts.drafted > drafts.accepted + 5000);
}

#[test]
fn right_guesses_save_steps_and_fill_the_stages() {
    let mut bench = Bench {
        stages: 3,
        ..Bench::new(200, 512)
    };
    bench.scheduler.speculator = guessing(0);
    let answer = bench.ask(&[1; 5], 81);
    bench.step();
    bench.fill_pipeline();
    assert_eq!(
        Vec::from_iter(bench.batches.iter().map(Batch::rows)),
        [8; 4]
    );
    (0..10).for_each(|_| bench.step());
    let answer = drain(answer);
    assert_eq!((answer.len(), answer[80].drafts.accepted), (81, 79));
}

#[test]
fn guesses_leave_the_prefix_cache_as_it_would_be() {
    for (wrong, is_recurrent) in [(1, false), (3, true), (16, true), (0, true)] {
        let mut bench = Bench::new(200, 512).with_window(64, 20);
        if is_recurrent {
            bench = bench.with_states(8);
        }
        bench.scheduler.speculator = guessing(wrong);
        let mut chat = vec![7; 100];
        let cached = [92, 90, 1].map(|tokens| {
            chat.push(8);
            bench.turn(&mut chat, tokens)
        });
        assert_eq!(cached, [0, 192, 256]);
        assert!(bench.scheduler.drafts.drafted > 100);
    }
}

#[test]
fn twins_compute_their_prompt_once() {
    let mut bench = Bench::new(100, 512);
    let answers = [(); 4].map(|()| bench.ask(&[7; 330], 1));
    bench.finish();
    assert_eq!(
        answers.map(|answer| drain(answer)[0].cached_tokens),
        [0, 320, 320, 320]
    );
}

#[test]
fn a_recurrent_chat_resumes_after_its_answer_or_before_dropped_reasoning() {
    let mut bench = Bench::new(200, 512).with_states(8);
    let mut chat = vec![7; 1000];
    assert_eq!(bench.turn(&mut chat, 500), 0);
    chat.extend([8; 40]);
    assert_eq!(bench.turn(&mut chat, 1), 1472);
    chat.truncate(997);
    chat.extend([9; 50]);
    assert_eq!(bench.turn(&mut chat, 1), 992);
}

#[test]
fn the_point_where_prompts_part_is_kept_for_the_next() {
    let fresh = || Bench::new(200, 512);
    for mut bench in [fresh().with_states(8), fresh().with_window(64, 20)] {
        let cached =
            [1, 2, 3].map(|own| bench.turn(&mut [vec![7; 330], vec![own; 900]].concat(), 1));
        assert_eq!(cached, [0, 0, 320]);
    }
}

#[test]
fn a_window_holds_few_pages_and_outlives_long_reasoning() {
    let mut bench = Bench::new(200, 512).with_window(64, 10);
    let mut chat = vec![7; 1000];
    assert_eq!(bench.turn(&mut chat, 1000), 0);
    assert_eq!(bench.windows.len(), 10);
    chat.truncate(997);
    chat.extend([9; 50]);
    assert_eq!(bench.turn(&mut chat, 1), 992);
    assert_eq!(bench.scheduler.preemptions, 0);
}

#[test]
fn a_long_prompt_does_not_stall_a_short_one() {
    let mut bench = Bench::new(200, 512);
    let (long, short) = (bench.ask(&[1; 5000], 1), bench.ask(&[2; 20], 3));
    (0..3).for_each(|_| bench.step());
    assert_eq!((drain(long).len(), drain(short).len()), (0, 3));
}

#[test]
fn every_stage_has_a_chunk_of_a_prompt_or_a_group_of_answers() {
    let rows_in_flight = |bench: &mut Bench| {
        bench.fill_pipeline();
        Vec::from_iter(bench.batches.iter().map(Batch::rows))
    };
    let mut bench = Bench {
        stages: 2,
        ..Bench::new(200, 512)
    };
    let long = bench.ask(&[1; 2048], 1);
    assert_eq!(rows_in_flight(&mut bench), [160; 3]);
    bench.finish();
    let short = [2, 3, 4, 5, 6, 7].map(|token| bench.ask(&[token; 5], 50));
    (0..9).for_each(|_| bench.step());
    assert_eq!(rows_in_flight(&mut bench), [3, 3]);
    drop((long, short));
}

#[test]
fn a_large_group_makes_room_for_a_newcomer() {
    let mut bench = Bench::new(200, 512);
    let group = Vec::from_iter((0..16).map(|token| bench.ask_with(&[token; 5], 40, Some(1), None)));
    (0..3).for_each(|_| bench.step());
    let newcomer = bench.ask(&[9; 9], 3);
    (0..3).for_each(|_| bench.step());
    assert_eq!(drain(newcomer).len(), 3);
    bench.finish();
    assert!(group.into_iter().all(|answer| drain(answer).len() == 40));
}

#[test]
fn a_constraint_that_panics_fails_only_its_own_request() {
    struct Broken;
    impl Constraint for Broken {
        fn mask(&mut self, _: &mut [f32]) -> Result<(), String> {
            panic!("a user's bug")
        }

        fn accept(&mut self, _: u32) -> Result<(), String> {
            Ok(())
        }
    }
    let mut bench = Bench::new(20, 512);
    let (mut culprit, bystander) = (
        bench.ask_with(&[1], 5, None, Some(Box::new(Broken))),
        bench.ask(&[2], 5),
    );
    bench.finish();
    assert!(
        matches!(culprit.try_recv(), Ok(Err(Error::Request(cause))) if cause.contains("panicked"))
    );
    assert_eq!(drain(bystander).len(), 5);
}

#[test]
fn a_sequence_that_outgrows_a_shrunken_cache_is_refused() {
    let mut bench = Bench::new(20, 512);
    let mut answer = bench.ask(&[1; 5 * PAGE_TOKENS], 5);
    let mut capacity = bench.scheduler.capacity;
    capacity.cache.pages = 4;
    bench.scheduler.lose_cache(capacity);
    bench.finish();
    assert!(matches!(
        answer.try_recv(),
        Ok(Err(Error::ContextExceeded { .. }))
    ));
}
