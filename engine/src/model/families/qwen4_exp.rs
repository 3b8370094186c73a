//! Qwen3.8-Flash-Next: Qwen3.5 MoE with sparse attention, an n-gram embedding, and low-rank
//! hyper-connections in place of the blocks' norms.

use super::{
    Family,
    qwen3_next::{gated_shared_experts, recurrent_layers},
};
use crate::{
    checkpoint::Name,
    error::Result,
    model::{Block, DeltaRule, Mixer, Model, mixers::MAX_RATIO, parts::*},
};

pub(super) const FAMILY: Family = Family {
    name: "qwen4_exp",
    gguf: &["qwen4exp"],
    defaults: [
        r#""vocab_size": 248320, "hidden_size": 2048, "num_hidden_layers": 40,
           "num_key_value_heads": 2, "moe_intermediate_size": 512, "num_local_experts": 512,
           "shared_expert_intermediate_size": 512, "num_experts_per_tok": 10,
           "num_attention_heads": 16, "head_dim": 256, "max_position_embeddings": 32768,
           "rms_norm_eps": 1e-6, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
           "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
           "hc_count": 4, "hc_lowrank": 320, "ple_conv_kernel_size": 4, "ngram_size": 3,
           "heads_per_ngram": 8, "ngram_vocab_size_base": 20000000"#,
        "",
    ],
    build,
};

const GATE: Name = ["output_gate_type", ""];
const RATIOS: Name = ["indexer_compress_ratio", "attention.compress_ratios"];

fn build(parts: &Parts) -> Result<Model> {
    let settings = parts.settings;
    let parts = &parts.with_centred_gains().without_block_norms();
    let attention = AttentionParts::with_partial_rope(parts)?.with_gate();
    let (indexer, ratio) = (IndexerParts::new(parts)?, tokens_in_a_block(parts)?);
    let delta_rule = DeltaParts::new(parts, DeltaLayout::Qwen35)?;
    let ngrams = NgramParts::new(parts)?;
    let (feed_forward, connections) = (FeedForwardParts::gated(parts)?, LowRankParts::new(parts)?);
    let sigmoid_gate = match settings.get::<String>(GATE)?.as_deref() {
        None => settings.is_gguf(),
        Some(gate @ ("sigmoid" | "silu")) => gate == "sigmoid",
        Some(_) => return Err(settings.unsupported(GATE, "sigmoid and silu")),
    };
    let is_recurrent = recurrent_layers(parts)?;
    // These layers only draft further tokens.
    parts.root.at(["mtp", ""]).skip();
    let mut ngram_table = None;
    let model = parts.model(&Names::USUAL, parts.layers()?, |index, layer| {
        let mut blocks = Vec::new();
        if let Some(ngrams) = ngrams.as_ref().filter(|it| it.layer == index) {
            ngram_table = Some(ngrams.table(layer)?);
            blocks.push(Block::Mixer(Mixer::Ngrams(
                ngrams.load(layer, connections.streams)?,
            )));
        }
        blocks.push(connections.load(layer, ["attn_hyper_connection", "hc_attn"], true)?);
        blocks.extend(match is_recurrent[index] {
            true => vec![Block::Mixer(Mixer::DeltaRule(DeltaRule {
                sigmoid_gate,
                ..delta_rule.load(layer)?
            }))],
            false => indexer.before_plain(layer, attention.load_normalized(layer, true)?, ratio)?,
        });
        blocks.push(connections.load(layer, ["mlp_hyper_connection", "hc_ffn"], true)?);
        blocks.push(Block::FeedForward(gated_shared_experts(
            parts,
            &feed_forward,
            layer,
        )?));
        Ok(blocks)
    })?;
    let body = parts.body(&Names::USUAL);
    let last = connections.load(&body, ["hyper_connection_mixer", "output_hc"], false)?;
    Ok(Model {
        ngram_table,
        ..model.ending_with(last)
    })
}

/// GGUF has it for each layer, with 0 for those that have no attention.
fn tokens_in_a_block(parts: &Parts) -> Result<usize> {
    let mut ratios: Vec<usize> = parts.settings.one_or_many(RATIOS)?;
    ratios.retain(|&ratio| ratio > 0);
    ratios.dedup();
    match ratios[..] {
        [ratio @ ..=MAX_RATIO] => Ok(ratio),
        _ => Err((parts.settings).unsupported(RATIOS, format!("one ratio from 1 to {MAX_RATIO}"))),
    }
}
