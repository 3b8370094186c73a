//! Whatever happens to a file, opening it gives a message or a model that can be read.

use std::{fs, path::Path};

use proptest::{prelude::*, sample::select};
use serde_json::{Value, json};

use super::{cases_with, edited, linears, open, seeded, tiny};
use crate::{Model, OpenOptions, checkpoint::json};

/// Every header of the tiny files is shorter.
const HEADER_BYTES: usize = 6000;

fn check(path: &Path, options: &OpenOptions) {
    match Model::open(path, options) {
        Ok(model) => {
            for matrix in linears(&model).into_iter().map(|linear| linear.weight) {
                let last = matrix.slice_rows(matrix.rows() - 1..matrix.rows());
                assert_eq!(last.read().unwrap().len(), last.bytes());
            }
        }
        Err(error) => {
            let message = error.to_string();
            assert!(
                message.contains(path.to_str().unwrap()) && message.len() < 1000,
                "{message}"
            );
        }
    }
}

/// Where to write what: single bytes, and the numbers that make a reader overflow or allocate.
fn overwrites() -> impl Strategy<Value = Vec<(usize, Vec<u8>)>> {
    let numbers = vec![
        0,
        1,
        9,
        1 << 16,
        1 << 31,
        1 << 32,
        1 << 40,
        1 << 61,
        1 << 63,
        u64::MAX,
    ];
    let bytes = prop_oneof![
        any::<u8>().prop_map(|byte| vec![byte]),
        (b'0'..=b'9').prop_map(|digit| vec![digit]),
        select(numbers).prop_map(|number| number.to_le_bytes().into()),
    ];
    proptest::collection::vec((prop_oneof![0..1200usize, 0..HEADER_BYTES], bytes), 1..3)
}

fn odd_values() -> impl Strategy<Value = Value> {
    let values = json!([
        "absent", null, true, 0, 1, 2, 3, -1, 0.5, 1e-50, 1e300, 4096, 1 << 20, 1u64 << 32,
        u64::MAX, "", "yarn", [], [0], ["moe"], {},
        {"rope_type": "yarn", "rope_theta": 1}, {"type": "llama3"},
    ]);
    select(values.as_array().unwrap().clone())
}

proptest! {
    #![proptest_config(seeded(600))]

    #[test]
    fn damaged_headers(
        case in select(cases_with("model.gguf")),
        name in select(&["model.gguf", "model.gguf", "model.safetensors"][..]),
        overwrites in overwrites(),
    ) {
        let folder = edited(&case, json!({}));
        let mut bytes = fs::read(tiny(&case).join(name)).unwrap();
        for (at, new) in overwrites {
            bytes[at..at + new.len()].copy_from_slice(&new);
        }
        let path = folder.path().join(name);
        fs::write(&path, bytes).unwrap();
        check(if name == "model.gguf" { &path } else { folder.path() }, &OpenOptions::default());
    }

    #[test]
    fn odd_settings(
        case in select(cases_with("config.json")),
        changes in proptest::collection::vec((any::<usize>(), odd_values()), 1..3),
        random_weights: bool,
    ) {
        let config = json::read(&tiny(&case).join("config.json")).unwrap();
        let key = |index: usize| config.keys().nth(index % config.len()).unwrap().clone();
        let changes = changes.into_iter().map(|(index, value)| (key(index), value));
        let folder = edited(&case, changes.collect());
        check(folder.path(), &OpenOptions { random_weights, quantize: None });
    }
}

#[test]
fn a_gguf_file_that_is_cut_anywhere_is_called_truncated() {
    let file = tempfile::Builder::new().suffix(".gguf").tempfile().unwrap();
    let bytes = fs::read(tiny("gpt_oss_mxfp4").join("model.gguf")).unwrap();
    fs::write(file.path(), &bytes).unwrap();
    for length in (0..HEADER_BYTES).step_by(7).chain([bytes.len() - 1]).rev() {
        file.as_file().set_len(length as u64).unwrap();
        let message = open(file.path()).unwrap_err().to_string();
        assert!(message.contains("truncated"), "at {length}: {message}");
    }
}

#[test]
fn a_file_that_is_overwritten_gives_its_old_weights_or_an_error() {
    let folder = edited("llama", json!({}));
    fs::write(
        folder.path().join("model.gguf"),
        fs::read(tiny("llama/model.gguf")).unwrap(),
    )
    .unwrap();
    for name in ["model.safetensors", "model.gguf"] {
        let path = folder.path().join(name);
        let (model, original) = (open(&path).unwrap(), fs::read(&path).unwrap());
        let modified = path.metadata().unwrap().modified().unwrap();
        let row = || model.embedding.slice_rows(3..4).read();
        let first = row().unwrap();
        let mut other = original.clone();
        other[original.len() / 2] ^= 1;
        let overwrite = |bytes: &[u8]| {
            // Some file systems keep time in ticks of 10 ms.
            std::thread::sleep(std::time::Duration::from_millis(20));
            fs::write(&path, bytes).unwrap();
            fs::File::options().write(true).open(&path).unwrap()
        };
        for (bytes, keeps_time) in [
            (&other[..], false),
            (&other, cfg!(unix)),
            (&original[..99], false),
        ] {
            let file = overwrite(bytes);
            if keeps_time {
                file.set_modified(modified).unwrap();
            }
            for error in [row().unwrap_err(), model.check_files().unwrap_err()] {
                assert!(
                    error.to_string().contains("overwritten or truncated"),
                    "{error}"
                );
            }
            overwrite(&original);
            assert_eq!(row().unwrap(), first);
            model.check_files().unwrap();
        }
        // The open file outlives its name.
        fs::write(folder.path().join("new"), &other).unwrap();
        fs::rename(folder.path().join("new"), &path).unwrap();
        model.check_files().unwrap();
        assert_eq!(row().unwrap(), first);
    }
}
