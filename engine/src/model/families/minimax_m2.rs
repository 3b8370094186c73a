//! MiniMax-M2: rope on part of each head, a norm over all heads, and experts that sigmoids choose.

use super::Family;
use crate::{
    error::Result,
    model::{Model, parts::*},
};

pub(super) const FAMILY: Family = Family {
    name: "minimax_m2",
    gguf: &["minimax-m2"],
    defaults: [
        r#""vocab_size": 200064, "hidden_size": 3072, "intermediate_size": 1536,
           "num_hidden_layers": 62, "num_attention_heads": 48, "num_key_value_heads": 8,
           "head_dim": 128, "max_position_embeddings": 196608, "rms_norm_eps": 1e-6,
           "eos_token_id": 200020, "num_experts_per_tok": 8, "num_local_experts": 256,
           "rope_theta": 5000000"#,
        "",
    ],
    build,
};

fn build(parts: &Parts) -> Result<Model> {
    let attention = AttentionParts::with_partial_rope(parts)?;
    let feed_forward = FeedForwardParts::gated(parts)?;
    let width = parts.settings.size([WIDTH[0], EXPERT_WIDTH[1]])?;
    parts.transformer(|_, layer| {
        let place = mixtral_block(layer);
        let scoring = feed_forward.sigmoid(&place, "e_score_correction_bias")?;
        let router = feed_forward.router(&place, "gate", false, scoring)?;
        let experts = feed_forward.experts(&place, MIXTRAL_PROJECTIONS, width)?;
        Ok((
            attention.load_normalized(layer, false)?,
            feed_forward.block(layer, Some(router), experts)?,
        ))
    })
}
