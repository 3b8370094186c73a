//! A model as a description: its blocks and where their weights lie. No arithmetic is here, and
//! no matrix is read until a device loads it.

mod backbone;
mod batch;
mod boundary;
mod connection;
mod draft;
mod families;
mod feed_forward;
mod heads;
mod mixers;
mod ngram_table;
mod norm;
mod output_norm;
mod parts;
mod skew;
#[cfg(test)]
mod tests;
mod tiny;

use std::{collections::BTreeSet, ops::Range, path::Path};

pub use backbone::Backbone;
pub(crate) use backbone::BackboneBlock;
use backbone::Description;
pub use batch::{Batch, CacheSize, Span};
pub(crate) use boundary::{Boundary, Extras};
pub(crate) use connection::{Connection, LowRank, MAX_STREAMS, Sinkhorn};
pub use draft::DraftModel;
pub(crate) use draft::MtpInput;
pub(crate) use feed_forward::{ExpertGroups, FeedForward, Router, Routing, Scoring};
use heads::HeadShare;
pub use mixers::KvFormat;
pub(crate) use mixers::{
    Attention, AttentionShape, CompressedAttention, Compressor, DeltaRule, Indexer,
    LatentAttention, LayerNorm, MAX_KEY_SIZE, Mamba, Mixer, MixerKind, NgramEmbedding, QueryUp,
    Rope, Rotary, Selection,
};
pub(crate) use ngram_table::NgramTable;
pub(crate) use norm::Norm;
pub(crate) use output_norm::{Branch, OutputNorm};

use crate::{
    checkpoint::{OpenOptions, RemoteFiles, SamplingDefaults, WeightFiles},
    error::{Error, Result},
    grouped::{Expert, ExpertLayer, Rows},
    weights::{Format, Linear, Matrix},
};

/// A language model of any supported family.
#[derive(Clone, Debug)]
pub struct Model {
    /// The family's `model_type`, as transformers spells it.
    pub(crate) family: &'static str,
    /// The longest sequence that the model was made for.
    pub(crate) context: usize,
    pub(crate) stop_tokens: Vec<u32>,
    pub(crate) sampling: SamplingDefaults,
    /// `[vocabulary, hidden]`. Its rows are read from the checkpoint as tokens need them.
    pub(crate) embedding: Matrix,
    pub(crate) embedding_scale: f32,
    pub(crate) ngram_table: Option<NgramTable>,
    /// Each layer's blocks. A block adds `residual_scale * block(x)` to the residual stream `x`.
    pub(crate) blocks: Vec<Vec<Block>>,
    pub(crate) residual_scale: f32,
    /// Any scaling of the logits is folded into this gain.
    pub(crate) final_norm: Norm,
    /// `[vocabulary, hidden]`.
    pub(crate) head: Matrix,
    /// Logits are `cap * tanh(head(x) / cap)`.
    pub(crate) logit_cap: Option<f32>,
    pub(crate) files: WeightFiles,
    pub(crate) mtp: Option<DraftModel>,
}

#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant, reason = "a model has few blocks")]
pub(crate) enum Block {
    Mixer(Mixer),
    FeedForward(FeedForward),
    OutputNorm(OutputNorm),
    Connection(Connection),
}

impl Block {
    fn mixer(&self) -> Option<&Mixer> {
        match self {
            Self::Mixer(mixer) => Some(mixer),
            _ => None,
        }
    }

    fn feed_forward(&self) -> Option<&FeedForward> {
        match self {
            Self::FeedForward(block) => Some(block),
            _ => None,
        }
    }

    /// The matrices that stay with the decoder and that every row is multiplied by.
    pub(crate) fn backbone_products(&self) -> Vec<&Linear> {
        match self {
            Self::Mixer(mixer) => mixer.products(),
            Self::FeedForward(block) => block.router.iter().map(|it| &it.scores).collect(),
            Self::OutputNorm(_) => Vec::new(),
            Self::Connection(connection) => connection.products(),
        }
    }
}

impl Model {
    /// Opens a checkpoint folder or a GGUF file. With random weights, `config.json` is enough.
    ///
    /// This reads no matrix, but checks that every tensor is there, whole and of the right shape.
    pub fn open(path: &Path, options: &OpenOptions) -> Result<Self> {
        families::open(path, None, options)
    }

    /// Opens a GGUF file that has not been downloaded, and reads only its headers. The model has
    /// the file's shapes and formats, and random weights.
    pub fn open_remote(
        path: &Path,
        files: &dyn RemoteFiles,
        options: &OpenOptions,
    ) -> Result<Self> {
        families::open(path, Some(files), options)
    }

    /// Fails if a file of weights was overwritten or truncated since it was opened. While none
    /// was, this takes one system call for each.
    pub fn check_files(&self) -> Result<()> {
        self.files.check()
    }

