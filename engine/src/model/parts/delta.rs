//! Gated delta rule mixers, as the Qwen families store them.

use std::ops::Range;

use super::{Parts, mamba::decays};
use crate::{
    checkpoint::{Loader, Name},
    error::Result,
    limits::MAX_HEADS,
    model::{DeltaRule, MAX_KEY_SIZE, mixers::MAX_TAPS},
    weights::{Linear, Matrix},
};

const KEY_HEADS: Name = ["linear_num_key_heads", "ssm.group_count"];
const KEY_SIZE: Name = ["linear_key_head_dim", "ssm.state_size"];

/// How a family's tensors order their heads.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum DeltaLayout {
    /// A fused matrix has all that belongs to one key head before the next.
    Qwen3Next,
    /// A fused matrix has one whole matrix after another. In GGUF the heads take the key heads in turn.
    Qwen35,
}

/// What the delta rules of a model share.
pub(crate) struct DeltaParts<'a> {
    parts: &'a Parts<'a>,
    layout: DeltaLayout,
    heads: usize,
    head_size: usize,
    key_heads: usize,
    key_size: usize,
    taps: usize,
}

impl<'a> DeltaParts<'a> {
    pub(crate) fn new(parts: &'a Parts, layout: DeltaLayout) -> Result<Self> {
        let settings = parts.settings;
        // The convolution takes the same activation as the experts.
        settings.expect_neutral(["hidden_act", ""], "silu")?;
        let heads = settings.within(
            ["linear_num_value_heads", "ssm.time_step_rank"],
            1..=MAX_HEADS,
        )?;
        let key_heads = settings.size(KEY_HEADS)?;
        if !heads.is_multiple_of(key_heads) {
            return Err(settings.invalid(KEY_HEADS, format!("it must divide the {heads} heads")));
        }
        let key_size = settings.size(KEY_SIZE)?;
        if key_size > MAX_KEY_SIZE || !key_size.is_multiple_of(4) {
            let supported = format!("multiples of 4 up to {MAX_KEY_SIZE}");
            return Err(settings.unsupported(KEY_SIZE, supported));
        }
        let head_size = match settings.is_gguf() {
            true => settings
                .within(["", "ssm.inner_size"], 1..=4096 * heads)?
                .div_ceil(heads),
            false => settings.within(["linear_value_head_dim", ""], 1..=4096)?,
        };
        let taps = settings.within(["linear_conv_kernel_dim", "ssm.conv_kernel"], 1..=MAX_TAPS)?;
        Ok(Self {
            parts,
            layout,
            heads,
            head_size,
            key_heads,
            key_size,
            taps,
        })
    }

    /// The block of `layer`.
    pub(crate) fn load(&self, layer: &Loader) -> Result<DeltaRule> {
        let Self {
            parts,
            heads,
            head_size,
            key_heads,
            key_size,
            ..
        } = *self;
        let place = layer.at(["linear_attn", ""]);
        let [input, gate] = self.input_and_gate(&place)?;
        let convolution = place.at(["conv1d", "ssm_conv1d"]).weight();
        let gain = place.at(["norm", "ssm_norm"]).weight();
        let in_turn = self.layout == DeltaLayout::Qwen35 && parts.settings.is_gguf();
        Ok(DeltaRule {
            norm: parts.block_norm(layer.at(["input_layernorm", "attn_norm"]))?,
            convolution: convolution.plain(&[input.weight.rows(), self.taps])?.into(),
            input,
            key: None,
            value: None,
            gate,
            low_rank: None,
            rates: self.rates(&place)?,
            heads,
            head_size,
            key_heads,
            key_size,
            run: if in_turn { 1 } else { heads / key_heads },
            step_bias: place.at(["dt_bias", "ssm_dt.bias"]).values(&[heads], 0.0)?,
            decay: decays(parts, &place, heads)?,
            decay_floor: None,
            sigmoid_gate: false,
            gated_norm: parts.norm_with(gain.values(&[head_size], 1.0)?),
            output: place.at(["out_proj", "ssm_out"]).linear(
                parts.hidden,
                heads * head_size,
                false,
            )?,
        })
    }

    fn input_and_gate(&self, place: &Loader) -> Result<[Linear; 2]> {
        let inner = self.heads * self.head_size;
        let channels = 2 * self.key_heads * self.key_size + inner;
        let linear = |place: Loader, rows| place.linear(rows, self.parts.hidden, false);
        let by_key_head = place.at(["in_proj_qkvz", "ssm_in"]);
        if self.layout == DeltaLayout::Qwen3Next
            && (!self.parts.settings.is_gguf() || by_key_head.weight().exists())
        {
            let all = linear(by_key_head, channels + inner)?;
            let values = inner / self.key_heads;
            let [q, k, v, z] = self.runs([self.key_size, self.key_size, values, values]);
            return Ok([all.gather_rows(&[q, k, v].concat()), all.gather_rows(&z)]);
        }
        let joined = place.at(["", "attn_qkv_gate"]);
        if joined.weight().exists() {
            let all = linear(joined, channels + inner)?;
            return Ok([0..channels, channels..channels + inner].map(|rows| all.slice_rows(rows)));
        }
        Ok([
            linear(place.at(["in_proj_qkv", "attn_qkv"]), channels)?,
            linear(place.at(["in_proj_z", "attn_gate"]), inner)?,
        ])
    }

    /// They are small and errors in them add up over a sequence, so they are never quantised.
    fn rates(&self, place: &Loader) -> Result<Linear> {
        let heads = self.heads;
        let plain = |name, rows| place.at(name).weight().plain(&[rows, self.parts.hidden]);
        if self.layout == DeltaLayout::Qwen3Next {
            let all = Linear::from(plain(["in_proj_ba", "ssm_ba"], 2 * heads)?);
            return Ok(all.gather_rows(&self.runs([heads / self.key_heads; 2]).concat()));
        }
        let joined = ["", "ssm_beta_alpha"];
        if place.at(joined).weight().exists() {
            return Ok(plain(joined, 2 * heads)?.into());
        }
        let halves = [["in_proj_b", "ssm_beta"], ["in_proj_a", "ssm_alpha"]];
        let halves = halves.map(|name| plain(name, heads)).into_iter();
        Ok(Matrix::stacked(halves.collect::<Result<_>>()?).into())
    }

    /// Where each of some matrices lies, if each key head has `sizes` rows of them in a fused one.
    fn runs<const N: usize>(&self, sizes: [usize; N]) -> [Vec<Range<usize>>; N] {
        let period: usize = sizes.iter().sum();
        std::array::from_fn(|matrix| {
            let starts = (sizes[..matrix].iter().sum()..)
                .step_by(period)
                .take(self.key_heads);
            starts
                .map(|start: usize| start..start + sizes[matrix])
                .collect()
        })
    }
}
