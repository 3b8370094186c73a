//! OLMoE: routed experts, and norms over all queries and all keys.

use super::Family;
use crate::{
    error::Result,
    model::{Model, Scoring, parts::*},
};

pub(super) const FAMILY: Family = Family {
    name: "olmoe",
    gguf: &["olmoe"],
    defaults: [
        r#""vocab_size": 50304, "hidden_size": 2048, "intermediate_size": 2048,
           "num_hidden_layers": 16, "num_attention_heads": 16, "max_position_embeddings": 4096,
           "rms_norm_eps": 1e-5, "eos_token_id": 50279, "num_local_experts": 64,
           "num_experts_per_tok": 8, "norm_topk_prob": false"#,
        r#""expert_weights_norm": false"#,
    ],
    build,
};

fn build(parts: &Parts) -> Result<Model> {
    let attention = AttentionParts::new(parts)?;
    let feed_forward = FeedForwardParts::gated(parts)?;
    let width = parts.settings.size(WIDTH)?;
    parts.transformer(|_, layer| {
        let place = layer.at(["mlp", ""]);
        let router = feed_forward.router(&place, "gate", false, Scoring::Softmax)?;
        let experts = feed_forward.experts(&place, PROJECTIONS, width)?;
        let attention = attention.load_normalized(layer, false)?;
        Ok((attention, feed_forward.block(layer, Some(router), experts)?))
    })
}
