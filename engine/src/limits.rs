//! Sizes that the engine relies on, with their reasons.

/// Tokens in one page of the KV cache: whole vectors on every processor and whole tiles on a GPU,
/// yet little to waste at the end of a sequence or to recompute after a shared prefix.
pub const PAGE_TOKENS: usize = 32;

/// Experts in one layer. Published models have up to 512.
pub(crate) const MAX_EXPERTS: usize = 4096;

/// Rows in one step, which bounds the memory that activations take.
pub const MAX_STEP_ROWS: usize = 8192;

/// A step of one span with up to this many tokens gives, on the CPU, the same bits as a step for
/// each token does. So the number of drafts that are checked together changes no result.
pub const SHORT_SPAN_ROWS: usize = 8;

/// Layers in one model. The largest published models have 126.
pub(crate) const MAX_LAYERS: usize = 1024;

/// Heads of one mixer. Published models have up to 256.
pub(crate) const MAX_HEADS: usize = 4096;

/// Pages of the KV cache: 33 million tokens. Page numbers index a table, so they must be bounded.
pub const MAX_PAGES: usize = 1 << 20;

/// Slots for recurrent state, of which each running sequence has one, and each snapshot.
pub(crate) const MAX_STATES: usize = 1 << 16;
