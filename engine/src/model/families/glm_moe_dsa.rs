//! GLM-5: latent attention over the tokens that an indexer selects. From 5.2 on, layers share one.

use super::Family;
use crate::{
    error::Result,
    model::{Block, Model, parts::*},
};

pub(super) const FAMILY: Family = Family {
    name: "glm_moe_dsa",
    gguf: &["glm-dsa"],
    defaults: [
        r#""vocab_size": 154880, "hidden_size": 6144, "intermediate_size": 12288,
           "moe_intermediate_size": 2048, "num_hidden_layers": 78, "num_attention_heads": 64,
           "n_shared_experts": 1, "num_local_experts": 256, "routed_scaling_factor": 2.5,
           "kv_lora_rank": 512, "q_lora_rank": 2048, "qk_rope_head_dim": 64, "v_head_dim": 256,
           "qk_nope_head_dim": 192, "num_experts_per_tok": 8, "first_k_dense_replace": 3,
           "max_position_embeddings": 202752, "rms_norm_eps": 1e-5, "eos_token_id": 1,
           "index_topk": 2048, "index_head_dim": 128, "index_n_heads": 32,
           "num_nextn_predict_layers": 1"#,
        r#""expert_weights_norm": false"#,
    ],
    build,
};

fn build(parts: &Parts) -> Result<Model> {
    let (attention, indexer) = (LatentParts::new(parts)?, IndexerParts::new(parts)?);
    let feed_forward = FeedForwardParts::gated(parts)?;
    let has_indexer = indexer.layers_with_own()?;
    parts.model(&Names::USUAL, parts.layers()?, |index, layer| {
        let mut blocks =
            indexer.before_latent(layer, attention.load(layer)?, has_indexer[index])?;
        blocks.push(Block::FeedForward(
            feed_forward.dense_then_shared(index, layer)?,
        ));
        Ok(blocks)
    })
}
