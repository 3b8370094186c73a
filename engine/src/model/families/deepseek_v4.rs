//! DeepSeek-V4: compressed attention, Sinkhorn hyper-connections, and clamped experts, which the
//! first layers choose by token id.

use super::Family;
use crate::{
    checkpoint::{Loader, Name},
    error::Result,
    grouped::Expert,
    model::{Block, FeedForward, Model, Router, Scoring, parts::*},
};

pub(super) const FAMILY: Family = Family {
    name: "deepseek_v4",
    gguf: &["deepseek4"],
    defaults: [
        r#""vocab_size": 129280, "hidden_size": 4096, "moe_intermediate_size": 2048,
           "num_hidden_layers": 43, "num_attention_heads": 64, "head_dim": 512, "q_lora_rank": 1024,
           "qk_rope_head_dim": 64, "num_experts_per_tok": 6, "num_local_experts": 256,
           "routed_scaling_factor": 1.5, "max_position_embeddings": 1048576, "num_hash_layers": 3,
           "compress_rope_theta": 160000.0, "hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6,
           "swiglu_limit": 10.0, "sliding_window": 128, "o_groups": 8, "o_lora_rank": 1024,
           "index_n_heads": 64, "index_head_dim": 128, "index_topk": 512, "rms_norm_eps": 1e-6,
           "eos_token_id": 1"#,
        "",
    ],
    build,
};

const PUBLISHED: Names = Names {
    body: "",
    embedding: "embed",
    head: "head",
    ..Names::USUAL
};
const SAVED_BY_TRANSFORMERS: Names = Names {
    head: "head",
    ..Names::USUAL
};
const MATRICES: [Name; 3] = [
    ["w1", SHARED_PROJECTIONS[0][1]],
    ["w3", SHARED_PROJECTIONS[1][1]],
    ["w2", SHARED_PROJECTIONS[2][1]],
];
const KINDS: Name = ["mlp_layer_types", ""];
const EXPERT_TYPE: Name = ["expert_dtype", ""];

fn build(parts: &Parts) -> Result<Model> {
    let settings = parts.settings;
    settings.expect_neutral(["scoring_func", ""], "sqrtsoftplus")?;
    settings.expect_neutral(["norm_topk_prob", "expert_weights_norm"], true)?;
    settings.expect_neutral(["n_shared_experts", "expert_shared_count"], 1)?;
    settings.expect_neutral(["mlp_bias", ""], false)?;
    let (attention, connections) = (CompressedParts::new(parts)?, SinkhornParts::new(parts)?);
    let mut feed_forward = FeedForwardParts::clamped(parts)?;
    feed_forward.norm = ["ffn_norm"; 2];
    let (names, last) = match parts.root.at(["model.embed_tokens", ""]).weight().exists() {
        true => (SAVED_BY_TRANSFORMERS, "hc_head.hc"),
        false => (PUBLISHED, "hc_head"),
    };
    // These layers only draft further tokens.
    parts.root.at(["mtp", ""]).skip();
    let model = parts.model(&names, parts.layers()?, |index, layer| {
        let mixers = attention.load(index, layer)?;
        let experts = experts(parts, &feed_forward, index, layer)?;
        connections.around(layer, mixers, Block::FeedForward(experts))
    })?;
    Ok(model.ending_with(connections.last(&parts.body(&names), [last, "output_hc"])?))
}

fn experts(
    parts: &Parts,
    feed_forward: &FeedForwardParts,
    index: usize,
    layer: &Loader,
) -> Result<FeedForward> {
    let (settings, place) = (parts.settings, layer.at(["ffn", ""]));
    let (width, count) = (settings.size(EXPERT_WIDTH)?, feed_forward.count()?);
    let quantization = settings.section(["quantization_config"; 2])?;
    let stored_as: Option<String> = settings
        .get(EXPERT_TYPE)?
        .or(quantization.get(EXPERT_TYPE)?);
    let mut experts = if stored_as.as_deref() == Some("fp4") {
        let expert = |index| mxfp4_expert(&place.at(["experts", ""]).index(index), parts, width);
        (0..count).map(expert).collect::<Result<_>>()?
    } else {
        feed_forward.experts(&place, MATRICES, width)?
    };
    let shared = place.at(["shared_experts", ""]);
    experts.push(feed_forward.expert(&shared, MATRICES, width, false)?);
    let router = Router {
        shared: 1,
        ..router(parts, feed_forward, index, &place)?
    };
    feed_forward.block(layer, Some(router), experts)
}

fn mxfp4_expert(place: &Loader, parts: &Parts, width: usize) -> Result<Expert> {
    let [gate, up, down] = MATRICES.map(|name| place.at(name));
    Ok(Expert {
        gate: Some(gate.scaled_mxfp4(width, parts.hidden)?.into()),
        up: up.scaled_mxfp4(width, parts.hidden)?.into(),
        down: down.scaled_mxfp4(parts.hidden, width)?.into(),
    })
}

fn router(
    parts: &Parts,
    feed_forward: &FeedForwardParts,
    index: usize,
    place: &Loader,
) -> Result<Router> {
    let (settings, count) = (parts.settings, feed_forward.count()?);
    let by_token = match settings.one_or_many::<String>(KINDS)?.get(index) {
        None => Some(index) < settings.get(["num_hash_layers", "hash_layer_count"])?,
        Some(kind) if kind == "hash_moe" || kind == "moe" => kind == "hash_moe",
        Some(_) => return Err(settings.unsupported(KINDS, "hash_moe and moe")),
    };
    // A layer that chooses by token id may have a bias, which then changes nothing.
    let bias = place.at(["gate.bias", "exp_probs_b.bias"]);
    let selection_bias = match by_token && !bias.exists() {
        true => vec![0.0; count],
        false => bias.values(&[count], 0.0)?,
    };
    let scoring = Scoring::RootSoftplus { selection_bias };
    let router = feed_forward.router(place, "gate", false, scoring)?;
    if !by_token {
        return Ok(router);
    }
    feed_forward.by_token(
        router,
        &place.at(["gate.tid2eid", "ffn_gate_tid2eid.weight"]),
    )
}
