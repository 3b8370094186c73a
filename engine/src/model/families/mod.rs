//! One file for each family of models. docs/adding-a-model.md says how to write the next.

mod arcee;
mod deepseek_v3;
mod deepseek_v4;
mod gemma4;
mod glm4_moe;
mod glm4_moe_lite;
mod glm5_next;
mod glm_moe_dsa;
mod gpt_oss;
mod granitemoe;
mod llama;
mod minimax_m2;
mod mistral;
mod mixtral;
mod nemotron_h;
mod olmoe;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_5_moe;
mod qwen3_moe;
mod qwen3_next;
mod qwen4_exp;

use std::path::Path;

use super::{
    Model,
    parts::{INDEXER_KINDS, Parts, TEXT_CONFIG, TIED},
};
use crate::{
    checkpoint::{Checkpoint, Name, OpenOptions, RemoteFiles, Settings},
    error::Result,
};

const FAMILIES: &[Family] = &[
    arcee::FAMILY,
    deepseek_v3::FAMILY,
    deepseek_v4::FAMILY,
    gemma4::FAMILY,
    glm4_moe::FAMILY,
    glm4_moe_lite::FAMILY,
    glm5_next::FAMILY,
    glm_moe_dsa::FAMILY,
    gpt_oss::FAMILY,
    granitemoe::FAMILY,
    llama::FAMILY,
    minimax_m2::FAMILY,
    mistral::FAMILY,
    mixtral::FAMILY,
    nemotron_h::FAMILY,
    olmoe::FAMILY,
    qwen2::FAMILY,
    qwen3::FAMILY,
    qwen3_5::FAMILY,
    qwen3_5_moe::FAMILY,
    qwen3_moe::FAMILY,
    qwen3_next::FAMILY,
    qwen4_exp::FAMILY,
];

/// Other spellings of a setting, each with the one that the code reads.
const ALIASES: &[[&str; 2]] = &[
    ["torch_dtype", "dtype"],
    ["num_experts", "num_local_experts"],
    ["n_routed_experts", "num_local_experts"],
    ["layer_norm_epsilon", "rms_norm_eps"],
    ["top_k_experts", "num_experts_per_tok"],
    ["hidden_activation", "hidden_act"],
    ["mlp_hidden_act", "hidden_act"],
    ["layers_block_type", "layer_types"],
    ["mamba_n_groups", "n_groups"],
    ["mamba_d_conv", "conv_kernel"],
    ["mamba_dt_limit", "time_step_limit"],
    ["mamba_conv_bias", "use_conv_bias"],
    ["indexer_n_heads", "index_n_heads"],
    ["indexer_head_dim", "index_head_dim"],
    ["indexer_budget", "index_topk"],
];

const ARCHITECTURE: Name = ["model_type", "general.architecture"];

pub(super) struct Family {
    /// Its `model_type` in `config.json`.
    name: &'static str,
    /// Its architectures in GGUF.
    gguf: &'static [&'static str],
    /// What transformers and llama.cpp take for absent settings, as the members of JSON objects.
    defaults: [&'static str; 2],
    build: fn(&Parts) -> Result<Model>,
}

pub(super) fn open(
    path: &Path,
    remote: Option<&dyn RemoteFiles>,
    options: &OpenOptions,
) -> Result<Model> {
    let (checkpoint, family) = Checkpoint::open(path, remote, options, recognize)?;
    let mut model = (family.build)(&Parts::new(family.name, &checkpoint)?)?;
    model.sampling = checkpoint.sampling;
    checkpoint.finish()?;
    if model.boundary(0).selection.is_some() {
        let objection = "the first attention layer has no indexer to share";
        return Err((checkpoint.settings).invalid(INDEXER_KINDS, objection));
    }
    Ok(model)
}

/// A model that also takes images or sound keeps its text model's settings in `text_config`.
fn lift_text_model(settings: &mut Settings) -> Result<()> {
    let is_tied = settings.flag(TIED)?;
    settings.lift(TEXT_CONFIG[0]);
    if is_tied {
        settings.set(TIED[0], true);
    }
    Ok(())
}

/// Finds the family that `settings` describe, and completes them with its defaults.
fn recognize(settings: &mut Settings) -> Result<&'static Family> {
    lift_text_model(settings)?;
    let names = |family: &'static Family| {
        settings
            .container
            .pick([std::slice::from_ref(&family.name), family.gguf])
    };
    let name: String = settings.require(ARCHITECTURE)?;
    let name = match name.strip_suffix("_text").unwrap_or(&name) {
        "kimi_k2" => "deepseek_v3",
        "gemma4_unified" => "gemma4",
        name => name,
    };
    let family = match FAMILIES.iter().find(|family| names(family).contains(&name)) {
        // GGUF has no name of its own for Mixtral.
        Some(_) if name == "llama" && settings.get(["", "expert_count"])? > Some(0) => {
            &mixtral::FAMILY
        }
        Some(family) => family,
        None => {
            let supported: Vec<_> = FAMILIES.iter().flat_map(names).copied().collect();
            return Err(settings.unsupported(ARCHITECTURE, supported.join(", ")));
        }
    };
    settings.expect_neutral(["", "general.type"], "model")?;
    settings.expect_neutral(["", "prism.hadamard.version"], ())?;
    let quantization = settings.section(["quantization_config"; 2])?;
    let says = |key, value| Ok(quantization.get::<String>([key, ""])?.as_deref() == Some(value));
    let is_fp8: Result<bool> = says("quant_method", "fp8");
    if !(quantization.is_empty()
        || is_fp8?
        || says("format", "float-quantized")?
        || family.name == "gpt_oss")
    {
        let supported = "safetensors of floats or FP8; use the model's original or a GGUF file";
        return Err(quantization.unsupported(["quant_method"; 2], supported));
    }
    ALIASES
        .iter()
        .for_each(|[other, key]| settings.alias(other, key));
    // A GGUF file with both kinds of norm has an epsilon for each.
    let epsilon = "attention.layer_norm_rms_epsilon";
    if !settings.has(["", epsilon]) {
        settings.alias("attention.layer_norm_epsilon", epsilon);
    }
    settings.add_defaults(family.defaults);
    Ok(family)
}
