//! Llama: grouped-query attention and dense gated products.

use super::Family;
use crate::{
    error::Result,
    model::{Model, parts::*},
};

pub(super) const FAMILY: Family = Family {
    name: "llama",
    gguf: &["llama"],
    defaults: [
        r#""vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008,
           "num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 2048,
           "rms_norm_eps": 1e-6, "eos_token_id": 2"#,
        "",
    ],
    build,
};

fn build(parts: &Parts) -> Result<Model> {
    let attention = AttentionParts::paired_in_gguf(parts)?;
    let feed_forward = FeedForwardParts::gated(parts)?;
    parts.transformer(|_, layer| Ok((attention.load(layer)?, feed_forward.dense(layer)?)))
}
