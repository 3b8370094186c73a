//! DeepSeek-V3, R1 and Kimi K2: latent attention, and groups of experts beside a shared one.

use super::Family;
use crate::{
    error::Result,
    model::{Block, Mixer, Model, parts::*},
};

pub(super) const FAMILY: Family = Family {
    name: "deepseek_v3",
    gguf: &["deepseek2"],
    defaults: [
        r#""vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432,
           "moe_intermediate_size": 2048, "num_hidden_layers": 61, "num_attention_heads": 128,
           "n_shared_experts": 1, "num_local_experts": 256, "routed_scaling_factor": 2.5,
           "kv_lora_rank": 512, "q_lora_rank": 1536, "qk_rope_head_dim": 64, "v_head_dim": 128,
           "qk_nope_head_dim": 128, "n_group": 8, "topk_group": 4, "num_experts_per_tok": 8,
           "first_k_dense_replace": 3, "max_position_embeddings": 4096, "rms_norm_eps": 1e-6,
           "eos_token_id": 1, "num_nextn_predict_layers": 1"#,
        r#""expert_weights_norm": false"#,
    ],
    build,
};

pub(super) fn build(parts: &Parts) -> Result<Model> {
    let attention = LatentParts::new(parts)?;
    let feed_forward = FeedForwardParts::gated(parts)?;
    parts.model_with_mtp(|index, layer| {
        Ok(vec![
            Block::Mixer(Mixer::Latent(attention.load(layer)?)),
            Block::FeedForward(feed_forward.dense_then_shared(index, layer)?),
        ])
    })
}
