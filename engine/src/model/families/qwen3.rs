//! Qwen3: Llama with a norm on each head's query and key.

use super::Family;
use crate::{
    error::Result,
    model::{Attention, Model, parts::*},
};

pub(super) const FAMILY: Family = Family {
    name: "qwen3",
    gguf: &["qwen3"],
    defaults: [
        r#""vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016,
           "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 32,
           "head_dim": 128, "max_position_embeddings": 32768, "rms_norm_eps": 1e-6,
           "sliding_window": 4096, "max_window_layers": 28"#,
        "",
    ],
    build,
};

fn build(parts: &Parts) -> Result<Model> {
    let attention = AttentionParts::new(parts)?;
    let feed_forward = FeedForwardParts::gated(parts)?;
    let windows = parts.late_windows()?;
    parts.transformer(|index, layer| {
        let attention = attention.load_normalized(layer, true)?;
        Ok((
            Attention {
                window: windows[index],
                ..attention
            },
            feed_forward.dense(layer)?,
        ))
    })
}
