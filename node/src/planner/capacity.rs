//! How much the scheduler may take on, from the user's limits and the model's sizes.

use bytesize::ByteSize;
use partita_engine::{MAX_STEP_ROWS, Model, PAGE_TOKENS};

use crate::{Error, Result, limits::MAX_LOGIT_ROWS};

/// Large enough to be bound by arithmetic; larger only delays the other requests.
const DEFAULT_CHUNK: usize = 512;
const DEFAULT_SEQUENCES: usize = 64;

const STEPS_PER_STAGE: usize = 4;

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
    pub pages: usize,
    /// What the pages and recurrent states take when all are in use.
    pub bytes: u64,
    /// A recurrent state holds only its sequence's latest position, so no prefix can be resumed.
    /// Sliding windows can: their layers keep every page.
    pub reuses_prefixes: bool,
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

        let (page, state) = (model.page_bytes().max(1) as u64, model.state_bytes() as u64);
        let budget = limits.kv_memory.unwrap_or_else(|| {
            let one = context.div_ceil(PAGE_TOKENS) as u64 * page + state;
            let wanted = one
                .saturating_mul(SEVERAL_CONTEXTS)
                .min(SEVERAL_CONTEXTS_BYTES.max(2 * one));
            wanted.min(
                (free.saturating_sub(weights) / 2)
                    .max(free / 8)
                    .max(page + state),
            )
        });
        let sequences = sequences.min((budget / 2 / state.max(1)).max(1) as usize);
        let states = sequences as u64 * state;
        let pages = (budget.saturating_sub(states) / page).min(u32::MAX.into());
        if pages == 0 {
            return Err(Error::Settings(format!(
                "{} of KV memory hold no token: this model needs at least {}",
                ByteSize(budget),
                ByteSize(page + state)
            )));
        }
        Ok(Self {
            context: context.min(pages as usize * PAGE_TOKENS),
            chunk: chunk.min(MAX_STEP_ROWS - sequences),
            sequences,
            pages: pages as usize,
            bytes: pages * page + states,
            reuses_prefixes: state == 0,
        })
    }

    /// The least KV memory that holds one sequence of `tokens`.
    pub(super) fn bytes_for(model: &Model, tokens: usize) -> u64 {
        let one =
            (tokens.div_ceil(PAGE_TOKENS) * model.page_bytes().max(1) + model.state_bytes()) as u64;
        // Recurrent states may take half of any budget.
        if model.state_bytes() > 0 {
            2 * one
        } else {
            one
        }
    }

    /// The prompt tokens in each step of a pipeline of `stages`, for a prompt of `tokens`. Only the
    /// first and last steps leave stages idle, so there should be several for each stage.
    pub(crate) fn pipelined_chunk(&self, tokens: usize, stages: usize, on_gpu: bool) -> usize {
        if stages == 1 || on_gpu {
            return self.chunk;
        }
        self.chunk.min(
            tokens
                .div_ceil(STEPS_PER_STAGE * stages)
                .max(LEAST_PIPELINED_CHUNK),
        )
    }

    /// The most rows in one step.
    pub(crate) fn rows(&self) -> usize {
        self.chunk + self.sequences
    }
}
