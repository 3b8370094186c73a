//! What families have in common, under its usual names. A family's file says only what differs.

mod attention;
mod channel_delta;
mod compressed;
mod connection;
mod delta;
mod feed_forward;
mod indexer;
mod latent;
mod mamba;
mod mtp;
mod ngram;
mod rope;

pub(super) use attention::{AttentionParts, KV_HEADS};
pub(super) use channel_delta::ChannelDeltaParts;
pub(super) use compressed::CompressedParts;
pub(super) use connection::{LowRankParts, SinkhornParts};
pub(super) use delta::{DeltaLayout, DeltaParts};
pub(super) use feed_forward::{
    EXPERT_WIDTH, EXPERTS, FeedForwardParts, MIXTRAL_PROJECTIONS, PROJECTIONS, SHARED_PROJECTIONS,
    WIDTH, feed_forward, mixtral_block,
};
pub(super) use indexer::{INDEXER_KINDS, IndexerParts};
pub(super) use latent::LatentParts;
pub(super) use mamba::mamba;
pub(super) use ngram::NgramParts;
pub(super) use rope::rope_of_layer;

use super::{Attention, Block, FeedForward, Mixer, Model, Norm};
use crate::{
    checkpoint::{Checkpoint, Loader, Name, Settings},
    error::Result,
    limits::MAX_LAYERS,
};

/// Experts in all layers together. The largest published models have 25,000.
const MAX_MODEL_EXPERTS: usize = 1 << 17;
const LAYERS: Name = ["num_hidden_layers", "block_count"];
const DRAFTING: Name = ["num_nextn_predict_layers", "nextn_predict_layers"];
const CONTEXT: Name = ["max_position_embeddings", "context_length"];
pub(super) const TEXT_CONFIG: Name = ["text_config", ""];
pub(super) const TIED: Name = ["tie_word_embeddings", ""];
const VOCABULARY: Name = ["vocab_size", "vocab_size"];

/// What transformers calls the places outside the layers.
pub(super) struct Names {
    pub body: &'static str,
    pub embedding: &'static str,
    pub final_norm: &'static str,
    pub head: &'static str,
}

impl Names {
    pub(super) const USUAL: Self = Self {
        body: "model",
        embedding: "embed_tokens",
        final_norm: "norm",
        head: "lm_head",
    };
}

/// A checkpoint, and the settings that every block needs.
pub(super) struct Parts<'a> {
    pub family: &'static str,
    pub settings: &'a Settings,
    pub root: Loader<'a>,
    pub hidden: usize,
    checkpoint: &'a Checkpoint,
    epsilon: f32,
    /// Is added to the stored gain of each norm.
    gain_offset: f32,
    has_block_norms: bool,
}

impl<'a> Parts<'a> {
    pub(super) fn new(family: &'static str, checkpoint: &'a Checkpoint) -> Result<Self> {
        let settings = &checkpoint.settings;
        let epsilon = settings.positive(["rms_norm_eps", "attention.layer_norm_rms_epsilon"])?;
        Ok(Self {
            family,
            settings,
            root: Loader::new(checkpoint),
            hidden: settings.size(["hidden_size", "embedding_length"])?,
            checkpoint,
            epsilon: epsilon as f32,
            gain_offset: 0.0,
            has_block_norms: true,
        })
    }

    /// For the families whose safetensors have each norm's gain less 1.
    pub(super) fn with_centred_gains(&self) -> Self {
        Self {
            root: self.root.clone(),
            gain_offset: self.settings.container.pick([1.0, 0.0]),
            ..*self
        }
    }

    /// For the families whose hyper-connections normalise each block's input, and the head's.
    pub(super) fn without_block_norms(self) -> Self {
        Self {
            has_block_norms: false,
            ..self
        }
    }

    /// The norm at `place`, on the input of a block or of the head.
    pub(super) fn block_norm(&self, place: Loader) -> Result<Norm> {
        match self.has_block_norms {
            true => self.norm(place, self.hidden),
            false => Ok(Norm::none(self.hidden)),
        }
    }

    /// The norm at `place`, over `size` values.
    pub(super) fn norm(&self, place: Loader, size: usize) -> Result<Norm> {
        let mut gain = place.weight().values(&[size], 1.0 - self.gain_offset)?;
        gain.iter_mut().for_each(|it| *it += self.gain_offset);
        Ok(self.norm_with(gain))
    }

    pub(super) fn norm_with(&self, gain: Vec<f32>) -> Norm {
        Norm {
            gain,
            epsilon: self.epsilon,
        }
    }

