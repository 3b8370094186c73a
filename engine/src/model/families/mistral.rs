//! Mistral: Llama with a sliding window in its first models. GGUF files call it Llama.

use super::Family;
use crate::{
    error::Result,
    model::{Attention, Model, parts::*},
};

pub(super) const FAMILY: Family = Family {
    name: "mistral",
    gguf: &[],
    defaults: [
        r#""vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336,
           "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
           "max_position_embeddings": 131072, "rms_norm_eps": 1e-6, "eos_token_id": 2,
           "sliding_window": 4096"#,
        "",
    ],
    build,
};

fn build(parts: &Parts) -> Result<Model> {
    let attention = AttentionParts::new(parts)?;
    let feed_forward = FeedForwardParts::gated(parts)?;
    let windows = parts.windows(|_| true)?;
    parts.transformer(|index, layer| {
        let attention = Attention {
            window: windows[index],
            ..attention.load(layer)?
        };
        Ok((attention, feed_forward.dense(layer)?))
    })
}
