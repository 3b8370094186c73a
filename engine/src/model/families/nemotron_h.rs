//! Nemotron-H: each layer is one block, of Mamba-2, attention without rope, or ReLU squared.

use super::Family;
use crate::{
    checkpoint::{Loader, Settings},
    error::Result,
    grouped::Expert,
    limits::MAX_LAYERS,
    model::{Block, Mixer, Model, Router, parts::*},
};

pub(super) const FAMILY: Family = Family {
    name: "nemotron_h",
    gguf: &["nemotron_h", "nemotron_h_moe"],
    defaults: [
        r#""vocab_size": 131072, "hidden_size": 4096, "intermediate_size": 21504,
           "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
           "max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "eos_token_id": 2,
           "hybrid_override_pattern": "ME*-", "ssm_state_size": 128, "mamba_num_heads": 128,
           "mamba_head_dim": 64, "n_groups": 8, "conv_kernel": 4, "use_conv_bias": true,
           "num_local_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 7688,
           "moe_shared_expert_intermediate_size": 7688"#,
        r#""expert_weights_norm": false"#,
    ],
    build,
};

enum Layer {
    Mamba,
    /// With its KV heads, where each layer has its own.
    Attention(Option<usize>),
    /// With its width.
    Dense(usize),
    Routed,
}

fn build(parts: &Parts) -> Result<Model> {
    let settings = parts.settings;
    let layers = if settings.is_gguf() {
        gguf_layers(parts)?
    } else {
        listed_layers(settings)?
    };
    parts.root.at(["mtp"; 2]).skip();
    let relu2 = FeedForwardParts::relu2(parts)?;
    let biased = settings.flag(["mlp_bias", ""])?;
    let is_renamed = parts.root.at(["model.norm_f", ""]).weight().exists();
    let body = if is_renamed { "model" } else { "backbone" };
    let names = Names {
        body,
        embedding: "embeddings",
        final_norm: "norm_f",
        ..Names::USUAL
    };
    parts.model(&names, layers.len(), |index, layer| {
        let norm = parts.norm(layer.at(["norm", "attn_norm"]), parts.hidden)?;
        let mixer = layer.at(["mixer", ""]);
        let (router, experts) = match layers[index] {
            Layer::Mamba => {
                return Ok(vec![Block::Mixer(Mixer::Mamba(mamba(
                    parts, norm, &mixer,
                )?))]);
            }
            Layer::Attention(kv_heads) => {
                let attention = AttentionParts::without_rope(parts, kv_heads)?;
                let attention = attention.load_at(norm, &mixer)?;
                return Ok(vec![Block::Mixer(Mixer::Attention(attention))]);
            }
            Layer::Dense(width) => (
                None,
                vec![relu2.expert(&mixer, PROJECTIONS, width, biased)?],
            ),
            Layer::Routed => routed(settings, &relu2, &mixer, biased)?,
        };
        Ok(vec![Block::FeedForward(feed_forward(
            norm,
            router,
            relu2.activation,
            experts,
        )?)])
    })
}

fn routed(
    settings: &Settings,
    relu2: &FeedForwardParts,
    mixer: &Loader,
    biased: bool,
) -> Result<(Option<Router>, Vec<Expert>)> {
    settings.expect_neutral(["moe_latent_size", "moe_latent_size"], ())?;
    let scoring = relu2.sigmoid(mixer, "gate.e_score_correction_bias")?;
    let router = Router {
        shared: 1,
        ..relu2.router(mixer, "gate", false, scoring)?
    };
    let width = settings.size(EXPERT_WIDTH)?;
    let mut experts = relu2.experts(mixer, PROJECTIONS, width)?;
    let width = [
        "moe_shared_expert_intermediate_size",
        "expert_shared_feed_forward_length",
    ];
    let shared = mixer.at(["shared_experts", ""]);
    experts.push(relu2.expert(&shared, SHARED_PROJECTIONS, settings.size(width)?, biased)?);
    Ok((Some(router), experts))
}

/// `config.json` has a list of words, or in the older spelling a letter for each layer.
fn listed_layers(settings: &Settings) -> Result<Vec<Layer>> {
    let (list, pattern) = (["layer_types", ""], ["hybrid_override_pattern", ""]);
    let (name, kinds): (_, Vec<String>) = match settings.get(list)? {
        Some(kinds) => (list, kinds),
        None => (
            pattern,
            settings
                .require::<String>(pattern)?
                .chars()
                .map(Into::into)
                .collect(),
        ),
    };
    if !(1..=MAX_LAYERS).contains(&kinds.len()) {
        return Err(settings.invalid(name, format!("a model has 1 to {MAX_LAYERS} layers")));
    }
    let layer = |kind: &String| match kind.as_str() {
        "M" | "mamba" | "linear_attention" => Ok(Layer::Mamba),
        "*" | "attention" | "full_attention" => Ok(Layer::Attention(None)),
        "-" | "mlp" => settings.size(WIDTH).map(Layer::Dense),
        "E" | "moe" => Ok(Layer::Routed),
        _ => Err(settings.unsupported(name, "Mamba, attention, MLP and MoE layers")),
    };
    kinds.iter().map(layer).collect()
}

/// GGUF gives each layer KV heads and a width, which are zero where it has none.
fn gguf_layers(parts: &Parts) -> Result<Vec<Layer>> {
    let (settings, count) = (parts.settings, parts.stored_layers()?);
    let each = |name| match settings.one_or_many::<u32>(name)? {
        sizes if sizes.len() == count => Ok(sizes.into_iter().map(|size| size as usize)),
        _ => Err(settings.invalid(name, format!("there are {count} layers"))),
    };
    let is_routed = settings.get(EXPERTS)? > Some(0);
    let layer = |sizes| match sizes {
        (0, 0) => Layer::Mamba,
        (kv_heads, 0) => Layer::Attention(Some(kv_heads)),
        _ if is_routed => Layer::Routed,
        (_, width) => Layer::Dense(width),
    };
    let sizes = each(["", "attention.head_count_kv"])?.zip(each(WIDTH)?);
    Ok(sizes.take(parts.layers()?).map(layer).collect())
}
