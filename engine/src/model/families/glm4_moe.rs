//! GLM-4.5 to 4.7: rope on half of each head, and DeepSeek-V3's experts.

use super::Family;
use crate::{
    error::Result,
    model::{Block, Mixer, Model, parts::*},
};

pub(super) const FAMILY: Family = Family {
    name: "glm4_moe",
    gguf: &["glm4moe"],
    defaults: [
        r#""vocab_size": 151552, "hidden_size": 4096, "intermediate_size": 10944,
           "num_hidden_layers": 46, "num_attention_heads": 96, "num_key_value_heads": 8,
           "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5,
           "moe_intermediate_size": 1408, "num_experts_per_tok": 8, "n_shared_experts": 1,
           "num_local_experts": 128, "first_k_dense_replace": 1, "num_nextn_predict_layers": 1"#,
        r#""expert_weights_norm": false"#,
    ],
    build,
};

fn build(parts: &Parts) -> Result<Model> {
    let biased = parts.settings.flag(["attention_bias", ""])?;
    let has_norms = parts.settings.flag(["use_qk_norm", ""])?;
    let attention = AttentionParts::with_partial_rope(parts)?.with_input_biases(biased);
    let mut feed_forward = FeedForwardParts::gated(parts)?;
    feed_forward.norm = ["post_attention_layernorm", "post_attention_norm"];
    parts.model_with_mtp(|index, layer| {
        let attention = if has_norms || layer.at(["", "attn_q_norm"]).weight().exists() {
            attention.load_normalized(layer, true)?
        } else {
            attention.load(layer)?
        };
        Ok(vec![
            Block::Mixer(Mixer::Attention(attention)),
            Block::FeedForward(feed_forward.dense_then_shared(index, layer)?),
        ])
    })
}
