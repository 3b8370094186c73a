//! Attention blocks.

use super::{
    Parts,
    rope::{partial_rope, rope},
};
use crate::{
    checkpoint::{Loader, Name},
    error::Result,
    limits::MAX_HEADS,
    model::{Attention, Norm, Rope, mixers::MAX_HEAD_SIZE},
    weights::Linear,
};

const WINDOW: Name = ["sliding_window", "attention.sliding_window"];
pub(super) const HEADS: Name = ["num_attention_heads", "attention.head_count"];
pub(crate) const KV_HEADS: Name = ["num_key_value_heads", "attention.head_count_kv"];
const HEAD_SIZE: Name = ["head_dim", "attention.key_length"];

/// What the attention blocks of a model share.
pub(crate) struct AttentionParts<'a> {
    parts: &'a Parts<'a>,
    heads: usize,
    kv_heads: usize,
    head_size: usize,
    /// Whether the query, key and value matrices have biases, and whether the output has.
    biased: bool,
    biased_output: bool,
    rope: Option<Rope>,
    /// Whether the rows that rope rotates together are stored as neighbours.
    paired: bool,
    /// Whether each head's rows of the query matrix are followed by those of its gate.
    gated: bool,
    /// Whether there is no value matrix, and the key matrix stands for it.
    pub keys_as_values: bool,
}

impl<'a> AttentionParts<'a> {
    /// Attention with rope.
    pub(crate) fn new(parts: &'a Parts) -> Result<Self> {
        Ok(Self {
            paired: false,
            ..Self::paired_in_gguf(parts)?
        })
    }

    /// The same where the settings may give rope only the start of each head.
    pub(crate) fn with_partial_rope(parts: &'a Parts) -> Result<Self> {
        let plain = Self::without_rope(parts, None)?;
        Ok(Self {
            rope: Some(partial_rope(parts, plain.head_size)?),
            paired: false,
            ..plain
        })
    }

    /// Attention with rope, for the families whose queries and keys llama.cpp's converter reorders.
    pub(crate) fn paired_in_gguf(parts: &'a Parts) -> Result<Self> {
        let plain = Self::without_rope(parts, None)?;
        Ok(Self {
            rope: Some(rope(parts, plain.head_size)?),
            ..plain
        })
    }

    /// Attention that knows no positions. `kv_heads` overrides the settings.
    pub(crate) fn without_rope(parts: &'a Parts, kv_heads: Option<usize>) -> Result<Self> {
        let settings = parts.settings;
        let heads = settings.within(HEADS, 1..=MAX_HEADS)?;
        let kv_heads = kv_heads.map_or_else(|| settings.size_or(KV_HEADS, heads), Ok)?;
        let head_size = settings.size_or(HEAD_SIZE, parts.hidden / heads)?;
        let sized = Self::sized(parts, kv_heads, head_size)?;
        settings.expect_neutral(["", "attention.value_length"], head_size)?;
        settings.expect_neutral(["", "attention.sliding_window_pattern"], 2)?;
        Ok(Self {
            paired: settings.is_gguf(),
            ..sized
        })
    }

    /// Attention without rope, for the families whose layers differ in their heads.
    pub(crate) fn sized(parts: &'a Parts, kv_heads: usize, head_size: usize) -> Result<Self> {
        let settings = parts.settings;
        let heads = settings.within(HEADS, 1..=MAX_HEADS)?;
        if !heads.is_multiple_of(kv_heads) {
            return Err(settings.invalid(KV_HEADS, format!("it must divide the {heads} heads")));
        }
        if !(2..=MAX_HEAD_SIZE).contains(&head_size) || !head_size.is_multiple_of(2) {
            let supported = format!("even head sizes up to {MAX_HEAD_SIZE}, not {head_size}");
            return Err(settings.unsupported(HEAD_SIZE, supported));
        }
        settings.expect_neutral(["", "attention.causal"], true)?;
        settings.expect_neutral(["", "attention.max_alibi_bias"], 0)?;
        settings.expect_neutral(["clip_qkv", "attention.clamp_kqv"], ())?;
        let biased = settings.flag(["attention_bias", ""])?;
        Ok(Self {
            parts,
            heads,
            kv_heads,
            head_size,
            biased,
            biased_output: biased,
            rope: None,
            paired: false,
            gated: false,
            keys_as_values: false,
        })
    }

    /// For the families whose output never has a bias, and whose other matrices do if `biased`.
    pub(crate) fn with_input_biases(self, biased: bool) -> Self {
        Self {
            biased,
            biased_output: false,
            ..self
        }
    }

    /// For the families whose query matrix also gives a gate for each head's output.
    pub(crate) fn with_gate(self) -> Self {
        Self {
            gated: true,
            ..self
        }
    }

    /// The block of `layer`, under the usual names.
    pub(crate) fn load(&self, layer: &Loader) -> Result<Attention> {
        let norm = self
            .parts
            .block_norm(layer.at(["input_layernorm", "attn_norm"]))?;
        self.load_at(norm, &layer.at(["self_attn", ""]))
    }

