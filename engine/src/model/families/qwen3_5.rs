//! Qwen3.5: Qwen3-Next's mixers with dense blocks. On text, its multimodal rope is plain rope.

use super::{Family, qwen3_next::hybrid};
use crate::model::parts::DeltaLayout;

pub(super) const FAMILY: Family = Family {
    name: "qwen3_5",
    gguf: &["qwen35"],
    defaults: [
        r#""vocab_size": 248320, "hidden_size": 4096, "intermediate_size": 12288,
           "num_hidden_layers": 32, "num_key_value_heads": 4,
           "num_attention_heads": 16, "head_dim": 256, "max_position_embeddings": 32768,
           "rms_norm_eps": 1e-6, "partial_rotary_factor": 0.25, "linear_conv_kernel_dim": 4,
           "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16,
           "linear_num_value_heads": 32"#,
        "",
    ],
    build: |parts| hybrid(parts, DeltaLayout::Qwen35, |_| false),
};
