//! How much the scheduler may take on, from the user's limits and the model's sizes.

use bytesize::ByteSize;
use partita_engine::{CacheSize, MAX_PAGES, MAX_STEP_ROWS, Model, PAGE_TOKENS};

use crate::{Error, Result, limits::MAX_LOGIT_ROWS};

/// Large enough to be bound by arithmetic; larger only delays the other requests.
const DEFAULT_CHUNK: usize = 512;
const DEFAULT_SEQUENCES: usize = 64;

/// Recurrent states beyond two for each sequence, which keep the chats that are not running.
const SNAPSHOTS: usize = 16;

/// What a step of a prompt costs beside its rows, in rows of a dense model: its weights are read again.
const STEP_ROWS: usize = 3;

/// With fewer rows, a processor waits for its memory. A GPU needs whole chunks.
const LEAST_PIPELINED_CHUNK: usize = 128;

/// Positions become f32 for rope, which counts exactly up to here.
const MAX_CONTEXT: usize = 1 << 24;

/// A model with a short context gets room for several, up to this size.
const SEVERAL_CONTEXTS: u64 = 16;
const SEVERAL_CONTEXTS_BYTES: u64 = 2 << 30;

/// The user's limits; `None` for the default.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Limits {
    pub context: Option<usize>,
    pub kv_memory: Option<u64>,
    pub chunk: Option<usize>,
    pub sequences: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Capacity {
    /// The longest sequence. One always fits in the cache.
    pub context: usize,
    /// Prompt tokens per step.
    pub chunk: usize,
    /// Sequences in one step.
    pub sequences: usize,
    pub cache: CacheSize,
    /// What the pages and recurrent states take when all are in use.
    pub bytes: u64,
    /// The model's widest sliding window.
    pub window: Option<usize>,
    pub is_recurrent: bool,
    /// A layer's experts for each one that a row visits.
    pub sparsity: usize,
}

/// The bytes of a page, a window page and a recurrent state of one model.
#[derive(Clone, Copy)]
struct Sizes {
    page: u64,
    window_page: u64,
    state: u64,
    /// The most pages that one position's window touches.
    pages_in_window: u64,
}

impl Sizes {
    fn of(model: &Model) -> Self {
        let window_page = model.window_page_bytes() as u64;
        Self {
            page: (model.page_bytes() as u64 - window_page).max(1),
            window_page,
            state: model.state_bytes() as u64,
            pages_in_window: model.window().map_or(0, |it| it.div_ceil(PAGE_TOKENS) + 1) as u64,
        }
    }

    /// The window pages with which one sequence reads its prompt in whole chunks.
    fn least_window_pages(self) -> u64 {
        self.pages_in_window + (DEFAULT_CHUNK / PAGE_TOKENS) as u64
    }

    /// What [`Sizes::divide`] needs for one sequence of `tokens`, and its state.
    fn of_sequence(self, tokens: usize) -> u64 {
        let pages = tokens.div_ceil(PAGE_TOKENS) as u64;
        let windows = (self.least_window_pages() * self.window_page).max(pages * self.page);
        pages * self.page + windows.min(pages * self.window_page) + self.state
    }

    /// Divides `budget` between pages and window pages. The latter take at most half, and no more
    /// than the windows of `sequences` that run and as many that have run.
    fn divide(self, budget: u64, sequences: usize) -> [u64; 2] {
        if self.window_page == 0 {
            return [budget / self.page, 0];
        }
        let wanted = 2 * sequences as u64 * self.pages_in_window + 4 * self.least_window_pages();
        let window_pages = (budget / 2 / self.window_page)
            .clamp(self.least_window_pages(), wanted)
            .min(budget / (self.page + self.window_page));
        match window_pages < self.pages_in_window {
            true => [window_pages; 2],
            false => [
                (budget - window_pages * self.window_page) / self.page,
                window_pages,
            ],
        }
    }
}

impl Capacity {
    /// `free` is the memory of the decoder's device, and `weights` the most that weights take of it.
    pub(crate) fn new(model: &Model, limits: Limits, free: u64, weights: u64) -> Result<Self> {
        let within = |name: &str, value: Option<usize>, default: usize, most: usize| {
            let value = value.unwrap_or(default);
            let refusal = || Error::Settings(format!("{name} must be 1 to {most}, not {value}"));
            (1..=most)
                .contains(&value)
                .then_some(value)
                .ok_or_else(refusal)
        };
        let context = within(
            "the context",
            limits.context,
            model.context().min(MAX_CONTEXT),
            MAX_CONTEXT,
        )?;
        let chunk = within("the chunk", limits.chunk, DEFAULT_CHUNK, usize::MAX)?;
        let sequences = within(
            "the number of sequences",
            limits.sequences,
            DEFAULT_SEQUENCES,
            MAX_LOGIT_ROWS,
        )?;

        let sizes = Sizes::of(model);
        let least = sizes.page + sizes.window_page + sizes.state;
        let budget = limits.kv_memory.unwrap_or_else(|| {
            let one = sizes.of_sequence(context);
            let wanted = one
                .saturating_mul(SEVERAL_CONTEXTS)
                .min(SEVERAL_CONTEXTS_BYTES.max(2 * one));
            wanted.min((free.saturating_sub(weights) / 2).max(free / 8).max(least))
        });
        let states = (budget / 2 / sizes.state.max(1)).clamp(1, (2 * sequences + SNAPSHOTS) as u64);
        let sequences = sequences.min(states as usize);
        let for_pages = budget.saturating_sub(states * sizes.state);
        let [pages, window_pages] =
            (sizes.divide(for_pages, sequences)).map(|it| it.min(MAX_PAGES as u64));
        if pages == 0 {
            return Err(Error::Settings(format!(
                "{} of KV memory hold no token: this model needs at least {}",
                ByteSize(budget),
                ByteSize(least)
            )));
        }
        let sparsity = model
            .layers()
            .map(|(it, routes)| it.experts().len() / routes);
        Ok(Self {
            context: context.min(pages as usize * PAGE_TOKENS),
            chunk: chunk.min(MAX_STEP_ROWS - sequences),
            sequences,
            cache: CacheSize {
                pages: pages as usize,
                window_pages: window_pages as usize,
                states: states as usize,
            },
            bytes: pages * sizes.page + window_pages * sizes.window_page + states * sizes.state,
            window: model.window(),
            is_recurrent: sizes.state > 0,
            sparsity: sparsity.max().unwrap_or(1),
        })
    }

    /// The least KV memory that holds one sequence of `tokens`.
    pub(super) fn bytes_for(model: &Model, tokens: usize) -> u64 {
        let one = Sizes::of(model).of_sequence(tokens);
        // Recurrent states may take half of any budget.
        if model.state_bytes() > 0 {
            2 * one
        } else {
            one
        }
    }

    /// The prompt tokens in each step of a pipeline of `stages`, for a prompt of `tokens`. Stages
    /// idle while the first and last steps pass, and each step has a cost of its own: the sum of
    /// both is least where they are equal.
    pub(crate) fn pipelined_chunk(&self, tokens: usize, stages: usize, on_gpu: bool) -> usize {
        if stages == 1 || on_gpu {
            return self.chunk;
        }
        let best = (tokens * STEP_ROWS * self.sparsity / (stages - 1)).isqrt();
        (best
            .max(LEAST_PIPELINED_CHUNK)
            .next_multiple_of(PAGE_TOKENS))
        .min(self.chunk)
    }

    /// The most rows in one step.
    pub(crate) fn rows(&self) -> usize {
        self.chunk + self.sequences
    }
}