    /// The same with norms on its queries and keys: of each head, or else of all heads together.
    pub(crate) fn load_normalized(&self, layer: &Loader, each_head: bool) -> Result<Attention> {
        let norm = |name, heads: usize| {
            let size = if each_head {
                self.head_size
            } else {
                heads * self.head_size
            };
            self.parts.norm(layer.at(name), size)
        };
        let query = norm(["self_attn.q_norm", "attn_q_norm"], self.heads)?;
        let key = norm(["self_attn.k_norm", "attn_k_norm"], self.kv_heads)?;
        Ok(Attention {
            query_key_norms: Some([query, key]),
            ..self.load(layer)?
        })
    }

    pub(crate) fn load_at(&self, norm: Norm, place: &Loader) -> Result<Attention> {
        let Self {
            heads,
            kv_heads,
            head_size,
            biased,
            ..
        } = *self;
        let (hidden, queries, keys) = (self.parts.hidden, heads * head_size, kv_heads * head_size);
        let query_rows = if self.gated { 2 * queries } else { queries };
        let fused = place.at(["", "attn_qkv"]);
        let fused = fused
            .weight()
            .exists()
            .then(|| fused.linear(query_rows + 2 * keys, hidden, biased))
            .transpose()?;
        let input = |name, start: usize, rows| match &fused {
            Some(all) => Ok(all.slice_rows(start..start + rows)),
            None => place.at(name).linear(rows, hidden, biased),
        };
        let (mut query, mut gate) = (input(["q_proj", "attn_q"], 0, query_rows)?, None);
        if self.gated {
            let part = |first| {
                query.clone().pick_rows(queries, move |row| {
                    first + row + row / head_size * head_size
                })
            };
            (query, gate) = (part(0), Some(part(head_size)));
        }
        let key = input(["k_proj", "attn_k"], query_rows, keys)?;
        let value = match self.keys_as_values {
            true => key.clone(),
            false => input(["v_proj", "attn_v"], query_rows + keys, keys)?,
        };
        let linears = [
            self.half_split(query),
            self.half_split(key),
            value,
            place
                .at(["o_proj", "attn_output"])
                .linear(hidden, queries, self.biased_output)?,
        ];
        Ok(Attention {
            gate,
            rope: self.rope.clone(),
            ..Attention::new(norm, linears, head_size)
        })
    }

    /// Puts the first of each pair in the first half of its head, as [`Rope`] expects.
    fn half_split(&self, linear: Linear) -> Linear {
        if !self.paired {
            return linear;
        }
        let (size, half, rows) = (self.head_size, self.head_size / 2, linear.weight.rows());
        linear.pick_rows(rows, move |row| {
            row - row % size + row % half * 2 + row % size / half
        })
    }
}

impl Parts<'_> {
    /// For each layer of a GGUF file, whether it has no KV heads.
    pub(crate) fn layers_without_keys(&self) -> Result<Vec<bool>> {
        let heads = self.settings.require::<Vec<usize>>(KV_HEADS)?;
        let layers = self.layers()?;
        if heads.len() < layers {
            return Err((self.settings).invalid(KV_HEADS, format!("there are {layers} layers")));
        }
        Ok(heads.into_iter().map(|heads| heads == 0).collect())
    }

    /// The sliding window, if the settings have one.
    pub(crate) fn window(&self) -> Result<Option<usize>> {
        let settings = self.settings;
        settings
            .has(WINDOW)
            .then(|| settings.within(WINDOW, 1..=u32::MAX as usize))
            .transpose()
    }

    /// Each layer's window, as `layer_types` lists them or else as `slides` says.
    pub(crate) fn windows(&self, slides: impl Fn(usize) -> bool) -> Result<Vec<Option<usize>>> {
        let (settings, layers, name) = (self.settings, self.layers()?, ["layer_types", ""]);
        let listed: Option<Vec<String>> = settings.get(name)?;
        if listed.as_ref().is_some_and(|listed| listed.len() != layers) {
            return Err(settings.invalid(name, format!("there are {layers} layers")));
        }
        let window = |index: usize| match listed.as_ref().map(|listed| listed[index].as_str()) {
            None if slides(index) => self.window(),
            None | Some("full_attention") => Ok(None),
            Some("sliding_attention") => settings.size(WINDOW).map(Some),
            Some(_) => Err(settings.unsupported(name, "full_attention and sliding_attention")),
        };
        (0..layers).map(window).collect()
    }

    /// Each layer's window in Qwen's dense models, whose later layers may slide.
    pub(crate) fn late_windows(&self) -> Result<Vec<Option<usize>>> {
        let settings = self.settings;
        let slides = settings.flag(["use_sliding_window", ""])?;
        let first_sliding = settings.get(["max_window_layers", ""])?.unwrap_or(0);
        self.windows(|index| slides && index >= first_sliding)
    }
}
