//! The kinds of mixer that the GPU has kernels for, and the norm and products around each.

mod attention;
mod copy;
mod delta;
mod latent;
mod mamba;
mod pass;
mod query;
mod recurrent;
mod sparse;

use pass::{GpuMixer, MixerPass};

use super::{pool::Pool, table::BatchTable};
use crate::{
    error::Result,
    gpu::{
        products::{Dense, Gain, Output},
        runtime::{Buffer, Gpu, Scratch, View, Work, padded},
    },
    grouped::Rows,
    model::{
        Attention, CompressedAttention, Connection, DeltaRule, Indexer, LatentAttention, Mamba,
        Mixer, NgramEmbedding,
    },
};

pub(in crate::gpu) const KINDS: &[&str] = &[
    Attention::NAME,
    LatentAttention::NAME,
    Mamba::NAME,
    DeltaRule::NAME,
    CompressedAttention::NAME,
    Indexer::NAME,
    NgramEmbedding::NAME,
    Connection::NAME,
];

fn load_core(gpu: &Gpu, mixer: &Mixer) -> Result<Box<dyn GpuMixer>> {
    Ok(match mixer {
        Mixer::Attention(block) => Box::new(attention::GpuAttention::load(gpu, block)?),
        Mixer::Latent(block) => Box::new(latent::GpuLatentAttention::load(gpu, block)?),
        Mixer::Mamba(block) => Box::new(mamba::GpuMamba::load(gpu, block)?),
        Mixer::DeltaRule(block) => Box::new(delta::GpuDeltaRule::load(gpu, block)?),
        Mixer::Compressed(block) => Box::new(sparse::GpuCompressedAttention::load(gpu, block)?),
        Mixer::Indexer(block) => Box::new(sparse::GpuIndexer::load(gpu, block)?),
        Mixer::Ngrams(block) => Box::new(sparse::GpuNgramEmbedding::load(gpu, block)?),
    })
}

/// What a step has for a mixer.
pub(super) struct StepInputs<'a> {
    pub table: &'a BatchTable,
    pub residual: &'a View,
    pub ngrams: Option<&'a Rows>,
    pub streams: Option<&'a View>,
    pub selected: &'a Buffer,
}

pub(super) struct LoadedMixer {
    norm: Gain,
    /// Whether its input is the rows of the n-gram table.
    takes_ngrams: bool,
    projections: Dense,
    core: Box<dyn GpuMixer>,
    output: Option<Dense>,
    pub window: Option<usize>,
    pub pages: Pool,
    pub states: Pool,
}

impl LoadedMixer {
    pub(super) fn load(gpu: &Gpu, mixer: &Mixer) -> Result<Self> {
        Ok(Self {
            norm: Gain::load(gpu, mixer.norm())?,
            takes_ngrams: matches!(mixer, Mixer::Ngrams(_)),
            projections: Dense::load(gpu, &mixer.projections())?,
            core: load_core(gpu, mixer)?,
            output: (mixer.output().map(|it| Dense::load(gpu, &[it]))).transpose()?,
            window: mixer.window(),
            pages: Pool::new(mixer.gpu_page_bytes(), "a layer's KV cache"),
            states: Pool::new(mixer.state_bytes(), "a layer's states"),
        })
    }

    pub(super) fn apply(&self, work: &mut Work, step: StepInputs, output: Output) -> Result<()> {
        let table = step.table;
        for &resumed in &table.resumed {
            self.states.copy(work, resumed)?;
        }
        let projected = work.rows(Scratch::Projected, table.rows, self.projections.width)?;
        let ngrams = step.ngrams.filter(|_| self.takes_ngrams);
        let ngrams = ngrams.map(|it| work.upload(Scratch::LatentHeads, it.values(), it.width()));
        let ngrams = ngrams.transpose()?;
        let input = (ngrams.as_ref()).map_or(step.residual.normed(&self.norm), View::plain);
        self.projections
            .apply(work, input, projected.overwritten())?;

        let width = self.output.as_ref().map_or(padded(1), |it| it.input_width);
        let mixed = work.rows(Scratch::Mixed, table.rows, width)?;
        if mixed.width != padded(mixed.width) {
            work.clear(&mixed.buffer, mixed.span());
        }
        let pass = MixerPass {
            table,
            projected: &projected,
            mixed: &mixed,
            streams: step.streams,
            selected: step.selected,
            pages: &self.pages.segments(&table.slots.pages),
            states: &self.states.segments(&table.slots.states),
        };
        self.core.mix(work, &pass)?;
        (self.output.iter()).try_for_each(|it| it.apply(work, mixed.plain(), output))
    }
}
