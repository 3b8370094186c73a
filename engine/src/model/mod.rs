//! A model as a description: its blocks and where their weights lie. No arithmetic is here, and
//! no matrix is read until a device loads it.

mod blocks;
mod families;
mod parts;
#[cfg(test)]
mod tests;
mod tiny;

use std::path::Path;

pub(crate) use blocks::*;

use crate::{
    checkpoint::{Checkpoint, OpenOptions},
    error::Result,
    grouped::ExpertLayer,
    limits::PAGE_TOKENS,
    weights::Matrix,
};

/// A language model of any supported family.
#[derive(Clone, Debug)]
pub struct Model {
    /// The family's `model_type`, as transformers spells it.
    pub(crate) family: &'static str,
    /// The longest sequence that the model was made for.
    pub(crate) context: usize,
    pub(crate) stop_tokens: Vec<u32>,
    pub(crate) sampling: crate::SamplingDefaults,
    /// `[vocabulary, hidden]`. Its rows are read from the checkpoint as tokens need them.
    pub(crate) embedding: Matrix,
    pub(crate) embedding_scale: f32,
    /// Each adds `residual_scale * block(norm(x))` to the residual stream `x`.
    pub(crate) blocks: Vec<Block>,
    pub(crate) residual_scale: f32,
    /// Any scaling of the logits is folded into this gain.
    pub(crate) final_norm: Norm,
    /// `[vocabulary, hidden]`.
    pub(crate) head: Matrix,
}

impl Model {
    /// Opens a checkpoint folder or a GGUF file. With random weights, `config.json` is enough.
    ///
    /// This reads no matrix, but checks that every tensor is there, whole and of the right shape.
    pub fn open(path: &Path, options: &OpenOptions) -> Result<Self> {
        let (checkpoint, family) = Checkpoint::open(path, options, families::recognize)?;
        let mut model = family.build(&checkpoint)?;
        model.sampling = checkpoint.sampling;
        checkpoint.finish()?;
        Ok(model)
    }

    /// The family's name, such as `granitemoe`.
    pub fn family(&self) -> &str {
        self.family
    }

    /// The longest sequence that the model was made for.
    pub fn context(&self) -> usize {
        self.context
    }

    /// The tokens that end an answer.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.stop_tokens
    }

    /// How its makers say that it should be sampled.
    pub fn sampling(&self) -> crate::SamplingDefaults {
        self.sampling
    }

    /// The number of token ids.
    pub fn vocabulary(&self) -> usize {
        self.head.rows()
    }

    /// The width of the residual stream.
    pub fn hidden(&self) -> usize {
        self.head.columns()
    }

    /// The output head's rows for some of the vocabulary. Panics if they are out of range.
    pub(crate) fn head(&self, tokens: std::ops::Range<usize>) -> Matrix {
        self.head.slice_rows(tokens)
    }

    /// The feed-forward layers in order, each with the number of routes that a row takes in it.
    pub fn layers(&self) -> impl Iterator<Item = (&ExpertLayer, usize)> {
        self.blocks.iter().filter_map(|block| match block {
            Block::FeedForward(block) => Some((&block.experts, block.routes_per_row())),
            _ => None,
        })
    }

    /// The size of the weights that stay with the decoder: all but experts, head and embedding.
    pub fn backbone_bytes(&self) -> usize {
        self.blocks
            .iter()
            .flat_map(Block::trunk_linears)
            .map(|linear| linear.weight.bytes())
            .sum()
    }

    /// The decoder's multiplications and additions for the first `tokens` of a sequence.
    pub fn trunk_operations(&self, tokens: usize) -> usize {
        let linears = self.blocks.iter().flat_map(Block::trunk_linears);
        let attending = self.blocks.iter().map(|block| match block {
            Block::Attention(it) => {
                2 * it.heads * it.head_size * (tokens / 2).min(it.window.unwrap_or(usize::MAX))
            }
            _ => 0,
        });
        2 * tokens
            * linears
                .map(|it| it.weight.shape().values())
                .chain(attending)
                .sum::<usize>()
    }

    /// The size of one page of the KV cache, over all layers.
    pub fn page_bytes(&self) -> usize {
        let values = self.blocks.iter().map(|block| match block {
            Block::Attention(block) => 2 * block.kv_heads * block.head_size,
            _ => 0,
        });
        values.sum::<usize>() * PAGE_TOKENS * size_of::<half::f16>()
    }

    /// The size of one sequence's recurrent state, over all layers. Zero for most families.
    pub fn state_bytes(&self) -> usize {
        let values = self.blocks.iter().map(|block| match block {
            Block::Mamba(block) => block.state_values(),
            _ => 0,
        });
        values.sum::<usize>() * size_of::<f32>()
    }
}