    /// The same model with its keys and values cached in `format`. Its sizes and its
    /// [`Backbone`]s follow, so ranks need not be told.
    pub fn with_kv_format(mut self, format: KvFormat) -> Self {
        for block in self.blocks.iter_mut().flatten() {
            if let Block::Mixer(Mixer::Attention(attention)) = block
                && attention.selection.is_none()
            {
                attention.kv_format = format;
            }
        }
        self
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
    pub fn sampling(&self) -> SamplingDefaults {
        self.sampling
    }

    /// The number of token ids.
    pub fn vocabulary(&self) -> usize {
        self.head.rows()
    }

    /// The width of a block's input and output.
    pub fn hidden(&self) -> usize {
        self.head.columns()
    }

    /// The number of layers. Each has a mixer, a feed-forward block, or both.
    pub fn layer_count(&self) -> usize {
        self.blocks.len()
    }

    /// The feed-forward blocks in order, each with the number of routes that a row takes in it.
    pub fn layers(&self) -> impl Iterator<Item = (&ExpertLayer, usize)> {
        self.feed_forward_blocks()
            .map(|block| (&block.experts, block.routes_per_row()))
    }

    /// The entries of [`Model::layers`] that lie in these layers.
    pub fn feed_forwards(&self, layers: Range<usize>) -> Range<usize> {
        let before = |layer: usize| {
            let blocks = self.blocks.iter().take(layer).flatten();
            blocks.filter_map(Block::feed_forward).count()
        };
        before(layers.start)..before(layers.end)
    }

    /// Checks `batch`, and gives the first layer's input: its tokens' embeddings, once for each
    /// residual stream, and their rows of any n-gram table.
    pub fn embed(&self, batch: &Batch) -> Result<Rows> {
        batch.check()?;
        let (embedding, vocabulary) = (&self.embedding, self.vocabulary());
        let (hidden, boundary) = (self.hidden(), self.boundary(0));
        let width = boundary.streams * hidden;
        let mut rows = Rows::zeros(batch.rows(), width);
        for (streams, id) in rows.values_mut().chunks_mut(width).zip(batch.tokens()) {
            let (row, copies) = streams.split_at_mut(hidden);
            let id = id as usize;
            if id >= vocabulary {
                return Err(Error::Input(format!(
                    "token id {id} is outside the vocabulary of {vocabulary}"
                )));
            }
            let stored = embedding.slice_rows(id..id + 1).read()?;
            embedding.format().decode(&stored, row);
            row.iter_mut().for_each(|it| *it *= self.embedding_scale);
            (copies.chunks_mut(hidden)).for_each(|copy| copy.copy_from_slice(row));
        }
        let ngrams = self.ngram_table.as_ref().map(|table| table.look_up(batch));
        let extras = Extras {
            ngrams: ngrams.transpose()?,
            ..Default::default()
        };
        Ok(boundary.join(batch, rows, &extras))
    }

    /// The same model with `block` after its last layer's others.
    fn ending_with(mut self, block: Block) -> Self {
        self.blocks
            .last_mut()
            .expect("a model has a layer")
            .push(block);
        self
    }

    /// What passes into `layer`.
    pub(crate) fn boundary(&self, layer: usize) -> Boundary {
        let later = || {
            let blocks = self.blocks.iter().skip(layer).flatten();
            blocks.filter_map(Block::mixer)
        };
        let ngrams = later().find(|it| matches!(it, Mixer::Ngrams(_)));
        let mut before_indexer = later().take_while(|it| !matches!(it, Mixer::Indexer(_)));
        Boundary {
            streams: self.connections().next().map_or(1, Connection::streams),
            ngrams: ngrams.map_or(0, |it| it.norm().gain.len()),
            selection: before_indexer.find_map(|it| it.selection()),
        }
    }

    /// Turns what the output head gave into the model's logits. Most families change nothing.
    pub fn finish_logits(&self, logits: &mut Rows) {
        if let Some(cap) = self.logit_cap {
            crate::sampling::soft_cap(logits.values_mut(), cap);
        }
    }

    /// One layer without its experts' matrices, as `member` of a group holds it. The members divide
    /// each mixer's heads by `head_shares`, so `&[1.0], 0` gives the whole layer. Nothing is read.
    pub fn backbone(&self, layer: usize, head_shares: &[f64], member: usize) -> Result<Backbone> {
        let (share, layers) = (HeadShare::new(head_shares, member)?, self.layer_count());
        let missing = || Error::Input(format!("there is no layer {layer}: there are {layers}"));
        let blocks = self.blocks.get(layer).ok_or_else(missing)?;
        let held = |block: &Block| match block {
            Block::OutputNorm(norm) => BackboneBlock::OutputNorm(norm.clone()),
            Block::FeedForward(block) => BackboneBlock::FeedForward(block.routing()),
            Block::Connection(connection) => BackboneBlock::Connection(connection.clone()),
            Block::Mixer(mixer) if head_shares.len() == 1 || mixer.output().is_none() => {
                BackboneBlock::Mixer(mixer.clone())
            }
            Block::Mixer(mixer) => {
                let units = share.units(mixer.units(), layer);
                BackboneBlock::DividedMixer {
                    heads: (!units.is_empty()).then(|| mixer.cut(units)),
                    output_bias: mixer.output().and_then(|it| it.bias.clone()),
                }
            }
        };
        Backbone::try_from(Description {
            layer,
            earlier_feed_forwards: self.feed_forwards(0..layer).end,
            hidden: self.hidden(),
            residual_scale: self.residual_scale,
            input: self.boundary(layer),
            blocks: blocks.iter().map(held).collect(),
            output: self.boundary(layer + 1),
            final_norm: (layer + 1 == layers).then(|| self.final_norm.clone()),
        })
    }

    /// The most members of a group that can each get heads of one mixer.
    pub fn head_units(&self) -> usize {
        self.mixer_blocks().map(Mixer::units).max().unwrap_or(1)
    }

    /// The names of the kinds of mixer that it has, such as `attention` and `mamba2`, and
    /// `hyper_connection` if it has those.
    pub fn mixers(&self) -> Vec<&'static str> {
        let mixers = self.mixer_blocks().map(|it| it.name());
        let connections = self.connections().map(|_| Connection::NAME);
        Vec::from_iter(BTreeSet::from_iter(mixers.chain(connections)))
    }

