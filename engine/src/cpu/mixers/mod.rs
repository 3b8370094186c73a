//! The kinds of mixer that the CPU has kernels for.

mod attention;
mod delta;
mod mamba;
mod ngram;
mod pass;
mod recent;
mod recurrent;

pub(super) use pass::{CpuMixer, MixerPass, Scratch};
pub(super) use recurrent::softplus;

use crate::{
    error::Result,
    model::{
        Attention, CompressedAttention, Connection, DeltaRule, Indexer, LatentAttention, Mamba,
        Mixer, NgramEmbedding,
    },
};

pub(super) const KINDS: &[&str] = &[
    Attention::NAME,
    LatentAttention::NAME,
    Mamba::NAME,
    DeltaRule::NAME,
    CompressedAttention::NAME,
    Indexer::NAME,
    NgramEmbedding::NAME,
    Connection::NAME,
];

/// Reads what `mixer` needs beside its projections and its output matrix.
pub(super) fn load(mixer: &Mixer) -> Result<Box<dyn CpuMixer>> {
    Ok(match mixer {
        Mixer::Attention(block) => Box::new(attention::CpuAttention::new(block)),
        Mixer::Latent(block) => Box::new(attention::CpuLatentAttention::load(block)?),
        Mixer::Mamba(block) => Box::new(mamba::CpuMamba::load(block)?),
        Mixer::DeltaRule(block) => Box::new(delta::CpuDeltaRule::load(block)?),
        Mixer::Compressed(block) => Box::new(attention::CpuCompressedAttention::load(block)?),
        Mixer::Indexer(block) => Box::new(attention::CpuIndexer::load(block)?),
        Mixer::Ngrams(block) => Box::new(ngram::CpuNgramEmbedding::new(block)),
    })
}
