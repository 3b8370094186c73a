//! Mixers: the blocks in which a token reads from the tokens before it.
//!
//! Each kind is one description here and one file for each device. docs/adding-a-model.md says how
//! to add the next.

mod attention;
mod compressed;
mod compressor;
mod delta;
mod indexer;
mod kind;
mod kv_format;
mod latent;
mod mamba;
mod ngram;
mod query;
mod rope;

use std::ops::{Deref, DerefMut, Range};

pub(crate) use attention::{Attention, AttentionShape, MAX_HEAD_SIZE};
pub(crate) use compressed::{CompressedAttention, MAX_WINDOW};
pub(crate) use compressor::{Compressor, LayerNorm, MAX_ENTRY_SIZE, MAX_RATIO};
pub(crate) use delta::{DeltaRule, MAX_KEY_SIZE};
pub(crate) use indexer::{Indexer, MAX_BUDGET, MAX_INDEX_HEADS, Selection};
use kind::Divisible;
pub(crate) use kind::{MAX_TAPS, MixerKind};
pub use kv_format::KvFormat;
pub(crate) use latent::LatentAttention;
pub(crate) use mamba::{MAX_STATE_SIZE, Mamba};
pub(crate) use ngram::{MAX_NGRAM, NgramEmbedding};
pub(crate) use query::QueryUp;
pub(crate) use rope::{Rope, Rotary};
use serde::{Deserialize, Serialize};

/// A mixer of any kind. It dereferences to what all kinds have in common.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(clippy::large_enum_variant, reason = "a model has few blocks")]
pub(crate) enum Mixer {
    Attention(Attention),
    Mamba(Mamba),
    Latent(LatentAttention),
    DeltaRule(DeltaRule),
    Compressed(CompressedAttention),
    Indexer(Indexer),
    Ngrams(NgramEmbedding),
}

/// Evaluates `$body` with `$kind` bound to the description inside `$mixer`.
macro_rules! with_kind {
    ($mixer:expr, |$kind:ident| $body:expr) => {
        match $mixer {
            Mixer::Attention($kind) => $body,
            Mixer::Mamba($kind) => $body,
            Mixer::Latent($kind) => $body,
            Mixer::DeltaRule($kind) => $body,
            Mixer::Compressed($kind) => $body,
            Mixer::Indexer($kind) => $body,
            Mixer::Ngrams($kind) => $body,
        }
    };
}

impl Deref for Mixer {
    type Target = dyn MixerKind;

    fn deref(&self) -> &Self::Target {
        with_kind!(self, |kind| kind)
    }
}

impl DerefMut for Mixer {
    fn deref_mut(&mut self) -> &mut Self::Target {
        with_kind!(self, |kind| kind)
    }
}

impl Mixer {
    /// The names of all kinds, and that of hyper-connections.
    pub(crate) const KINDS: &[&str] = &[
        Attention::NAME,
        LatentAttention::NAME,
        Mamba::NAME,
        DeltaRule::NAME,
        CompressedAttention::NAME,
        Indexer::NAME,
        NgramEmbedding::NAME,
        super::Connection::NAME,
    ];

    /// See [`Divisible::units`].
    pub(super) fn units(&self) -> usize {
        with_kind!(self, |kind| kind.units())
    }

    /// See [`Divisible::cut`].
    pub(super) fn cut(&self, units: Range<usize>) -> Self {
        let mut share = self.clone();
        with_kind!(&mut share, |kind| *kind = kind.cut(units));
        share
    }

    /// The same description, with no hold on the bytes of its matrices.
    pub(crate) fn without_weights(&self) -> Self {
        let mut copy = self.clone();
        copy.forget_weights();
        copy
    }
}
