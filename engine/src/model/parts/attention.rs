//! Attention blocks.

use super::{Parts, rope::rope};
use crate::{
    checkpoint::{Loader, Name},
    error::Result,
    limits::MAX_HEADS,
    model::{Attention, Norm, Rope, mixers::MAX_HEAD_SIZE},
    weights::Linear,
};

const WINDOW: Name = ["sliding_window", "attention.sliding_window"];
const KV_HEADS: Name = ["num_key_value_heads", "attention.head_count_kv"];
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
}

impl<'a> AttentionParts<'a> {
    /// Attention with rope.
    pub(crate) fn new(parts: &'a Parts) -> Result<Self> {
        Ok(Self {
            paired: false,
            ..Self::paired_in_gguf(parts)?
        })
    }

    /// The same for the families whose queries and keys llama.cpp's converter reorders.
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
        let heads = settings.within(
            ["num_attention_heads", "attention.head_count"],
            1..=MAX_HEADS,
        )?;
        let kv_heads = kv_heads.map_or_else(|| settings.size_or(KV_HEADS, heads), Ok)?;
        if !heads.is_multiple_of(kv_heads) {
            return Err(settings.invalid(KV_HEADS, format!("it must divide the {heads} heads")));
        }
        let head_size = settings.size_or(HEAD_SIZE, parts.hidden / heads)?;
        if !(2..=MAX_HEAD_SIZE).contains(&head_size) || !head_size.is_multiple_of(2) {
            let supported = format!("even head sizes up to {MAX_HEAD_SIZE}, not {head_size}");
            return Err(settings.unsupported(HEAD_SIZE, supported));
        }
        settings.expect_neutral(["", "attention.value_length"], head_size)?;
        settings.expect_neutral(["", "attention.causal"], true)?;
        settings.expect_neutral(["", "attention.max_alibi_bias"], 0)?;
        settings.expect_neutral(["clip_qkv", "attention.clamp_kqv"], ())?;
        settings.expect_neutral(["", "attention.sliding_window_pattern"], 2)?;
        let biased = settings.flag(["attention_bias", ""])?;
        Ok(Self {
            parts,
            heads,
            kv_heads,
            head_size,
            biased,
            biased_output: biased,
            rope: None,
            paired: settings.is_gguf(),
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

    /// The block of `layer`, under the usual names.
    pub(crate) fn load(&self, layer: &Loader) -> Result<Attention> {
        let norm = self.parts.norm(
            layer.at(["input_layernorm", "attn_norm"]),
            self.parts.hidden,
        )?;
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
        let fused = place.at(["", "attn_qkv"]);
        let fused = fused
            .weight()
            .exists()
            .then(|| fused.linear(queries + 2 * keys, hidden, biased))
            .transpose()?;
        let input = |name, start: usize, rows| match &fused {
            Some(all) => Ok(all.slice_rows(start..start + rows)),
            None => place.at(name).linear(rows, hidden, biased),
        };
        let linears = [
            self.half_split(input(["q_proj", "attn_q"], 0, queries)?),
            self.half_split(input(["k_proj", "attn_k"], queries, keys)?),
            input(["v_proj", "attn_v"], queries + keys, keys)?,
            place
                .at(["o_proj", "attn_output"])
                .linear(hidden, queries, self.biased_output)?,
        ];
        Ok(Attention {
            rope: self.rope.clone(),
            ..Attention::new(norm, linears, head_size)
        })
    }

    /// The sliding window, if the settings have one.
    pub(crate) fn window(&self) -> Result<Option<usize>> {
        let settings = self.parts.settings;
        settings
            .has(WINDOW)
            .then(|| settings.within(WINDOW, 1..=u32::MAX as usize))
            .transpose()
    }

    /// Each layer's window, as `layer_types` lists them or else as `slides` says.
    pub(crate) fn windows(&self, slides: impl Fn(usize) -> bool) -> Result<Vec<Option<usize>>> {
        let (settings, layers, name) = (
            self.parts.settings,
            self.parts.layers()?,
            ["layer_types", ""],
        );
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
        let settings = self.parts.settings;
        let slides = settings.flag(["use_sliding_window", ""])?;
        let first_sliding = settings.get(["max_window_layers", ""])?.unwrap_or(0);
        self.windows(|index| slides && index >= first_sliding)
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
