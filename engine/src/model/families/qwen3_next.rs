//! Qwen3-Next: gated delta rules with gated attention in every fourth layer, and routed experts
//! beside a gated shared one.

use super::Family;
use crate::{
    checkpoint::{Loader, Name},
    error::Result,
    model::{Block, FeedForward, Mixer, Model, Scoring, parts::*},
};

pub(super) const FAMILY: Family = Family {
    name: "qwen3_next",
    gguf: &["qwen3next"],
    defaults: [
        r#""vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632,
           "num_hidden_layers": 48, "num_key_value_heads": 2, "moe_intermediate_size": 512,
           "shared_expert_intermediate_size": 512, "num_local_experts": 512,
           "num_experts_per_tok": 10,
           "num_attention_heads": 16, "head_dim": 256, "max_position_embeddings": 32768,
           "rms_norm_eps": 1e-6, "partial_rotary_factor": 0.25, "linear_conv_kernel_dim": 4,
           "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16,
           "linear_num_value_heads": 32"#,
        "",
    ],
    build,
};

const LAYER_TYPES: Name = ["layer_types", "attention.recurrent_layers"];
const SHARED_WIDTH: Name = [
    "shared_expert_intermediate_size",
    "expert_shared_feed_forward_length",
];

fn build(parts: &Parts) -> Result<Model> {
    let dense_layers: Vec<usize> = parts.settings.one_or_many(["mlp_only_layers", ""])?;
    let sparse_step = parts.settings.size_or(["decoder_sparse_step", ""], 1)?;
    hybrid(parts, DeltaLayout::Qwen3Next, |index| {
        !dense_layers.contains(&index) && (index + 1).is_multiple_of(sparse_step)
    })
}

/// What Qwen3-Next and Qwen3.5 share. `has_experts` tells a layer with experts from a dense one.
pub(super) fn hybrid(
    parts: &Parts,
    layout: DeltaLayout,
    has_experts: impl Fn(usize) -> bool,
) -> Result<Model> {
    let parts = &parts.with_centred_gains();
    let attention = AttentionParts::with_partial_rope(parts)?.with_gate();
    let delta_rule = DeltaParts::new(parts, layout)?;
    let mut feed_forward = FeedForwardParts::gated(parts)?;
    feed_forward.norm = ["post_attention_layernorm", "post_attention_norm"];
    let (is_recurrent, layers) = (recurrent_layers(parts)?, parts.layers()?);
    // Only the first of these layers is used.
    parts.root.at(["mtp", ""]).skip();
    parts.model_with_mtp(|index, layer| {
        let mixer = Block::Mixer(match index < layers && is_recurrent[index] {
            true => Mixer::DeltaRule(delta_rule.load(layer)?),
            false => Mixer::Attention(attention.load_normalized(layer, true)?),
        });
        let block = match has_experts(index) {
            true => gated_shared_experts(parts, &feed_forward, layer)?,
            false => feed_forward.dense(layer)?,
        };
        Ok(vec![mixer, Block::FeedForward(block)])
    })
}

/// Routed experts beside a gated shared one.
pub(super) fn gated_shared_experts(
    parts: &Parts,
    feed_forward: &FeedForwardParts,
    layer: &Loader,
) -> Result<FeedForward> {
    let (settings, place) = (parts.settings, layer.at(["mlp", ""]));
    let router = feed_forward.router(&place, "gate", false, Scoring::Softmax)?;
    let gate = place.at(["shared_expert_gate", "ffn_gate_inp_shexp"]);
    let router = feed_forward.with_gated_shared(router, &gate)?;
    let mut experts = feed_forward.experts(&place, PROJECTIONS, settings.size(EXPERT_WIDTH)?)?;
    let shared = place.at(["shared_expert", ""]);
    let width = settings.size(SHARED_WIDTH)?;
    experts.push(feed_forward.expert(&shared, SHARED_PROJECTIONS, width, false)?);
    feed_forward.block(layer, Some(router), experts)
}

/// For each layer, whether it has a delta rule in place of attention.
pub(super) fn recurrent_layers(parts: &Parts) -> Result<Vec<bool>> {
    let (settings, layers) = (parts.settings, parts.stored_layers()?);
    if !settings.has(LAYER_TYPES) {
        let interval = settings.size_or(["full_attention_interval"; 2], 4)?;
        return Ok((1..=layers)
            .map(|count| !count.is_multiple_of(interval))
            .collect());
    }
    let is_sparse = settings.has(["index_topk", ""]);
    let is_recurrent = |kind: String| match kind.as_str() {
        "linear_attention" => Ok(true),
        "full_attention" => Ok(false),
        "indexed_attention" | "deepseek_sparse_attention" if is_sparse => Ok(false),
        _ => Err(settings.unsupported(LAYER_TYPES, "linear_attention and full_attention")),
    };
    let listed: Vec<bool> = match settings.is_gguf() {
        true => settings.require(LAYER_TYPES)?,
        false => settings
            .one_or_many(LAYER_TYPES)?
            .into_iter()
            .map(is_recurrent)
            .collect::<Result<_>>()?,
    };
    if listed.len() != layers {
        return Err(settings.invalid(LAYER_TYPES, format!("there are {layers} layers")));
    }
    Ok(listed)
}
