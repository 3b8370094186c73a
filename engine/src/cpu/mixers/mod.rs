//! The kinds of mixer that the CPU has kernels for.

mod attention;
mod delta;
mod mamba;
mod pass;
mod recurrent;

pub(super) use pass::{CpuMixer, MixerPass, Scratch};

use crate::{
    error::Result,
    model::{Attention, DeltaRule, LatentAttention, Mamba, Mixer},
};

pub(super) const KINDS: &[&str] = &[
    Attention::NAME,
    LatentAttention::NAME,
    Mamba::NAME,
    DeltaRule::NAME,
];

/// Reads what `mixer` needs beside its projections and its output matrix.
pub(super) fn load(mixer: &Mixer) -> Result<Box<dyn CpuMixer>> {
    Ok(match mixer {
        Mixer::Attention(block) => Box::new(attention::CpuAttention::new(block)),
        Mixer::Latent(block) => Box::new(attention::CpuLatentAttention::load(block)?),
        Mixer::Mamba(block) => Box::new(mamba::CpuMamba::load(block)?),
        Mixer::DeltaRule(block) => Box::new(delta::CpuDeltaRule::load(block)?),
    })
}
