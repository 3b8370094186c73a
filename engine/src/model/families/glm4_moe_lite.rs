//! GLM-4.7-Flash: DeepSeek-V3 at other sizes. GGUF files call it DeepSeek.

use super::{Family, deepseek_v3::build};

pub(super) const FAMILY: Family = Family {
    name: "glm4_moe_lite",
    gguf: &[],
    defaults: [
        r#""vocab_size": 154880, "hidden_size": 2048, "intermediate_size": 10240,
           "moe_intermediate_size": 1536, "num_hidden_layers": 47, "num_attention_heads": 20,
           "n_shared_experts": 1, "num_local_experts": 64, "routed_scaling_factor": 1.8,
           "kv_lora_rank": 512, "q_lora_rank": 768, "qk_rope_head_dim": 64, "v_head_dim": 256,
           "qk_nope_head_dim": 192, "num_experts_per_tok": 4, "first_k_dense_replace": 1,
           "max_position_embeddings": 202752, "rms_norm_eps": 1e-5, "eos_token_id": 1,
           "num_nextn_predict_layers": 1"#,
        "",
    ],
    build,
};
