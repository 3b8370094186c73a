//! Gemma 4: a norm after every block, two kinds of attention layer, and in some models experts
//! beside the dense block.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::Family;
use crate::{
    checkpoint::{Loader, Name, Settings},
    error::Result,
    model::{Attention, Block, Branch, FeedForward, Mixer, Model, OutputNorm, Scoring, parts::*},
    weights::Format,
};

pub(super) const FAMILY: Family = Family {
    name: "gemma4",
    gguf: &["gemma4"],
    defaults: [
        r#""vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216,
           "num_hidden_layers": 30, "num_attention_heads": 8, "num_key_value_heads": 4,
           "head_dim": 256, "global_head_dim": 512, "hidden_act": "gelu_pytorch_tanh",
           "max_position_embeddings": 131072, "rms_norm_eps": 1e-6, "eos_token_id": 1,
           "tie_word_embeddings": true, "sliding_window": 512, "rope_parameters": {
           "sliding_attention": {"rope_theta": 10000}, "full_attention": {
           "rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1000000}}"#,
        r#""hidden_activation": "gelu_pytorch_tanh", "rope.freq_base_swa": 10000"#,
    ],
    build,
};

const LOGIT_CAP: Name = ["final_logit_softcapping"; 2];
const PER_LAYER: Name = ["per_layer_config", ""];

/// The heads of one layer, as transformers 5 lists them where they are not the usual ones.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Heads {
    head_dim: Option<usize>,
    num_key_value_heads: Option<usize>,
}

fn build(parts: &Parts) -> Result<Model> {
    let settings = parts.settings;
    // The E2B and E4B models have both.
    settings.expect_neutral(
        [
            "hidden_size_per_layer_input",
            "embedding_length_per_layer_input",
        ],
        0,
    )?;
    settings.expect_neutral(["num_kv_shared_layers", "attention.shared_kv_layers"], 0)?;
    settings.expect_neutral(["use_bidirectional_attention", ""], "vision")?;
    let windows = windows(parts)?;
    let mut feed_forward = FeedForwardParts::gated(parts)?;
    feed_forward.norm = ["pre_feedforward_layernorm", "ffn_norm"];
    let is_routed =
        settings.flag(["enable_moe_block", ""])? || settings.get(["", EXPERTS[1]])? > Some(0);

    let model = parts.model(&Names::USUAL, windows.len(), |index, layer| {
        let norm = |name| parts.norm(layer.at(name), parts.hidden);
        let after = |norm, branch, rescale| {
            Block::OutputNorm(OutputNorm {
                norm,
                branch,
                rescale,
            })
        };
        let mut blocks = vec![
            Block::Mixer(Mixer::Attention(attention(
                parts,
                layer,
                index,
                windows[index],
            )?)),
            after(
                norm(["post_attention_layernorm", "post_attention_norm"])?,
                Branch::Only,
                1.0,
            ),
            Block::FeedForward(feed_forward.dense(layer)?),
        ];
        let last = norm(["post_feedforward_layernorm", "post_ffw_norm"])?;
        let rescale = layer
            .at(["layer_scalar", "layer_output_scale.weight"])
            .values(&[1], 1.0)?[0];
        if is_routed {
            blocks.extend([
                after(
                    norm(["post_feedforward_layernorm_1", "post_ffw_norm_1"])?,
                    Branch::First,
                    1.0,
                ),
                Block::FeedForward(routed(parts, layer)?),
                after(
                    norm(["post_feedforward_layernorm_2", "post_ffw_norm_2"])?,
                    Branch::Second(last),
                    rescale,
                ),
            ]);
        } else {
            blocks.push(after(last, Branch::Only, rescale));
        }
        Ok(blocks)
    })?;
    let has_cap = settings
        .get::<f64>(LOGIT_CAP)?
        .is_some_and(|cap| cap != 0.0);
    Ok(Model {
        embedding_scale: (parts.hidden as f32).sqrt(),
        logit_cap: has_cap
            .then(|| settings.positive(LOGIT_CAP))
            .transpose()?
            .map(|cap| cap as f32),
        ..model
    })
}

/// Each layer's window. Five layers in six slide unless they are listed, and never the last.
fn windows(parts: &Parts) -> Result<Vec<Option<usize>>> {
    let (pattern, layers) = (["", "attention.sliding_window_pattern"], parts.layers()?);
    let listed: Vec<bool> = parts.settings.one_or_many(pattern)?;
    let slides = |index: usize| listed.get(index).copied().unwrap_or(index % 6 != 5);
    let mut windows = parts.windows(slides)?;
    windows[layers - 1] = None;
    Ok(windows)
}

fn attention(
    parts: &Parts,
    layer: &Loader,
    index: usize,
    window: Option<usize>,
) -> Result<Attention> {
    let (settings, slides) = (parts.settings, window.is_some());
    let keys_as_values = settings.container.pick([
        !slides && settings.flag(["attention_k_eq_v", ""])?,
        !layer.at(["", "attn_v"]).weight().exists(),
    ]);
    let own = own_heads(settings, index, slides, keys_as_values)?;
    let kv_heads = own
        .num_key_value_heads
        .map_or_else(|| settings.size(KV_HEADS), Ok)?;
    let usual_size = ["head_dim", "attention.key_length_swa"];
    let head_size = own.head_dim.map_or_else(|| settings.size(usual_size), Ok)?;
    let mut sized = AttentionParts::sized(parts, kv_heads, head_size)?;
    sized.keys_as_values = keys_as_values;
    let block = sized.load_normalized(layer, true)?;
    Ok(Attention {
        scale: 1.0,
        value_norm: Some(block.norm.epsilon),
        rope: Some(rope_of_layer(parts, slides, head_size)?),
        window,
        ..block
    })
}

fn own_heads(
    settings: &Settings,
    index: usize,
    slides: bool,
    keys_as_values: bool,
) -> Result<Heads> {
    if let Some(listed) = settings.get::<BTreeMap<String, Heads>>(PER_LAYER)? {
        let own = listed.into_iter().find(|(key, _)| key.parse() == Ok(index));
        return Ok(own.map(|(_, heads)| heads).unwrap_or_default());
    }
    let size = ["global_head_dim", "attention.key_length"];
    let each: Vec<usize> = settings.one_or_many(["", KV_HEADS[1]])?;
    let global = settings.get(["num_global_key_value_heads", ""])?;
    Ok(Heads {
        head_dim: (!slides).then(|| settings.size(size)).transpose()?,
        num_key_value_heads: each
            .get(index)
            .copied()
            .or(global.filter(|_| keys_as_values)),
    })
}

fn routed(parts: &Parts, layer: &Loader) -> Result<FeedForward> {
    let mut routed = FeedForwardParts::gated(parts)?;
    routed.norm = ["pre_feedforward_layernorm_2", "pre_ffw_norm_2"];
    let experts = routed.experts(layer, PROJECTIONS, parts.settings.size(EXPERT_WIDTH)?)?;
    let mut router = routed.router(layer, "router.proj", false, Scoring::Softmax)?;
    // With NVFP4 these are the matrices' own scales.
    if experts[0].down.weight.format() != Format::NVFP4_SCALED {
        let scales = layer.at(["router.per_expert_scale", "ffn_down_exps.scale"]);
        router.expert_scales = Some(scales.values(&[experts.len()], 1.0)?);
    }
    let root = (parts.hidden as f32).sqrt();
    let gain = layer
        .at(["router.scale", "ffn_gate_inp.scale"])
        .values(&[parts.hidden], root)?;
    router.norm = Some(parts.norm_with(gain.into_iter().map(|it| it / root).collect()));
    routed.block(layer, Some(router), experts)
}
