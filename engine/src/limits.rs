//! Sizes that the engine relies on, with their reasons.

/// Tokens in one page of the KV cache: whole vectors on every processor and whole tiles on a GPU,
/// yet little to waste at the end of a sequence or to recompute after a shared prefix.
pub const PAGE_TOKENS: usize = 32;

/// Experts in one layer. Published models have up to 512.
pub(crate) const MAX_EXPERTS: usize = 4096;

/// Rows in one step, which bounds the memory that activations take.
pub const MAX_STEP_ROWS: usize = 8192;
