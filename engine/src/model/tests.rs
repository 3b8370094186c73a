//! What settings and options make of a model. The conformance tests check what it computes.

mod sparse;

use serde_json::{Value, json};

use super::*;
use crate::{
    checkpoint::tests::{
        assert_refused, assert_same, cases_with, edited, linears, open, tiny, values,
    },
    weights::Format,
};

fn attention(case: &str, changes: Value) -> Vec<Attention> {
    let model = open(edited(case, changes).path()).unwrap();
    let attention = |mixer: &Mixer| match mixer {
        Mixer::Attention(attention) => Some(attention.clone()),
        _ => None,
    };
    model.mixer_blocks().filter_map(attention).collect()
}

fn random(case: &str, changes: Value, quantize: Option<Format>) -> Result<Model> {
    let folder = edited(case, changes);
    std::fs::remove_file(folder.path().join("model.safetensors")).unwrap();
    Model::open(
        &folder.path().join("config.json"),
        &OpenOptions {
            random_weights: true,
            quantize,
        },
    )
}

#[test]
fn older_spellings_and_absent_keys_mean_the_same() {
    let yarn = json!({"type": "yarn", "factor": 8, "original_max_position_embeddings": 64});
    for (case, changes) in [
        (
            "arcee",
            json!({"rope_parameters": "absent", "rope_theta": 500, "rope_scaling": yarn,
                         "rms_norm_eps": "absent", "hidden_act": "absent", "head_dim": null}),
        ),
        (
            "mixtral",
            json!({"rope_parameters": "absent", "rope_scaling": null}),
        ),
        (
            "qwen3_moe",
            json!({"num_local_experts": "absent", "num_experts": 5, "sliding_window": 4}),
        ),
        (
            "olmoe",
            json!({"norm_topk_prob": "absent", "num_key_value_heads": "absent"}),
        ),
        (
            "gpt_oss",
            json!({"layer_types": "absent", "swiglu_alpha": "absent", "attention_bias": "absent"}),
        ),
        (
            "nemotron_h_moe",
            json!({"layers_block_type": "absent", "hybrid_override_pattern": "ME*E",
                                  "time_step_limit": "absent", "norm_topk_prob": "absent"}),
        ),
    ] {
        assert_same(edited(case, changes).path(), &tiny(case));
    }
}

#[test]
fn published_spellings_mean_the_same() {
    let yarn = json!({"type": "yarn", "factor": 8, "original_max_position_embeddings": 64, "mscale": 1, "mscale_all_dim": 1});
    let mut gemma = crate::checkpoint::tests::config("gemma4_moe")["text_config"].take();
    for (key, value) in [
        ("per_layer_config", Value::Null),
        ("global_head_dim", json!(32)),
        ("num_global_key_value_heads", json!(1)),
    ] {
        gemma[key] = value;
    }
    for (case, changes) in [
        (
            "deepseek_v3",
            json!({"model_type": "kimi_k2", "rope_parameters": "absent", "rope_theta": 500, "rope_scaling": yarn, "rope_interleave": "absent"}),
        ),
        (
            "glm4_moe",
            json!({"rope_parameters": "absent", "rope_theta": 500, "partial_rotary_factor": 0.5}),
        ),
        (
            "glm4_moe_lite",
            json!({"mlp_layer_types": "absent", "partial_rotary_factor": 1.0}),
        ),
        (
            "minimax_m2",
            json!({"rope_parameters": "absent", "rope_theta": 500}),
        ),
        (
            "qwen3_next",
            json!({"rope_parameters": "absent", "rope_theta": 500, "rope_scaling": null, "partial_rotary_factor": 0.5,
                   "layer_types": "absent", "full_attention_interval": 4}),
        ),
        ("gemma4_moe", json!({"text_config": gemma})),
    ] {
        assert_same(edited(case, changes).path(), &tiny(case));
    }
}

#[test]
fn layers_that_only_draft_are_left_out() {
    let changes = json!({"num_hidden_layers": 2, "num_nextn_predict_layers": 1});
    assert_eq!(
        open(edited("glm4_moe", changes).path())
            .unwrap()
            .layer_count(),
        2
    );
}

#[test]
fn the_benchmarks_shapes_have_their_published_sizes() {
    let options = OpenOptions {
        random_weights: true,
        quantize: None,
    };
    // Billions of weights, without layers that draft and without encoders.
    for (name, expected) in [
        ("glm-4.7-flash", 29.9),
        ("gemma-4-26b-a4b", 25.2),
        ("deepseek-v3", 671.0),
        ("qwen3.5-35b-a3b", 34.66),
        ("glm-5.3", 744.0),
        ("deepseek-v4-flash", 284.0),
    ] {
        let folder = crate::checkpoint::tests::fixtures()
            .join("../../benches/configs")
            .join(name);
        let model = Model::open(&folder, &options).unwrap();
        let all: usize = linears(&model)
            .iter()
            .map(|it| it.weight.shape().values())
            .sum();
        let tied = usize::from(model.family() == "gemma4") * model.head.shape().values();
        let found = (all - tied) as f64 / 1e9;
        assert!((found / expected - 1.0).abs() < 0.005, "{name}: {found}");
    }
}

