//! GLM-5.3-Flash: delta rules with a decay for each channel, sparse latent attention without rope
//! in every fourth layer, clamped experts, and Sinkhorn hyper-connections.

use super::{Family, qwen3_next::recurrent_layers};
use crate::{
    error::Result,
    model::{Block, Mixer, Model, parts::*},
};

pub(super) const FAMILY: Family = Family {
    name: "glm5_next",
    gguf: &["glm5-next"],
    defaults: [
        r#""vocab_size": 154880, "hidden_size": 4096, "intermediate_size": 12288,
           "moe_intermediate_size": 2048, "num_hidden_layers": 45, "num_attention_heads": 64,
           "n_shared_experts": 1, "num_local_experts": 288, "routed_scaling_factor": 2.5,
           "kv_lora_rank": 512, "q_lora_rank": 1536, "qk_rope_head_dim": 0, "v_head_dim": 256,
           "qk_nope_head_dim": 256, "num_experts_per_tok": 8, "first_k_dense_replace": 3,
           "max_position_embeddings": 1048576, "rms_norm_eps": 1e-5, "swiglu_limit": 10.0,
           "index_topk": 2048, "index_head_dim": 128, "index_n_heads": 32, "index_kpool": 16,
           "linear_head_dim": 128, "linear_num_heads": 64, "linear_conv_kernel_dim": 4,
           "linear_lower_bound": -5.0, "hc_mult": 4, "hc_eps": 1e-6, "hc_sinkhorn_iters": 20,
           "num_nextn_predict_layers": 1"#,
        "",
    ],
    build,
};

fn build(parts: &Parts) -> Result<Model> {
    let settings = parts.settings;
    settings.expect_neutral(["qk_rope_head_dim", "rope.dimension_count"], 0)?;
    let attention = LatentParts::new(parts)?.with_usual_epsilon();
    let (indexer, delta_rule) = (IndexerParts::new(parts)?, ChannelDeltaParts::new(parts)?);
    let feed_forward = FeedForwardParts::clamped(parts)?;
    let connections = SinkhornParts::new(parts)?;
    let has_indexer = indexer.layers_with_own()?;
    let is_recurrent = match settings.is_gguf() {
        true => parts.layers_without_keys()?,
        false => recurrent_layers(parts)?,
    };
    let model = parts.model(&Names::USUAL, parts.layers()?, |index, layer| {
        let mixers = match is_recurrent[index] {
            true => vec![Block::Mixer(Mixer::DeltaRule(delta_rule.load(layer)?))],
            false => indexer.before_latent(layer, attention.load(layer)?, has_indexer[index])?,
        };
        let experts = feed_forward.dense_then_shared(index, layer)?;
        connections.around(layer, mixers, Block::FeedForward(experts))
    })?;
    Ok(model.ending_with(connections.mean()?))
}
