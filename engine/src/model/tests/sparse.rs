//! The settings and tables of the families with indexers and hyper-connections.

use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde_json::{Value, json};

use crate::{
    checkpoint::tests::{assert_refused, edited, open},
    model::{Block, Mixer},
    weights::e4m3,
    *,
};

fn case(name: &str) -> String {
    format!("../sparse/{name}")
}

/// `changes` for a checkpoint whose settings lie in `text_config`.
fn text_config(name: &str, changes: Value) -> Value {
    let mut text = checkpoint::tests::config(&case(name))["text_config"].clone();
    (text.as_object_mut().unwrap()).extend(changes.as_object().unwrap().clone());
    json!({"text_config": text})
}

#[test]
fn settings_that_are_wrong_or_not_implemented_are_named() {
    let glm = |changes, words| ("glm_moe_dsa", changes, words);
    let flash = |changes, words| ("glm5_next", text_config("glm5_next", changes), words);
    let qwen = |changes, words| ("qwen4_exp", text_config("qwen4_exp", changes), words);
    let deepseek = |changes, words| ("deepseek_v4_published", changes, words);
    for (name, changes, words) in [
        glm(json!({"indexer_types": ["full"]}), "there are 4 layers"),
        glm(
            json!({"indexer_types": vec!["shared"; 4]}),
            "no indexer to share",
        ),
        glm(
            json!({"indexer_types": vec!["half"; 4]}),
            "only full and shared",
        ),
        glm(json!({"index_topk": 1 << 20}), "index_topk is 1048576"),
        glm(
            json!({"indexer_rope_interleave": false}),
            "indexer_rope_interleave",
        ),
        flash(
            json!({"index_topk": 18}),
            "4 tokens of a block must divide it",
        ),
        flash(
            json!({"index_kpool_always_select_tail": false}),
            "select_tail is false",
        ),
        flash(json!({"qk_rope_head_dim": 8}), "qk_rope_head_dim is 8"),
        flash(json!({"hc_mult": 9}), "hc_mult is 9"),
        flash(json!({"swiglu_limit": -1.0}), "one limit above zero"),
        qwen(json!({"ple_layer_ids": [1, 2]}), "one layer with n-grams"),
        qwen(json!({"ple_layer_ids": [0]}), "there are 3 layers"),
        qwen(json!({"indexer_kv_heads": 2}), "indexer_kv_heads is 2"),
        qwen(json!({"indexer_budget": 13}), "indexer_budget is 13"),
        qwen(json!({"output_gate_type": "tanh"}), "only sigmoid and silu"),
        qwen(json!({"eos_token_id": null}), "n-grams need it"),
        deepseek(json!({"compress_ratios": [0, 2, 128]}), "only 0, 4 and 128"),
        deepseek(json!({"compress_ratios": [0]}), "there are 3 layers"),
        deepseek(
            json!({"scoring_func": "softmax"}),
            "scoring_func is \"softmax\"",
        ),
        deepseek(json!({"head_dim": 40}), "multiples of 32"),
        deepseek(json!({"o_groups": 3}), "it must divide the 4 heads"),
    ] {
        assert_refused(edited(&case(name), changes).path(), words);
    }
}

#[test]
fn shared_indexers_may_be_listed_spelled_or_counted() {
    for changes in [
        json!({}),
        json!({"indexer_types": null, "index_topk_pattern": "FSSF"}),
        json!({"indexer_types": null, "index_topk_freq": 3, "index_skip_topk_offset": 1}),
    ] {
        let model = open(edited(&case("glm_moe_dsa"), changes).path()).unwrap();
        let has_own = |layer: &Vec<Block>| matches!(layer[0], Block::Mixer(Mixer::Indexer(_)));
        assert!(
            model
                .blocks
                .iter()
                .map(has_own)
                .eq([true, false, false, true])
        );
        // Three digits for each of the 24 entries.
        let width = |layer| model.backbone(layer, &[1.0], 0).unwrap().input_width();
        assert_eq!([0, 1, 2, 3].map(width), [64, 136, 136, 64]);
    }
}

fn ngrams(model: &Model, earlier: &[u32], tokens: &[u32]) -> Result<Vec<f32>> {
    let span = Span {
        earlier: earlier.to_vec(),
        tokens: tokens.to_vec(),
        start: 5,
        pages: vec![0],
        ..Span::default()
    };
    let rows = model.embed(&Batch { spans: vec![span] })?;
    Ok(rows.values()[4 * model.hidden()..].to_vec())
}

#[test]
fn an_ngram_table_needs_earlier_tokens_and_may_be_fp8() {
    let folder = edited(&case("qwen4_exp"), json!({}));
    let path = folder.path().join("model.safetensors");
    let stored = std::fs::read(&path).unwrap();
    let (codes, scale) = ([0x3a; 1 << 14], 0.25f32.to_le_bytes());
    let mut tensors = SafeTensors::deserialize(&stored).unwrap().tensors();
    let mut scale_name = String::new();
    for (name, view) in &mut tensors {
        if let Some((stem, _)) = name.split_once("shard_") {
            let bytes = &codes[..view.shape().iter().product()];
            *view = TensorView::new(Dtype::F8_E4M3, view.shape().to_vec(), bytes).unwrap();
            scale_name = format!("{stem}weight_scale");
        }
    }
    tensors.push((
        scale_name,
        TensorView::new(Dtype::F32, vec![], &scale).unwrap(),
    ));
    std::fs::write(&path, safetensors::serialize(tensors, None).unwrap()).unwrap();

    let model = open(folder.path()).unwrap();
    assert_eq!(
        ngrams(&model, &[3, 4], &[7]).unwrap(),
        [0.25 * e4m3(0x3a); 64]
    );
    let refusal = ngrams(&model, &[4], &[7]).unwrap_err().to_string();
    assert!(refusal.contains("needs the 2 tokens before"), "{refusal}");
}

#[test]
fn the_published_ngram_table_is_never_loaded() {
    let folder = checkpoint::tests::fixtures().join("../../benches/configs/qwen3.8-flash-next");
    let options = OpenOptions {
        random_weights: true,
        quantize: Some(Format::Q4_K),
    };
    let model = Model::open(&folder, &options).unwrap();
    let table = &model.ngram_table.as_ref().unwrap().parts[0];
    assert_eq!(table.shape().values() / 1_000_000_000, 51);
    assert!(model.backbone_bytes() < 3 << 30);
    assert_eq!(ngrams(&model, &[3, 4], &[7]).unwrap().len(), 2560);
}
