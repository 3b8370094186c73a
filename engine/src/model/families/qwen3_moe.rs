//! Qwen3 MoE: Qwen3 with routed experts in some or all layers.

use super::Family;
use crate::{
    error::Result,
    model::{Attention, Model, Scoring, parts::*},
};

pub(super) const FAMILY: Family = Family {
    name: "qwen3_moe",
    gguf: &["qwen3moe"],
    defaults: [
        r#""vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144,
           "num_hidden_layers": 24, "num_attention_heads": 32, "num_key_value_heads": 4,
           "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "sliding_window": 4096,
           "moe_intermediate_size": 768, "num_local_experts": 128, "num_experts_per_tok": 8,
           "norm_topk_prob": false"#,
        "",
    ],
    build,
};

fn build(parts: &Parts) -> Result<Model> {
    let settings = parts.settings;
    let attention = AttentionParts::new(parts)?;
    let feed_forward = FeedForwardParts::gated(parts)?;
    let window = if settings.flag(["use_sliding_window", ""])? {
        parts.window()?
    } else {
        None
    };
    let width = settings.size(EXPERT_WIDTH)?;

    let dense_layers: Vec<usize> = settings.one_or_many(["mlp_only_layers", ""])?;
    let sparse_step = settings.size_or(["decoder_sparse_step", ""], 1)?;
    parts.transformer(|index, layer| {
        let attention = Attention {
            window,
            ..attention.load_normalized(layer, true)?
        };
        if dense_layers.contains(&index) || !(index + 1).is_multiple_of(sparse_step) {
            return Ok((attention, feed_forward.dense(layer)?));
        }
        let place = layer.at(["mlp", ""]);
        let router = feed_forward.router(&place, "gate", false, Scoring::Softmax)?;
        let experts = feed_forward.experts(&place, PROJECTIONS, width)?;
        Ok((attention, feed_forward.block(layer, Some(router), experts)?))
    })
}