    /// The formats of the matrices that devices multiply by.
    pub fn formats(&self) -> Vec<Format> {
        let experts = self.layers().flat_map(|(layer, _)| layer.experts());
        let linears = self
            .backbone_linears()
            .chain(experts.flat_map(Expert::linears));
        let matrices = linears.map(|it| &it.weight).chain([&self.head]);
        Vec::from_iter(BTreeSet::from_iter(matrices.map(Matrix::format)))
    }

    /// The size of the matrices that stay with the decoder: all but experts, head and embedding.
    pub fn backbone_bytes(&self) -> usize {
        self.backbone_linears().map(|it| it.weight.bytes()).sum()
    }

    /// The size of one page of the KV cache, over all layers.
    pub fn page_bytes(&self) -> usize {
        self.mixer_blocks().map(|it| it.page_bytes()).sum()
    }

    /// The part of [`Model::page_bytes`] that lies in layers with a sliding window.
    pub fn window_page_bytes(&self) -> usize {
        let windowed = self.mixer_blocks().filter(|it| it.window().is_some());
        windowed.map(|it| it.page_bytes()).sum()
    }

    /// The widest sliding window of any layer.
    pub fn window(&self) -> Option<usize> {
        self.mixer_blocks().filter_map(|it| it.window()).max()
    }

    /// The size of one sequence's recurrent state, over all layers. Zero for most families.
    pub fn state_bytes(&self) -> usize {
        self.mixer_blocks().map(|it| it.state_bytes()).sum()
    }

    /// The output head's rows for some of the vocabulary. Panics if they are out of range.
    pub(crate) fn head(&self, tokens: Range<usize>) -> Matrix {
        self.head.slice_rows(tokens)
    }

    /// The backbone's products, and those inside its mixers.
    pub(crate) fn backbone_linears(&self) -> impl Iterator<Item = &Linear> {
        let inner = self.mixer_blocks().flat_map(|it| it.inner_products());
        self.backbone_products().chain(inner)
    }

    pub(crate) fn has_output_norms(&self) -> bool {
        let mut blocks = self.blocks.iter().flatten();
        blocks.any(|block| matches!(block, Block::OutputNorm(_)))
    }

    pub(crate) fn connections(&self) -> impl Iterator<Item = &Connection> {
        self.blocks.iter().flatten().filter_map(|it| match it {
            Block::Connection(connection) => Some(connection),
            _ => None,
        })
    }

    pub(crate) fn mixer_blocks(&self) -> impl Iterator<Item = &Mixer> {
        self.blocks.iter().flatten().filter_map(Block::mixer)
    }

    pub(crate) fn feed_forward_blocks(&self) -> impl Iterator<Item = &FeedForward> {
        self.blocks.iter().flatten().filter_map(Block::feed_forward)
    }

    pub(crate) fn backbone_products(&self) -> impl Iterator<Item = &Linear> {
        self.blocks
            .iter()
            .flatten()
            .flat_map(Block::backbone_products)
    }
}
