//! Qwen3.5 MoE: Qwen3.5 with Qwen3-Next's experts in every layer.

use super::{Family, qwen3_next::hybrid};
use crate::model::parts::DeltaLayout;

pub(super) const FAMILY: Family = Family {
    name: "qwen3_5_moe",
    gguf: &["qwen35moe"],
    defaults: [
        r#""vocab_size": 248320, "hidden_size": 2048, "num_hidden_layers": 40,
           "num_key_value_heads": 2, "moe_intermediate_size": 512, "num_local_experts": 256,
           "shared_expert_intermediate_size": 512, "num_experts_per_tok": 8,
           "num_attention_heads": 16, "head_dim": 256, "max_position_embeddings": 32768,
           "rms_norm_eps": 1e-6, "partial_rotary_factor": 0.25, "linear_conv_kernel_dim": 4,
           "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16,
           "linear_num_value_heads": 32"#,
        "",
    ],
    build: |parts| hybrid(parts, DeltaLayout::Qwen35, |_| true),
};