#[test]
fn windows_follow_the_settings() {
    let windows = |case, changes| {
        attention(case, changes)
            .iter()
            .map(|a| a.window)
            .collect::<Vec<_>>()
    };
    assert_eq!(windows("gpt_oss", json!({})), [Some(8), None]);
    assert_eq!(
        windows("mixtral", json!({"sliding_window": 5})),
        [Some(5); 2]
    );
    let later = json!({"use_sliding_window": true, "sliding_window": 5, "max_window_layers": 1,
                       "layer_types": "absent"});
    assert_eq!(windows("qwen3", later), [None, Some(5)]);
}

#[test]
fn rope_scaling_changes_frequencies_and_magnitude() {
    let rope = |scaling| {
        attention("llama", json!({"rope_parameters": scaling}))
            .remove(0)
            .rope
            .unwrap()
    };
    let linear = rope(json!({"rope_type": "linear", "factor": 4, "rope_theta": 256}));
    assert_eq!(
        linear.frequencies,
        [2, 3, 4, 5, 6, 7, 8, 9].map(|power| 0.5f32.powi(power))
    );
    let yarn = |key: &str| rope(json!({"rope_type": "yarn", "factor": 20, key: 2})).magnitude;
    assert_eq!(yarn("attention_factor"), 2.0);
    // `mscale` counts only beside `mscale_all_dim`.
    assert!((yarn("mscale") - 1.299_573).abs() < 1e-6);
}

#[test]
fn settings_that_are_wrong_or_not_implemented_are_named() {
    for (case, changes, words) in [
        (
            "qwen3_next",
            json!({"linear_num_key_heads": 4}),
            "it must divide the 6 heads",
        ),
        (
            "qwen3_next",
            json!({"linear_key_head_dim": 512}),
            "multiples of 4 up to 256",
        ),
        (
            "qwen3_next",
            json!({"layer_types": ["linear_attention"]}),
            "there are 4 layers",
        ),
        (
            "qwen3_next",
            json!({"layer_types": ["mamba"]}),
            "only linear_attention and full_attention",
        ),
        (
            "llama",
            json!({"model_type": "bert"}),
            "model_type is \"bert\", but Partita supports",
        ),
        (
            "llama",
            json!({"model_type": "absent"}),
            "model_type is missing",
        ),
        (
            "llama",
            json!({"hidden_act": "gelu"}),
            "hidden_act is \"gelu\"",
        ),
        (
            "llama",
            json!({"rope_scaling": {"type": "dynamic"}}),
            "rope_scaling.type is \"dynamic\"",
        ),
        (
            "llama",
            json!({"rope_scaling": {"type": "linear"}}),
            "rope_scaling.factor is missing",
        ),
        (
            "llama",
            json!({"partial_rotary_factor": 0.5}),
            "partial_rotary_factor is 0.5",
        ),
        (
            "llama",
            json!({"quantization_config": {"quant_method": "awq"}}),
            "is \"awq\"",
        ),
        (
            "llama",
            json!({"num_key_value_heads": 3}),
            "must divide the 4 heads",
        ),
        ("llama", json!({"head_dim": 15}), "even head sizes"),
        (
            "llama",
            json!({"hidden_size": "64"}),
            "hidden_size is \"64\", but it must be a whole",
        ),
        ("llama", json!({"rms_norm_eps": -1}), "rms_norm_eps is -1"),
        (
            "llama",
            json!({"intermediate_size": 97}),
            "has the shape [96, 64]; the settings need [97",
        ),
        (
            "llama",
            json!({"num_hidden_layers": 3}),
            "model.layers.2.input_layernorm.weight is missing",
        ),
        (
            "llama",
            json!({"num_hidden_layers": 1}),
            "it has a tensor model.layers.1.",
        ),
        (
            "llama",
            json!({"mlp_bias": false}),
            "it has a tensor model.layers.0.mlp.down_proj.bias",
        ),
        (
            "arcee",
            json!({"hidden_act": "silu"}),
            "hidden_act is \"silu\"",
        ),
        (
            "granitemoe",
            json!({"tie_word_embeddings": false}),
            "lm_head.weight is missing",
        ),
        ("mixtral", json!({"num_experts_per_tok": 5}), "from 1 to 4"),
        ("deepseek_v3", json!({"n_group": 3}), "groups must be equal"),
        (
            "deepseek_v3",
            json!({"scoring_func": "softmax"}),
            "scoring_func is \"softmax\"",
        ),
        (
            "glm4_moe",
            json!({"rope_parameters": {"partial_rotary_factor": 0.1}}),
            "rope needs an even part",
        ),
        (
            "gemma4",
            json!({"text_config": {"model_type": "gemma4_text", "num_kv_shared_layers": 1}}),
            "text_config.num_kv_shared_layers is 1",
        ),
        ("olmoe", json!({"clip_qkv": 8}), "clip_qkv is 8"),
        ("olmoe", json!({"num_experts": 0}), "num_experts is 0"),
        (
            "qwen3",
            json!({"layer_types": ["full_attention"]}),
            "there are 2 layers",
        ),
        (
            "gpt_oss_mxfp4",
            json!({"quantization_config": {"quant_method": "awq"}}),
            "is \"awq\"",
        ),
        (
            "nemotron_h",
            json!({"mamba_hidden_act": "relu"}),
            "mamba_hidden_act is \"relu\"",
        ),
        (
            "nemotron_h",
            json!({"mlp_hidden_act": "silu"}),
            "mlp_hidden_act is \"silu\"",
        ),
        ("nemotron_h_moe", json!({"n_group": 5}), "n_group is 5"),
        (
            "nemotron_h_moe",
            json!({"moe_latent_size": 32}),
            "moe_latent_size is 32",
        ),
    ] {
        assert_refused(edited(case, changes).path(), words);
    }
}

