//! Granite MoE: routed experts, and four constant multipliers.

use super::Family;
use crate::{
    error::Result,
    model::{Attention, Model, Scoring, parts::*},
};

pub(super) const FAMILY: Family = Family {
    name: "granitemoe",
    gguf: &["granitemoe"],
    defaults: [
        r#""vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008,
           "num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 2048,
           "rms_norm_eps": 1e-6, "eos_token_id": 2, "num_local_experts": 8,
           "num_experts_per_tok": 2, "attention_multiplier": 1"#,
        "",
    ],
    build,
};

fn build(parts: &Parts) -> Result<Model> {
    let settings = parts.settings;
    let multiplier =
        |name, default: f32| settings.positive_or(name, default.into()).map(|x| x as f32);
    let attention = AttentionParts::paired_in_gguf(parts)?;
    let feed_forward = FeedForwardParts::gated(parts)?;
    let width = settings.size(WIDTH)?;
    let mut model = parts.transformer(|_, layer| {
        let attention = attention.load(layer)?;
        let scale = multiplier(["attention_multiplier", "attention.scale"], attention.scale)?;
        let place = layer.at(["block_sparse_moe", ""]);
        let is_renamed = settings.is_gguf() || place.at(["router", ""]).weight().exists();
        let router = if is_renamed { "router" } else { "router.layer" };
        let router = feed_forward.router(&place, router, false, Scoring::Softmax)?;
        let experts = if is_renamed {
            feed_forward.experts(&place, PROJECTIONS, width)?
        } else {
            let stack = |name| place.at([name, ""]).weight();
            feed_forward.fused(&stack("input_linear"), &stack("output_linear"), width)?
        };
        Ok((
            Attention { scale, ..attention },
            feed_forward.block(layer, Some(router), experts)?,
        ))
    })?;
    model.embedding_scale = multiplier(["embedding_multiplier", "embedding_scale"], 1.0)?;
    model.residual_scale = multiplier(["residual_multiplier", "residual_scale"], 1.0)?;
    let divisor = multiplier(["logits_scaling", "logit_scale"], 1.0)?;
    model
        .final_norm
        .gain
        .iter_mut()
        .for_each(|gain| *gain /= divisor);
    Ok(model)
}
