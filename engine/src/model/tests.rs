//! Opening whole checkpoints. The conformance tests check what they compute.

use std::path::{Path, PathBuf};

use super::*;

fn tiny() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/tiny")
}

/// The values of every matrix and its bias.
fn weights(model: &Model) -> Vec<(Vec<f32>, Option<Vec<f32>>)> {
    let trunk = model.blocks.iter().flat_map(Block::trunk_linears);
    let experts = model.layers().flat_map(|(layer, _)| layer.experts()).flat_map(|e| e.linears());
    let tables = [&model.embedding, &model.head].map(|matrix| matrix.clone().into());
    let linears = trunk.chain(experts).chain(&tables);
    linears.map(|linear| (linear.weight.to_values().unwrap(), linear.bias.clone())).collect()
}

#[test]
fn gguf_has_the_same_weights_as_safetensors() {
    let folders = tiny().read_dir().unwrap().map(|entry| entry.unwrap().path());
    for folder in folders.filter(|folder| folder.join("model.gguf").exists()) {
        let open = |path: &Path| Model::open(path, &OpenOptions::default()).unwrap();
        let (original, converted) = (open(&folder), open(&folder.join("model.gguf")));
        assert_eq!(original.family(), converted.family());
        assert!(weights(&original) == weights(&converted), "{folder:?}");
    }
}
