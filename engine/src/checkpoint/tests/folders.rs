//! Folders of safetensors.

use std::{fs, path::Path};

use safetensors::{SafeTensors, tensor::TensorView};
use serde_json::{Map, json};

use super::{assert_refused, assert_same, edited, open, tiny};
use crate::{
    checkpoint::file::{DataFile, StoredRows},
    weights::{Format, Matrix},
};

/// Spreads a folder's tensors over three files and an index.
fn split(folder: &Path) {
    let whole = folder.join("model.safetensors");
    let bytes = fs::read(&whole).unwrap();
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    let mut map = Map::new();
    for (index, part) in tensors.chunks(tensors.len().div_ceil(3)).enumerate() {
        let file = format!("part-{index}.safetensors");
        map.extend(
            part.iter()
                .map(|(name, _)| (name.clone(), file.as_str().into())),
        );
        safetensors::serialize_to_file(part.to_vec(), None, &folder.join(file)).unwrap();
    }
    let index = json!({"weight_map": map}).to_string();
    fs::write(folder.join("model.safetensors.index.json"), index).unwrap();
    fs::remove_file(whole).unwrap();
}

#[test]
fn many_files_are_one_checkpoint() {
    let folder = edited("qwen3_moe", json!({}));
    let path = folder.path();
    split(path);
    assert_same(path, &tiny("qwen3_moe"));
    assert_same(&path.join("part-1.safetensors"), &tiny("qwen3_moe"));

    fs::copy(
        path.join("part-0.safetensors"),
        path.join("part-1.safetensors"),
    )
    .unwrap();
    assert_refused(path, "two tensors named");
    fs::remove_file(path.join("part-1.safetensors")).unwrap();
    assert_refused(path, "part-1.safetensors");
    let index = json!({"weight_map": {"x": "../model.safetensors"}}).to_string();
    fs::write(path.join("model.safetensors.index.json"), index).unwrap();
    assert_refused(path, "not the name of a file beside it");
}

#[test]
fn tensors_may_have_the_names_of_transformers_5() {
    let granite = [
        ("input_linear.weight", "experts.gate_up_proj"),
        ("output_linear.weight", "experts.down_proj"),
        ("router.layer", "router"),
    ];
    for (case, renames) in [
        ("granitemoe", &granite[..]),
        ("mixtral", &[("block_sparse_moe", "mlp")]),
        ("nemotron_h", &[("backbone", "model")]),
    ] {
        let folder = edited(case, json!({}));
        let bytes = fs::read(tiny(case).join("model.safetensors")).unwrap();
        let mut tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
        for (name, _) in &mut tensors {
            renames
                .iter()
                .for_each(|(old, new)| *name = name.replace(old, new));
        }
        let path = folder.path().join("model.safetensors");
        safetensors::serialize_to_file(tensors, None, &path).unwrap();
        assert_same(folder.path(), &tiny(case));
    }
}

#[test]
fn config_may_come_from_windows_or_python() {
    let folder = edited(
        "nemotron_h",
        json!({"note": "To Infinity, \"Infinity\" and \\"}),
    );
    let path = folder.path().join("config.json");
    let text = fs::read_to_string(&path)
        .unwrap()
        .replace(r#"{"__float__":"Infinity"}"#, "Infinity");
    assert!(text.contains(",Infinity]"));
    fs::write(
        &path,
        format!("\u{feff}{}\r\n", text.replace(",\"", ",\r\n\"")),
    )
    .unwrap();
    assert_same(folder.path(), &tiny("nemotron_h"));
}

#[test]
fn stop_tokens_come_from_both_files() {
    let folder = edited("llama", json!({"eos_token_id": [2, 7, 5000]}));
    fs::write(
        folder.path().join("generation_config.json"),
        r#"{"eos_token_id": [9, 2]}"#,
    )
    .unwrap();
    assert_eq!(open(folder.path()).unwrap().stop_tokens(), [9, 2, 7]);
}

#[test]
fn missing_and_truncated_files_are_named() {
    let folder = edited("llama", json!({}));
    let path = folder.path();
    let (weights, config) = (path.join("model.safetensors"), path.join("config.json"));
    let bytes = fs::read(&weights).unwrap();
    let opened = open(path).unwrap();
    for length in [bytes.len() - 1, 100, 3, 0] {
        fs::write(&weights, &bytes[..length]).unwrap();
        assert_refused(path, "model.safetensors: the file is truncated");
    }
    assert!(
        opened
            .head
            .read()
            .unwrap_err()
            .to_string()
            .contains("truncated")
    );
    fs::write(&weights, "version 1\noid sha256:0\nsize 1\n").unwrap();
    assert_refused(path, "Git LFS pointer");
    fs::write(&weights, "<!DOCTYPE html>").unwrap();
    assert_refused(path, "not a safetensors file");
    fs::remove_file(&weights).unwrap();
    assert_refused(path, "neither model.safetensors nor");
    fs::write(&config, "{\n\"model_type\": \"llama\",\n}").unwrap();
    assert_refused(
        path,
        "config.json: it is not a JSON object: trailing comma at line 3",
    );
    fs::remove_file(&config).unwrap();
    assert_refused(path, "no config.json");
    assert_refused(&path.join("elsewhere"), "cannot read");
}

#[test]
fn tensors_of_other_types_or_with_broken_values_are_refused() {
    use safetensors::Dtype::{BF16, I16};
    for (dtype, words) in [(I16, "is of type I16"), (BF16, "not finite")] {
        let folder = edited("llama", json!({}));
        let path = folder.path().join("model.safetensors");
        let bytes = fs::read(&path).unwrap();
        let mut tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
        let norm = tensors
            .iter_mut()
            .find(|(name, _)| name == "model.norm.weight")
            .unwrap();
        norm.1 = TensorView::new(dtype, vec![64], &[0xff; 128]).unwrap();
        safetensors::serialize_to_file(tensors, None, &path).unwrap();
        assert_refused(folder.path(), words);
    }
}

#[test]
fn columns_are_read_from_short_and_long_rows() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let bytes = Matrix::random(Format::F32, 1, 210_001, 1, 1.0)
        .unwrap()
        .read()
        .unwrap();
    fs::write(file.path(), &bytes).unwrap();
    for (rows, columns) in [(2100, 100), (70, 3000), (2, 105_000)] {
        let source = StoredRows {
            file: DataFile::open(file.path()).unwrap(),
            offset: 4,
            row_blocks: columns,
            block_values: 1,
            block_bytes: 4,
        };
        let stored = Matrix::from_source(Format::F32, rows, columns, source);
        let held = Matrix::from_bytes(Format::F32, rows, columns, bytes.slice(4..)).unwrap();
        for kept in [0..columns, 0..7, 3..columns - 1, columns - 9..columns, 5..5] {
            let cut = |all: &Matrix| all.slice_rows(1..rows).slice_columns(kept.clone()).read();
            assert!(
                cut(&stored).unwrap() == cut(&held).unwrap(),
                "{kept:?} of {columns}"
            );
        }
    }
}