#[test]
fn absurd_sizes_are_refused_with_random_weights_too() {
    for (changes, words) in [
        (
            json!({"num_hidden_layers": 1_000_000_000}),
            "from 1 to 1024",
        ),
        (
            json!({"vocab_size": 1u64 << 40}),
            "vocab_size is 1099511627776",
        ),
        (
            json!({"hidden_size": 1 << 20, "vocab_size": 1 << 20, "head_dim": 2}),
            "too large",
        ),
        (
            json!({"num_hidden_layers": 1024, "num_local_experts": 4096}),
            "all layers together",
        ),
    ] {
        let message = random("granitemoe", changes, None).unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn random_weights_have_the_shapes_and_formats_of_real_ones() {
    let shapes = |model: &Model| {
        let shape =
            |linear: &crate::Linear| (format!("{:?}", linear.weight), linear.bias.is_some());
        linears(model).iter().map(shape).collect::<Vec<_>>()
    };
    for case in cases_with("config.json") {
        for quantize in [None, Some(Format::Q4_K)] {
            let real = Model::open(
                &tiny(&case),
                &OpenOptions {
                    quantize,
                    ..Default::default()
                },
            );
            let made_up = random(&case, json!({}), quantize).unwrap();
            assert_eq!(shapes(&made_up), shapes(&real.unwrap()), "{case}");
            let all = values(&made_up);
            // Gemma's last layer takes its keys as values.
            let repeats = (1..all.len()).filter(|&i| all[..i].contains(&all[i]));
            assert_eq!(
                repeats.count(),
                usize::from(case.starts_with("gemma4")),
                "{case}"
            );
        }
    }
}

#[test]
fn rows_that_a_block_does_not_divide_take_the_next_format() {
    use Format::{BF16, Q4_0, Q4_K, Q6_K, Q8_0};
    for (width, asked, down) in [
        (512, Q4_K, Q4_K),
        (96, Q4_K, Q4_0),
        (96, Q6_K, Q8_0),
        (100, Q4_K, BF16),
    ] {
        let sizes = json!({"hidden_size": 256, "intermediate_size": width});
        let model = random("mixtral", sizes, Some(asked)).unwrap();
        let block = model.feed_forward_blocks().next().unwrap();
        let expert = &block.experts.experts()[0];
        assert_eq!(
            [expert.up.weight.format(), expert.down.weight.format()],
            [asked, down]
        );
        assert_eq!(block.router.as_ref().unwrap().scores.weight.format(), BF16);
    }
}

#[test]
fn quantised_weights_stay_close() {
    let options = |format| OpenOptions {
        quantize: Some(format),
        ..Default::default()
    };
    for path in [
        tiny("gpt_oss"),
        tiny("gpt_oss_mxfp4"),
        tiny("llama").join("model.gguf"),
    ] {
        let quantised = Model::open(&path, &options(Format::Q8_0)).unwrap();
        assert_eq!(quantised.head.format(), Format::Q8_0);
        for (found, exact) in values(&quantised)
            .into_iter()
            .zip(values(&open(&path).unwrap()))
        {
            let step = exact.0.iter().fold(0f32, |peak, x| peak.max(x.abs())) / 127.0;
            assert!(
                found
                    .0
                    .iter()
                    .zip(&exact.0)
                    .all(|(a, b)| (a - b).abs() < 0.6 * step)
            );
        }
    }
    let error = Model::open(&tiny("llama"), &options(Format::Q5_K)).unwrap_err();
    assert!(error.to_string().contains("cannot quantise to Q5_K"));
}
