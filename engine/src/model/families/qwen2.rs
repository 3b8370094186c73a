//! Qwen2 and Qwen2.5: Llama with biases on queries, keys and values.

use super::Family;
use crate::{
    error::Result,
    model::{Attention, Model, parts::*},
};

pub(super) const FAMILY: Family = Family {
    name: "qwen2",
    gguf: &["qwen2"],
    defaults: [
        r#""vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016,
           "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 32,
           "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "sliding_window": 4096,
           "max_window_layers": 28"#,
        "",
    ],
    build,
};

fn build(parts: &Parts) -> Result<Model> {
    let attention = AttentionParts::new(parts)?.with_input_biases(true);
    let feed_forward = FeedForwardParts::gated(parts)?;
    let windows = parts.late_windows()?;
    parts.transformer(|index, layer| {
        let attention = Attention {
            window: windows[index],
            ..attention.load(layer)?
        };
        Ok((attention, feed_forward.dense(layer)?))
    })
}