    /// In GGUF this counts the last layers too, which only draft further tokens.
    pub(super) fn stored_layers(&self) -> Result<usize> {
        self.settings.within(LAYERS, 1..=MAX_LAYERS)
    }

    pub(super) fn layers(&self) -> Result<usize> {
        let (stored, drafting) = (self.stored_layers()?, self.drafting_layers()?);
        Ok(stored - self.settings.container.pick([0, drafting.min(stored - 1)]))
    }

    fn drafting_layers(&self) -> Result<usize> {
        Ok(self.settings.get(DRAFTING)?.unwrap_or(0).min(MAX_LAYERS))
    }

    /// A model of the usual kind. `layer` gives each layer's attention and feed-forward block.
    pub(super) fn transformer(
        &self,
        mut layer: impl FnMut(usize, &Loader) -> Result<(Attention, FeedForward)>,
    ) -> Result<Model> {
        self.model(&Names::USUAL, self.layers()?, |index, place| {
            let (attention, feed_forward) = layer(index, place)?;
            Ok(vec![
                Block::Mixer(Mixer::Attention(attention)),
                Block::FeedForward(feed_forward),
            ])
        })
    }

    /// A model of any blocks.
    pub(super) fn model(
        &self,
        names: &Names,
        layers: usize,
        mut layer: impl FnMut(usize, &Loader) -> Result<Vec<Block>>,
    ) -> Result<Model> {
        let Self {
            settings, hidden, ..
        } = self;
        let (body, own_head) = self.body_and_head(names);
        let table = body.at([names.embedding, "token_embd"]).weight();
        let vocabulary = match table.stored_shape() {
            Some([rows @ (1..), _]) if settings.is_gguf() => settings.size_or(VOCABULARY, *rows)?,
            _ => settings.size(VOCABULARY)?,
        };
        let embedding = table.embedding(&[vocabulary, *hidden])?;
        let own_head = own_head.weight();
        let may_tie = settings.is_gguf() || settings.flag(TIED)?;
        let head = if may_tie && table.exists() && !own_head.exists() {
            table
        } else {
            own_head
        };

        let (mut blocks, mut experts) = (Vec::new(), 0);
        for index in 0..layers {
            let layer = layer(index, &body.at(["layers", "blk"]).index(index))?;
            for block in layer.iter().filter_map(Block::feed_forward) {
                experts += block.experts.experts().len();
            }
            blocks.push(layer);
            if experts > MAX_MODEL_EXPERTS {
                let limit = format!("all layers together can have at most {MAX_MODEL_EXPERTS}");
                return Err(settings.invalid(EXPERTS, limit));
            }
        }
        for index in layers..layers + self.drafting_layers()? {
            body.at(["layers", "blk"]).index(index).skip();
        }
        let mut stop_tokens = Vec::new();
        for token in &self.checkpoint.stop_tokens {
            if (*token as usize) < vocabulary && !stop_tokens.contains(token) {
                stop_tokens.push(*token);
            }
        }
        Ok(Model {
            family: self.family,
            context: settings.within(CONTEXT, 1..=u32::MAX as usize)?,
            stop_tokens,
            sampling: Default::default(),
            embedding,
            embedding_scale: 1.0,
            ngram_table: None,
            blocks,
            residual_scale: 1.0,
            final_norm: self.block_norm(body.at([names.final_norm, "output_norm"]))?,
            head: head.packed(&[vocabulary, *hidden])?,
            files: self.checkpoint.files.clone(),
            logit_cap: None,
            mtp: None,
        })
    }

    /// Where the layers lie.
    pub(super) fn body(&self, names: &Names) -> Loader<'a> {
        self.body_and_head(names).0
    }

    /// Where the layers and the output head lie. A checkpoint that also takes images or sound has
    /// them under one of two longer names, beside encoders that are left out.
    fn body_and_head(&self, names: &Names) -> (Loader<'a>, Loader<'a>) {
        let places =
            |[body, head]: [&str; 2]| (self.root.at([body, ""]), self.root.at([head, "output"]));
        let wrapped = [
            ["model.language_model", "lm_head"],
            ["language_model.model", "language_model.lm_head"],
        ];
        for (body, head) in wrapped.map(places) {
            if body.at([names.embedding, ""]).weight().exists() {
                self.root.skip_all_but(&[&body, &head]);
                return (body, head);
            }
        }
        places([names.body, names.head])
    }
}