#[test]
fn a_text_model_is_found_beside_a_vision_tower() {
    let text = crate::checkpoint::json::read(&tiny("mistral/config.json")).unwrap();
    let bytes = fs::read(tiny("mistral/model.safetensors")).unwrap();
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    let renamings: [fn(&str) -> String; 2] = [
        |name| format!("language_model.{name}"),
        |name| name.replace("model.", "model.language_model."),
    ];
    for rename in renamings {
        let folder = tempfile::tempdir().unwrap();
        let config = json!({"model_type": "mistral3", "text_config": text, "vision_config": {}});
        fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        let renamed = tensors.iter().map(|(name, it)| (rename(name), it.clone()));
        let tower = ("vision_tower.norm.weight".to_owned(), tensors[0].1.clone());
        let path = folder.path().join("model.safetensors");
        safetensors::serialize_to_file(renamed.chain([tower]), None, &path).unwrap();
        assert_same(folder.path(), &tiny("mistral"));
    }
}

#[test]
fn fp8_matrices_take_the_scales_of_their_blocks_or_rows() {
    use safetensors::{Dtype, tensor::TensorView};

    use crate::Format;

    let bytes = fs::read(tiny("mistral/model.safetensors")).unwrap();
    let name = "model.layers.0.self_attn.o_proj.weight";
    let (rows, columns) = (64, 128);
    let codes: Vec<u8> = (0..rows * columns)
        .map(|i| (i % 127 + i % 2 * 128) as u8)
        .collect();
    for (suffix, block, format) in [
        ("scale_inv", [48, 128], Format::FP8),
        ("scale", [1, 128], Format::FP8),
        ("scale_inv", [32, 32], Format::BF16),
    ] {
        let grid = vec![usize::div_ceil(rows, block[0]), columns / block[1]];
        let scales: Vec<f32> = (0..grid[0] * grid[1])
            .map(|i| 0.5f32.powi(i as i32 % 9))
            .collect();
        let scale_at = |i: usize| scales[i / columns / block[0] * grid[1] + i % columns / block[1]];
        let expected: Vec<f32> = (0..codes.len())
            .map(|i| crate::weights::e4m3(codes[i]) * scale_at(i))
            .collect();

        let mut tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
        tensors.retain(|tensor| tensor.0 != name);
        let stored = TensorView::new(Dtype::F8_E4M3, vec![rows, columns], &codes).unwrap();
        let scales = TensorView::new(Dtype::F32, grid, bytemuck::cast_slice(&scales)).unwrap();
        tensors.extend([(name.into(), stored), (format!("{name}_{suffix}"), scales)]);
        let quantization = json!({"quant_method": "fp8", "weight_block_size": block});
        let folder = edited("mistral", json!({"quantization_config": quantization}));
        let path = folder.path().join("model.safetensors");
        safetensors::serialize_to_file(tensors, None, &path).unwrap();

        let found = super::linears(&open(folder.path()).unwrap())
            .remove(3)
            .weight;
        assert_eq!(found.format(), format);
        assert!(found.to_values().unwrap() == expected);
        assert!(
            found.slice_rows(47..50).to_values().unwrap() == expected[47 * columns..50 * columns]
        );
    }
}
