//! Arcee's AFM: Llama with ReLU squared.

use super::Family;
use crate::{
    error::Result,
    model::{Model, parts::*},
};

pub(super) const FAMILY: Family = Family {
    name: "arcee",
    gguf: &["arcee"],
    defaults: [
        r#""vocab_size": 32000, "hidden_size": 2560, "intermediate_size": 18432,
           "num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 4096,
           "rms_norm_eps": 1e-5, "eos_token_id": 128001"#,
        "",
    ],
    build,
};

fn build(parts: &Parts) -> Result<Model> {
    let attention = AttentionParts::paired_in_gguf(parts)?;
    let feed_forward = FeedForwardParts::relu2(parts)?;
    parts.transformer(|_, layer| Ok((attention.load(layer)?, feed_forward.dense(layer)?)))
}
