//! Attention in which each row has its own list of keys, and the indexer that makes such lists.
//!
//! The keys lie one after another, so that reading a few reads nothing else. A kernel gathers 32 of
//! them at a time into the layout of a dense page.

mod compressed;
mod compressor;
mod indexer;
mod listed;
mod rows;
mod selected;
#[cfg(test)]
mod tests;

pub(in crate::cpu::mixers) use compressed::CpuCompressedAttention;
pub(in crate::cpu::mixers) use indexer::CpuIndexer;
pub(super) use selected::SparseCache;
