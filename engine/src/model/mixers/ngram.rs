//! Adds what a table knows about a row's last few tokens to the residual streams.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::kind::{Divisible, MAX_TAPS, MixerKind, check_sizes};
use crate::{
    cost::{BatchShape, Demand},
    error::Result,
    footprint::row_bytes,
    model::{connection::MAX_STREAMS, norm::Norm},
    weights::{Linear, shape_only},
};

/// Tokens in an n-gram. Published models have 3.
pub(crate) const MAX_NGRAM: usize = 8;

/// With `e` the rows that the [`NgramTable`](crate::model::NgramTable) gives, for each stream `s`:
///
/// ```text
/// a  = key_norm(key(e)) . stream_norm(s) / sqrt(hidden)
/// v  = sigmoid(sign(a) * sqrt(|a|)) * value(e)
/// s += v + silu(causal depthwise convolution of convolution_norm(v))
/// ```
///
/// It has no output matrix, and every member of a group computes it whole.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct NgramEmbedding {
    /// Changes nothing. It is as wide as `e`.
    pub norm: Norm,
    /// One key for each stream.
    #[serde(with = "shape_only")]
    pub key: Linear,
    #[serde(with = "shape_only")]
    pub value: Linear,
    /// These three have a gain for all streams, and normalise each stream apart.
    pub key_norm: Norm,
    pub stream_norm: Norm,
    pub convolution_norm: Norm,
    /// `[taps, streams * hidden]`, the last tap on the current token.
    pub taps: Vec<f32>,
    /// Tokens from one tap to the next.
    pub dilation: usize,
    pub streams: usize,
}

impl NgramEmbedding {
    pub(crate) const NAME: &str = "ngram_embedding";

    /// The least `|a|` that the root is taken of.
    pub(crate) const LEAST_AGREEMENT: f32 = 1e-6;

    /// Of all streams together.
    pub(crate) fn width(&self) -> usize {
        self.key.weight.rows()
    }

    pub(crate) fn tap_count(&self) -> usize {
        self.taps.len() / self.width()
    }

    /// How many tokens the convolution looks back.
    pub(crate) fn past(&self) -> usize {
        (self.tap_count() - 1) * self.dilation
    }
}

impl MixerKind for NgramEmbedding {
    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn norm(&self) -> &Norm {
        &self.norm
    }

    fn projections(&self) -> Vec<&Linear> {
        vec![&self.key, &self.value]
    }

    fn output(&self) -> Option<&Linear> {
        None
    }

    fn linears_mut(&mut self) -> Vec<&mut Linear> {
        vec![&mut self.key, &mut self.value]
    }

    fn check(&self, hidden: usize) -> Result<()> {
        let inputs = self.norm.gain.len();
        let sizes = [
            ("streams", self.streams, MAX_STREAMS),
            ("taps", self.tap_count(), MAX_TAPS),
            ("tokens between taps", self.dilation, MAX_NGRAM),
        ];
        check_sizes("an n-gram embedding", &sizes)?;
        let width = self.streams * hidden;
        self.norm.check(inputs)?;
        self.key.check("the n-grams' keys", width, inputs)?;
        self.value.check("the n-grams' values", hidden, inputs)?;
        [&self.key_norm, &self.stream_norm, &self.convolution_norm]
            .iter()
            .try_for_each(|norm| norm.check(width))
    }

    /// The convolution's past inputs.
    fn state_bytes(&self) -> usize {
        self.past() * row_bytes(self.width()) as usize
    }

    fn demand(&self, shape: BatchShape) -> Demand {
        Demand {
            bytes: shape.sequences as f64 * self.state_bytes() as f64,
            operations: shape.rows as f64 * (self.width() * (12 + 2 * self.tap_count())) as f64,
        }
    }

    /// The taps and four gains.
    fn gpu_constant_bytes(&self) -> usize {
        (self.taps.len() + 3 * self.width() + self.norm.gain.len()) * size_of::<f32>()
    }

    /// The table's rows, and the convolution's input.
    fn gpu_scratch_bytes(&self, rows: u64, _context: usize) -> u64 {
        rows * (row_bytes(self.norm.gain.len()) + row_bytes(self.width()))
    }
}

impl Divisible for NgramEmbedding {
    fn units(&self) -> usize {
        1
    }

    fn cut(&self, _: Range<usize>) -> Self {
        self.clone()
    }
}
