//! The delta rule with a decay for each channel, as Kimi designed it and GLM stores it.

use super::{Parts, mamba::decays};
use crate::{
    checkpoint::{Loader, Name},
    error::Result,
    limits::MAX_HEADS,
    model::{DeltaRule, MAX_KEY_SIZE, mixers::MAX_TAPS},
    weights::{Linear, Matrix},
};

/// What such delta rules of a model share.
pub(crate) struct ChannelDeltaParts<'a> {
    parts: &'a Parts<'a>,
    heads: usize,
    head_size: usize,
    taps: usize,
    floor: Option<f32>,
}

impl<'a> ChannelDeltaParts<'a> {
    pub(crate) fn new(parts: &'a Parts) -> Result<Self> {
        let settings = parts.settings;
        settings.expect_neutral(["hidden_act", ""], "silu")?;
        // The published files have these settings in a section, and transformers outside it.
        let section = settings.section(["linear_attn_config"; 2])?;
        let find = |inner: &'static str, outer: Name<'static>| match section.has([inner, ""]) {
            true => (&section, [inner, ""]),
            false => (settings, outer),
        };
        let (place, name) = find("num_heads", ["linear_num_heads", "attention.head_count"]);
        let heads = place.within(name, 1..=MAX_HEADS)?;
        let (place, name) = find(
            "short_conv_kernel_size",
            ["linear_conv_kernel_dim", "ssm.conv_kernel"],
        );
        let taps = place.within(name, 1..=MAX_TAPS)?;
        let (place, name) = find(
            "gate_lower_bound",
            ["linear_lower_bound", "kda.gate_lower_bound"],
        );
        let floor: Option<f32> = place.get(name)?;
        if floor.is_some_and(|floor| !floor.is_finite() || floor >= 0.0) {
            return Err(place.invalid(name, "it must be a finite number below zero"));
        }
        section.expect_neutral(["safe_gate", ""], true)?;
        let (place, name) = find("head_dim", ["linear_head_dim", "kda.head_dim"]);
        let head_size = place.size(name)?;
        if head_size > MAX_KEY_SIZE || !head_size.is_multiple_of(4) {
            return Err(place.unsupported(name, format!("multiples of 4 up to {MAX_KEY_SIZE}")));
        }
        Ok(Self {
            parts,
            heads,
            head_size,
            taps,
            floor,
        })
    }

    /// The block of `layer`.
    pub(crate) fn load(&self, layer: &Loader) -> Result<DeltaRule> {
        let (parts, heads, size) = (self.parts, self.heads, self.head_size);
        let (place, hidden, inner) = (layer.at(["self_attn", ""]), parts.hidden, heads * size);
        let mut inputs = Vec::new();
        let mut convolutions = Vec::new();
        for part in ["q", "k", "v"] {
            let input = place.at([&format!("{part}_proj"), &format!("attn_{part}")]);
            inputs.push(input.weight().packed(&[inner, hidden])?);
            let taps = place.at([&format!("{part}_conv1d"), &format!("ssm_conv1d_{part}")]);
            convolutions.push(taps.weight().plain(&[inner, self.taps])?);
        }
        // One matrix would have to be F32 if their formats differ.
        let differ = inputs.iter().any(|it| it.format() != inputs[0].format());
        if !differ || !inner.is_multiple_of(DeltaRule::SPLIT_RUN) {
            inputs = vec![Matrix::stacked(inputs)];
        }
        let input = |index: usize| inputs.get(index).cloned().map(Linear::from);

        // These are small and errors in them add up over a sequence, so they are never quantised.
        let plain = |name, rows, columns| place.at(name).weight().plain(&[rows, columns]);
        let firsts = vec![
            plain(["g_a_proj", "ssm_g_a"], size, hidden)?,
            plain(["f_a_proj", "ssm_f_a"], size, hidden)?,
        ];
        let seconds = vec![
            plain(["g_b_proj", "ssm_g_b"], inner, size)?,
            plain(["f_b_proj", "ssm_f_b"], inner, size)?,
        ];
        let of_heads = decays(parts, &place, heads)?.into_iter();
        Ok(DeltaRule {
            norm: parts.block_norm(layer.at(["input_layernorm", "attn_norm"]))?,
            input: inputs[0].clone().into(),
            key: input(1),
            value: input(2),
            gate: Matrix::stacked(firsts).into(),
            rates: plain(["b_proj", "ssm_beta"], heads, hidden)?.into(),
            low_rank: Some(Matrix::stacked(seconds).into()),
            convolution: Matrix::stacked(convolutions).into(),
            heads,
            head_size: size,
            key_heads: heads,
            key_size: size,
            run: 1,
            step_bias: place.at(["dt_bias", "ssm_dt.bias"]).values(&[inner], 0.0)?,
            decay: of_heads.flat_map(|decay| vec![decay; size]).collect(),
            decay_floor: self.floor,
            sigmoid_gate: true,
            gated_norm: parts.norm(place.at(["o_norm", "ssm_norm"]), size)?,
            output: place
                .at(["o_proj", "attn_output"])
                .linear(hidden, inner, false)?,
        })
    }
}
