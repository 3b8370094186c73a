//! Short summaries of runs of tokens, which indexers and compressed attention keep in their cache.

use serde::{Deserialize, Serialize};

use super::{kind::check_sizes, rope::Rotary};
use crate::{
    error::{Result, ensure, expect_size},
    footprint::row_bytes,
    limits::PAGE_TOKENS,
    model::norm::Norm,
    weights::{Linear, shape_only},
};

/// Of an entry. A GPU's workgroup holds one in its own memory.
pub(crate) const MAX_ENTRY_SIZE: usize = 512;
/// Tokens in one entry. Published models have up to 128.
pub(crate) const MAX_RATIO: usize = 1024;

/// Turns every `ratio` tokens into one *entry*:
///
/// ```text
/// v     = token_norm(values(x))                        for each token
/// entry = sum of softmax(gates(x) + position_bias) * v  over the tokens, for each value apart
/// entry = rotary(norm(entry))                          at the position of the first token
/// ```
///
/// An entry lies in the page of its last token. Until then, its tokens wait in the sequence's state.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Compressor {
    #[serde(with = "shape_only")]
    pub values: Linear,
    /// Without them the tokens are averaged.
    #[serde(with = "shape_only::optional")]
    pub gates: Option<Linear>,
    /// `[ratio, gates]`.
    pub position_bias: Vec<f32>,
    pub ratio: usize,
    /// Whether a token has two halves of values and gates: the first for the next entry, and the
    /// second for its own.
    pub overlaps: bool,
    pub token_norm: Option<LayerNorm>,
    pub norm: Option<Norm>,
    pub rotary: Option<Rotary>,
}

/// `norm(x - mean(x)) + bias`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct LayerNorm {
    pub norm: Norm,
    pub bias: Vec<f32>,
}

impl Compressor {
    /// One entry for each token, which is its values.
    pub(crate) fn plain(values: Linear) -> Self {
        Self {
            values,
            gates: None,
            position_bias: Vec::new(),
            ratio: 1,
            overlaps: false,
            token_norm: None,
            norm: None,
            rotary: None,
        }
    }

    /// Of an entry.
    pub(crate) fn size(&self) -> usize {
        self.values.weight.rows() / self.runs()
    }

    /// How many tokens an entry is made of.
    pub(crate) fn reach(&self) -> usize {
        self.runs() * self.ratio
    }

    pub(crate) fn entries_per_page(&self) -> usize {
        PAGE_TOKENS.div_ceil(self.ratio)
    }

    /// The values, then the gates.
    pub(crate) fn projections(&self) -> Vec<&Linear> {
        [&self.values].into_iter().chain(&self.gates).collect()
    }

    pub(super) fn linears_mut(&mut self) -> Vec<&mut Linear> {
        let values = [&mut self.values].into_iter();
        values.chain(&mut self.gates).collect()
    }

    /// An entry is f16, and padded as a row is.
    pub(super) fn entry_bytes(&self) -> usize {
        row_bytes(self.size()) as usize / 2
    }

    pub(super) fn page_bytes(&self) -> usize {
        self.entries_per_page() * self.entry_bytes()
    }

    /// The projections of the tokens that an entry may still need.
    pub(crate) fn state_bytes(&self) -> usize {
        let token = self.projections().len() * row_bytes(self.values.weight.rows()) as usize;
        (self.reach() - 1) * token
    }

    /// The position's bias, two norms and rope.
    pub(super) fn gpu_constant_bytes(&self) -> usize {
        (self.position_bias.len() + 4 * self.size()) * size_of::<f32>()
    }

    pub(super) fn check(&self, hidden: usize) -> Result<()> {
        let size = self.size();
        let sizes = [
            ("tokens in an entry", self.ratio, MAX_RATIO),
            ("values in an entry", size, MAX_ENTRY_SIZE),
        ];
        check_sizes("a compressor", &sizes)?;
        let width = self.runs() * size;
        for linear in self.projections() {
            linear.check("a compressor's matrix", width, hidden)?;
        }
        let biases = self.gates.as_ref().map_or(0, |_| self.ratio * width);
        expect_size("the position's bias", self.position_bias.len(), biases)?;
        if let Some(LayerNorm { norm, bias }) = &self.token_norm {
            ensure(!self.overlaps, "tokens that overlap cannot have a norm")?;
            expect_size("the length of a norm's bias", bias.len(), size)?;
            norm.check(size)?;
        }
        self.norm.iter().try_for_each(|it| it.check(size))?;
        self.rotary.iter().try_for_each(|it| it.check(size))
    }

    fn runs(&self) -> usize {
        1 + usize::from(self.overlaps)
    }
}
