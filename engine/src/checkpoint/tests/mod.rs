//! Checkpoints as people have them: rearranged, edited and damaged.

mod damage;
mod folders;
mod gguf_files;

use std::{
    fs,
    path::{Path, PathBuf},
};

use proptest::test_runner::{Config, RngSeed};
use serde_json::Value;
use tempfile::TempDir;

use crate::{Linear, Model, OpenOptions, Result};

pub(crate) fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures")
}

pub(crate) fn tiny(case: &str) -> PathBuf {
    fixtures().join("tiny").join(case)
}

/// The names of the tiny checkpoints that have `file`.
pub(crate) fn cases_with(file: &str) -> Vec<String> {
    let names = tiny("")
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().file_name());
    let mut names: Vec<_> = names.map(|name| name.into_string().unwrap()).collect();
    names.retain(|name| tiny(name).join(file).exists());
    names.sort();
    names
}

pub(crate) fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}

pub(crate) fn open(path: &Path) -> Result<Model> {
    Model::open(path, &OpenOptions::default())
}

pub(crate) fn config(case: &str) -> Value {
    super::json::read(&tiny(case).join("config.json"))
        .unwrap()
        .into()
}

/// A copy of a tiny checkpoint whose `config.json` has the members of `changes`, and not those
/// that are `"absent"` there.
pub(crate) fn edited(case: &str, changes: Value) -> TempDir {
    let folder = TempDir::new().unwrap();
    let mut config = super::json::read(&tiny(case).join("config.json")).unwrap();
    config.extend(changes.as_object().unwrap().clone());
    config.retain(|_, value| value != "absent");
    fs::write(
        folder.path().join("config.json"),
        Value::from(config).to_string(),
    )
    .unwrap();
    let weights = fs::read(tiny(case).join("model.safetensors")).unwrap();
    fs::write(folder.path().join("model.safetensors"), weights).unwrap();
    folder
}

/// Every matrix of a model, with its bias.
pub(crate) fn linears(model: &Model) -> Vec<Linear> {
    let backbone = model.backbone_linears();
    let experts = model
        .layers()
        .flat_map(|(layer, _)| layer.experts())
        .flat_map(|e| e.linears());
    let tables = [&model.embedding, &model.head].map(|matrix| matrix.clone().into());
    backbone.chain(experts).cloned().chain(tables).collect()
}

pub(crate) fn values(model: &Model) -> Vec<(Vec<f32>, Option<Vec<f32>>)> {
    let read = |linear: Linear| (linear.weight.to_values().unwrap(), linear.bias);
    linears(model).into_iter().map(read).collect()
}

/// Asserts that two models have the same settings and weights.
#[track_caller]
pub(crate) fn assert_same(found: &Path, expected: &Path) {
    let (found, expected) = (open(found).unwrap(), open(expected).unwrap());
    assert!(
        format!("{found:?}") == format!("{expected:?}"),
        "the settings differ"
    );
    assert!(values(&found) == values(&expected), "the weights differ");
}

#[track_caller]
pub(crate) fn assert_refused(path: &Path, words: &str) {
    let message = open(path).map(drop).expect_err(words).to_string();
    assert!(message.contains(words), "{message:?} lacks {words:?}");
}
