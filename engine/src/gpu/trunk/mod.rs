//! The decoder's own weights on the GPU, with the KV cache and the recurrent states.

mod attention;
mod feed_forward;
mod mamba;
mod step;

use std::sync::{Arc, Mutex};

use attention::GpuAttention;
use feed_forward::GpuFeedForward;
pub(super) use feed_forward::add;
use mamba::GpuMamba;
use step::{Step, StepBuffers};

use super::{
    context::{Gpu, lock},
    memory::Buffer,
    products::Gain,
    work::{Scratch, View, Work, padded},
};
use crate::{
    decoder::Batch,
    device::{Activations, Trunk},
    error::Result,
    grouped::Rows,
    limits::PAGE_TOKENS,
    model::{Block, Model},
};

/// Pages that a KV cache starts with if memory is plentiful, so that short answers never grow it.
const FIRST_PAGES: usize = 32;

pub(super) struct GpuTrunk {
    gpu: Gpu,
    model: Arc<Model>,
    blocks: Vec<GpuBlock>,
    final_norm: Gain,
    /// Set by a kernel when a key or value does not fit in f16.
    overflowed: Buffer,
    /// The buffers of finished steps. Reusing them keeps their bind groups.
    idle: Mutex<Vec<StepBuffers>>,
}

enum GpuBlock {
    Attention(GpuAttention),
    Mamba(GpuMamba),
    FeedForward(GpuFeedForward),
}

impl GpuTrunk {
    pub(super) fn load(gpu: &Gpu, model: &Arc<Model>) -> Result<Self> {
        let load = |block: &Block| match block {
            Block::Attention(block) => GpuAttention::load(gpu, block).map(GpuBlock::Attention),
            Block::Mamba(block) => GpuMamba::load(gpu, block).map(GpuBlock::Mamba),
            Block::FeedForward(block) => {
                GpuFeedForward::load(gpu, block).map(GpuBlock::FeedForward)
            }
        };
        Ok(Self {
            gpu: gpu.clone(),
            model: model.clone(),
            blocks: model.blocks.iter().map(load).collect::<Result<_>>()?,
            final_norm: Gain::load(gpu, &model.final_norm)?,
            overflowed: gpu.allocate(size_of::<u32>(), "weights")?,
            idle: Mutex::default(),
        })
    }

    /// Makes room for the pages and states that `batch` names.
    fn grow(&self, work: &mut Work, batch: &Batch) -> Result<()> {
        let used = batch
            .spans
            .iter()
            .flat_map(|span| &span.pages[..(span.start + span.tokens.len()).div_ceil(PAGE_TOKENS)]);
        let count = |highest: Option<u32>| (highest.unwrap_or(0) as usize).saturating_add(1);
        let pages = count(used.copied().max());
        let slots = count(batch.spans.iter().map(|span| span.state).max());
        // Spare room must not crowd out what a later block needs.
        let room = self.gpu.memory.room();
        let ample = |needed: usize, least: usize, bytes: usize| {
            let ample = needed.saturating_add(needed / 2).max(least);
            if ample.saturating_mul(bytes) < room / 2 {
                ample
            } else {
                needed
            }
        };
        let ample_pages = ample(pages, FIRST_PAGES, self.model.page_bytes());
        let ample_slots = ample(slots, 1, self.model.state_bytes());
        self.grow_to(work, [pages, ample_pages], [slots, ample_slots])
    }

    /// Each pair is what is needed, and what to take if that is not there.
    fn grow_to(&self, work: &mut Work, pages: [usize; 2], slots: [usize; 2]) -> Result<()> {
        self.blocks.iter().try_for_each(|block| match block {
            GpuBlock::Attention(block) => block.cache.grow(work, pages),
            GpuBlock::Mamba(block) => block.states.grow(work, slots),
            GpuBlock::FeedForward(_) => Ok(()),
        })
    }
}

impl Trunk for GpuTrunk {
    fn begin(self: Arc<Self>, batch: &Batch, embedded: Rows) -> Result<Box<dyn Activations>> {
        let gpu = self.gpu.clone();
        let mut work = gpu.work()?;
        self.grow(&mut work, batch)?;
        Ok(Box::new(Step::begin(self, &mut work, batch, &embedded)?))
    }

    fn reserve(&self, pages: usize, states: usize) -> Result<()> {
        self.grow_to(&mut self.gpu.work()?, [1, pages], [1, states])
    }
}

/// A block's pages or states: units of one size, in a buffer that grows and keeps its contents.
struct Growing {
    unit: usize,
    purpose: &'static str,
    buffer: Mutex<Buffer>,
}

impl Growing {
    fn new(gpu: &Gpu, unit: usize, purpose: &'static str) -> Result<Self> {
        Ok(Self {
            unit,
            purpose,
            buffer: Mutex::new(gpu.allocate(0, purpose)?),
        })
    }

    fn buffer(&self) -> Buffer {
        lock(&self.buffer).clone()
    }

    /// Grows to `ample` units unless it has the `needed` ones.
    fn grow(&self, work: &mut Work, [needed, ample]: [usize; 2]) -> Result<()> {
        let mut buffer = lock(&self.buffer);
        let [needed, ample] = [needed, ample].map(|units| units.saturating_mul(self.unit));
        if buffer.bytes() >= needed {
            return Ok(());
        }
        let bytes = ample.min(work.gpu.abilities.binding / 16 * 16).max(needed);
        let grown = work.gpu.allocate(bytes, self.purpose)?;
        work.copy(&buffer, 0..buffer.bytes(), &grown, 0);
        *buffer = grown;
        work.settle()
    }
}

/// Floats of a block that its kernels find by their place in one buffer.
#[derive(Default)]
struct Constants(Vec<f32>);

impl Constants {
    fn push(&mut self, values: &[f32]) -> u32 {
        self.0.extend_from_slice(values);
        (self.0.len() - values.len()) as u32
    }
}

/// The input of a block's last product, for a kernel that writes all but the padding.
fn mixed_rows(work: &mut Work, count: usize, width: usize) -> Result<View> {
    let mixed = work.rows(Scratch::Mixed, count, width)?;
    if width != padded(width) {
        work.clear(&mixed.buffer, mixed.span());
    }
    Ok(mixed)
}
