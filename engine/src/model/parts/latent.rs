//! Latent attention blocks.

use super::{
    Parts,
    attention::HEADS,
    rope::{ROTATED, rope_over, score_growth},
};
use crate::{
    checkpoint::{Loader, Name},
    error::Result,
    limits::MAX_HEADS,
    model::{LatentAttention, MixerKind, Norm, QueryUp, Rope},
    weights::{Format, Linear, Matrix},
};

pub(super) const QUERY_RANK: Name = ["q_lora_rank", "attention.q_lora_rank"];
pub(super) const ROPE_SIZE: Name = ["qk_rope_head_dim", ROTATED[1]];
/// That of the norms inside the block in most families, whatever the others have.
const EPSILON: f32 = 1e-6;

/// What the latent attention blocks of a model share.
pub(crate) struct LatentParts<'a> {
    parts: &'a Parts<'a>,
    heads: usize,
    query_rank: Option<usize>,
    rank: usize,
    plain_size: usize,
    rope_size: usize,
    value_size: usize,
    rope: Rope,
    /// Whether the rows that rope rotates together are stored as neighbours.
    paired: bool,
    epsilon: f32,
}

impl<'a> LatentParts<'a> {
    pub(crate) fn new(parts: &'a Parts) -> Result<Self> {
        let settings = parts.settings;
        let rope_size = settings.within(ROPE_SIZE, 0..=1 << 16)?;
        if !rope_size.is_multiple_of(2) {
            return Err(settings.invalid(ROPE_SIZE, "it must be even"));
        }
        // Older GGUF files have the heads' sizes where newer ones have the cache's.
        let suffix = if settings.has(["", "attention.key_length_mla"]) {
            "_mla"
        } else {
            ""
        };
        let counted = settings.container.pick([0, rope_size]);
        let key = ["qk_nope_head_dim", &format!("attention.key_length{suffix}")];
        Ok(Self {
            parts,
            heads: settings.within(HEADS, 1..=MAX_HEADS)?,
            query_rank: (settings.get(QUERY_RANK)? > Some(0))
                .then(|| settings.size(QUERY_RANK))
                .transpose()?,
            rank: settings.size(["kv_lora_rank", "attention.kv_lora_rank"])?,
            plain_size: settings.within(key, counted + 1..=counted + (1 << 16))? - counted,
            rope_size,
            value_size: settings
                .size(["v_head_dim", &format!("attention.value_length{suffix}")])?,
            rope: rope_over(parts, rope_size)?,
            paired: rope_size > 0 && settings.get(["rope_interleave", ""])?.unwrap_or(true),
            epsilon: EPSILON,
        })
    }

    /// For the families whose norms inside the block are like all others.
    pub(crate) fn with_usual_epsilon(self) -> Self {
        let epsilon = self.parts.epsilon;
        Self { epsilon, ..self }
    }

    /// The block of `layer`.
    pub(crate) fn load(&self, layer: &Loader) -> Result<LatentAttention> {
        let Self {
            parts, heads, rank, ..
        } = *self;
        let (place, hidden) = (layer.at(["self_attn", ""]), parts.hidden);
        let biased = parts.settings.flag(["attention_bias", ""])?;
        let (query_size, key_size) = (self.plain_size + self.rope_size, rank + self.rope_size);
        let queries = |name, inputs| {
            let stored = place.at(name).linear(heads * query_size, inputs, false);
            stored.map(|it| self.half_split(it, query_size))
        };
        let (query, query_up) = match self.query_rank {
            Some(rank) => (
                place
                    .at(["q_a_proj", "attn_q_a"])
                    .linear(rank, hidden, biased)?,
                Some(QueryUp {
                    norm: self.norm(place.at(["q_a_layernorm", "attn_q_a_norm"]), rank)?,
                    linear: queries(["q_b_proj", "attn_q_b"], rank)?,
                }),
            ),
            None => (queries(["q_proj", "attn_q"], hidden)?, None),
        };
        let latent = place.at(["kv_a_proj_with_mqa", "attn_kv_a_mqa"]);
        let output = place.at(["o_proj", "attn_output"]);
        let [key_up, value_up] = self.key_and_value(&place)?.map(Linear::from);
        let block = LatentAttention {
            norm: parts.norm(layer.at(["input_layernorm", "attn_norm"]), hidden)?,
            query,
            query_up,
            latent: self.half_split(latent.linear(key_size, hidden, biased)?, key_size),
            latent_norm: self.norm(place.at(["kv_a_layernorm", "attn_kv_a_norm"]), rank)?,
            key_up,
            value_up,
            output: output.linear(hidden, heads * self.value_size, biased)?,
            heads,
            rope: self.rope.clone(),
            scale: (score_growth(parts.settings)? / (query_size as f64).sqrt()) as f32,
            selection: None,
        };
        block.check(hidden).map(|()| block)
    }

    fn norm(&self, place: Loader, size: usize) -> Result<Norm> {
        Ok(Norm {
            epsilon: self.epsilon,
            ..self.parts.norm(place, size)?
        })
    }

    /// Newer GGUF files have both as they are needed. Elsewhere they are one matrix, which gives
    /// each head's key and value from the latent.
    fn key_and_value(&self, place: &Loader) -> Result<[Matrix; 2]> {
        let Self {
            heads,
            rank,
            plain_size,
            value_size,
            ..
        } = *self;
        let [key, value] = ["attn_k_b", "attn_v_b"].map(|name| place.at(["", name]).weight());
        if key.exists() {
            return Ok([
                key.packed(&[heads, rank, plain_size])?,
                value.packed(&[heads, value_size, rank])?,
            ]);
        }
        let both = place.at(["kv_b_proj", "attn_kv_b"]).weight();
        let (mut keys, mut values) = (Vec::new(), Vec::new());
        for head in both
            .plain(&[heads * (plain_size + value_size), rank])?
            .unstack(heads)
        {
            let key = head.slice_rows(0..plain_size);
            keys.push(match key.format().is_float() {
                true => key.transposed(),
                false => key.converted(Format::BF16).transposed(),
            });
            values.push(head.slice_rows(plain_size..plain_size + value_size));
        }
        Ok([keys, values].map(|all| both.repacked(Matrix::stacked(all))))
    }

    /// In the rotated rows at the end of each `size`, puts the first of each pair in the first half.
    fn half_split(&self, linear: Linear, size: usize) -> Linear {
        if !self.paired {
            return linear;
        }
        let plain = size - self.rope_size;
        let half = self.rope_size / 2;
        let rows = linear.weight.rows();
        linear.pick_rows(rows, move |row| match (row % size).checked_sub(plain) {
            Some(place) => row - place + place % half * 2 + place / half,
            None => row,
        })
    }
}
