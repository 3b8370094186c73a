//! gpt-oss: attention sinks, a window in every other layer, and clamped, biased experts.

use super::Family;
use crate::{
    checkpoint::Loader,
    error::Result,
    grouped::{Activation, Expert, Gate, GatedProduct},
    model::{Attention, Model, Scoring, parts::*},
    weights::Linear,
};

pub(super) const FAMILY: Family = Family {
    name: "gpt_oss",
    gguf: &["gpt-oss"],
    defaults: [
        r#""vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880,
           "num_hidden_layers": 36, "num_attention_heads": 64, "num_key_value_heads": 8,
           "head_dim": 64, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
           "sliding_window": 128, "attention_bias": true, "num_local_experts": 128,
           "num_experts_per_tok": 4, "rope_theta": 150000,
           "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false,
           "original_max_position_embeddings": 4096}"#,
        r#""rope.scaling.yarn_truncate": false"#,
    ],
    build,
};

fn build(parts: &Parts) -> Result<Model> {
    let settings = parts.settings;
    let attention = AttentionParts::new(parts)?;
    let windows = parts.windows(|index| index.is_multiple_of(2))?;
    let activation = Activation::GatedProduct(GatedProduct {
        gate: Gate::Swish {
            alpha: settings.positive_or(["swiglu_alpha", ""], 1.702)? as f32,
        },
        limit: Some(settings.positive_or(["swiglu_limit", ""], 7.0)? as f32),
        offset: 1.0,
    });
    let routed = FeedForwardParts::new(parts, activation);
    let width = settings.size(["intermediate_size", "expert_feed_forward_length"])?;
    parts.transformer(|index, layer| {
        let attention = attention.load(layer)?;
        let sinks = layer
            .at(["self_attn.sinks", "attn_sinks.weight"])
            .values(&[attention.heads], 0.0)?;
        let norm = layer.at(["post_attention_layernorm", "post_attention_norm"]);
        let norm = parts.norm(norm, parts.hidden)?;
        let router = routed.router(layer, "mlp.router", true, Scoring::Softmax)?;
        let experts = match settings.is_gguf() {
            true => routed.gguf_experts(layer, width)?,
            false => interleaved(
                parts,
                &layer.at(["mlp.experts", ""]),
                routed.count()?,
                width,
            )?,
        };
        Ok((
            Attention {
                window: windows[index],
                sinks: Some(sinks),
                ..attention
            },
            feed_forward(norm, Some(router), activation, experts)?,
        ))
    })
}

/// transformers alternates gate and up rows, and stores its stacks as MXFP4 or else transposed.
fn interleaved(parts: &Parts, place: &Loader, count: usize, width: usize) -> Result<Vec<Expert>> {
    let quantization = parts.settings.section(["quantization_config", ""])?;
    quantization.expect_neutral(["quant_method", ""], "mxfp4")?;
    let stack = |name: &str, rows, columns| -> Result<Vec<Linear>> {
        let (weights, shape) = (place.at([name, ""]), [count, rows, columns]);
        let is_float = quantization.is_empty() || weights.exists();
        let weights = if is_float {
            weights.transposed(shape)?
        } else {
            weights.mxfp4(shape)?
        };
        let biases = place
            .at([&format!("{name}_bias"), ""])
            .values(&[count, rows], 0.0)?;
        let pairs = weights.into_iter().zip(biases.chunks(rows));
        Ok(pairs
            .map(|(weight, bias)| Linear {
                weight,
                bias: Some(bias.into()),
            })
            .collect())
    };
    let inputs = stack("gate_up_proj", 2 * width, parts.hidden)?;
    let expert = |(input, down): (Linear, Linear)| Expert {
        gate: Some(input.clone().pick_rows(width, |row| 2 * row)),
        up: input.pick_rows(width, |row| 2 * row + 1),
        down,
    };
    Ok(inputs
        .into_iter()
        .zip(stack("down_proj", parts.hidden, width)?)
        .map(expert)
        .collect())
}
