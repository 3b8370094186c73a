//! Mixtral: Llama with routed experts.

use super::Family;
use crate::{
    error::Result,
    model::{Attention, Model, Scoring, parts::*},
};

pub(super) const FAMILY: Family = Family {
    name: "mixtral",
    gguf: &[],
    defaults: [
        r#""vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336,
           "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
           "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "eos_token_id": 2,
           "rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2"#,
        "",
    ],
    build,
};

fn build(parts: &Parts) -> Result<Model> {
    let attention = AttentionParts::paired_in_gguf(parts)?;
    let feed_forward = FeedForwardParts::gated(parts)?;
    let (width, window) = (parts.settings.size(WIDTH)?, parts.window()?);
    parts.transformer(|_, layer| {
        let place = mixtral_block(layer);
        let router = feed_forward.router(&place, "gate", false, Scoring::Softmax)?;
        let experts = feed_forward.experts(&place, MIXTRAL_PROJECTIONS, width)?;
        let attention = Attention {
            window,
            ..attention.load(layer)?
        };
        Ok((attention, feed_forward.block(layer, Some(router), experts)?))
    })
}
