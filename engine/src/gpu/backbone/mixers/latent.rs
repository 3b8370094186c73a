//! Latent attention, between its projections. In its temporaries every head is padded.

use super::{
    attention::GpuAttention,
    copy::{copy_heads, padded_heads},
    pass::{GpuMixer, MixerPass},
    query::GpuQueryUp,
};
use crate::{
    error::Result,
    gpu::{
        kernels::{Kernel, THREADS, Variant},
        products::Dense,
        runtime::{Buffer, Gpu, Scratch, View, Work, padded},
    },
    model::LatentAttention,
};

pub(super) struct GpuLatentAttention {
    query_up: Option<GpuQueryUp>,
    key_up: Dense,
    value_up: Dense,
    attention: GpuAttention,
    /// `latent.wgsl`, and what it takes.
    assemble: Variant,
    latent_gain: Buffer,
    latent_start: usize,
    epsilon: f32,
    heads: usize,
    query_size: usize,
    key_size: usize,
    value_size: usize,
}

impl GpuLatentAttention {
    pub(super) fn load(gpu: &Gpu, block: &LatentAttention) -> Result<Self> {
        let (heads, key_size) = (block.heads, block.shape().head_size);
        let query_up = match &block.query_up {
            Some(up) => Some(GpuQueryUp::load(
                gpu,
                &up.norm,
                &padded_heads(&up.linear, heads),
            )?),
            None => None,
        };
        Ok(Self {
            query_up,
            key_up: Dense::load_heads(gpu, &padded_heads(&block.key_up, heads), heads)?,
            value_up: Dense::load_heads(gpu, &padded_heads(&block.value_up, heads), heads)?,
            attention: GpuAttention::over_latents(gpu, block)?,
            assemble: (Kernel::Latent.of(THREADS).with("HEADS", heads))
                .with("RANK", block.rank())
                .with("ROPE", block.rope_size())
                .with("PLAIN", block.plain_size())
                .with("SIZE", key_size),
            latent_gain: gpu.constant(&block.latent_norm.gain, "weights")?,
            latent_start: padded(block.query.weight.rows()),
            epsilon: block.latent_norm.epsilon,
            heads,
            query_size: block.query_size(),
            key_size,
            value_size: block.value_size(),
        })
    }

    fn queries(&self, work: &mut Work, projected: &View) -> Result<View> {
        let (rows, size) = (projected.count(), self.query_size);
        if let Some(query_up) = &self.query_up {
            return query_up.apply(work, projected, 0);
        }
        let queries = work.rows(Scratch::Heads, rows, self.heads * padded(size))?;
        copy_heads(
            work,
            self.heads,
            size,
            projected.heads(size),
            queries.heads(padded(size)),
        )?;
        Ok(queries)
    }

    /// Each row's queries in the latent's space, and its key.
    fn absorb(&self, work: &mut Work, projected: &View, queries: &View) -> Result<View> {
        let rows = projected.count();
        let absorbed = work.rows(Scratch::LatentHeads, rows, self.key_up.width)?;
        self.key_up.apply_to_heads(work, queries, &absorbed)?;
        let all = work.rows(Scratch::HeadsAndKey, rows, (self.heads + 1) * self.key_size)?;
        let buffers = [
            &projected.buffer,
            &queries.buffer,
            &absorbed.buffer,
            &self.latent_gain,
            &all.buffer,
        ];
        let values = [
            self.latent_start as u32,
            projected.stride(),
            self.epsilon.to_bits(),
        ];
        work.dispatch(
            self.assemble.clone(),
            &buffers,
            &values,
            [self.heads + 1, rows, 1],
        )?;
        Ok(all)
    }
}

impl GpuMixer for GpuLatentAttention {
    fn mix(&self, work: &mut Work, pass: &MixerPass) -> Result<()> {
        let (rows, size) = (pass.table.rows, self.value_size);
        let queries = self.queries(work, pass.projected)?;
        let projected = &self.absorb(work, pass.projected, &queries)?;
        let mixed = &work.rows(Scratch::LatentHeads, rows, self.heads * self.key_size)?;
        self.attention.mix(
            work,
            &MixerPass {
                projected,
                mixed,
                ..*pass
            },
        )?;
        if size == padded(size) {
            return self.value_up.apply_to_heads(work, mixed, pass.mixed);
        }
        let values = work.rows(Scratch::Heads, rows, self.value_up.width)?;
        self.value_up.apply_to_heads(work, mixed, &values)?;
        copy_heads(
            work,
            self.heads,
            size,
            values.heads(padded(size)),
            pass.mixed.heads(size),
        )
    }
}
