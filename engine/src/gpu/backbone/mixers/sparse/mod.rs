//! The mixers that keep entries in their pages, or rings of rows in their states.

mod compressed;
mod compressor;
mod indexer;
mod ngram;
mod step;

pub(super) use compressed::GpuCompressedAttention;
pub(super) use indexer::GpuIndexer;
pub(super) use ngram::GpuNgramEmbedding;
