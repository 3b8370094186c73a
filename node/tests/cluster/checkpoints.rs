//! Ranks that have the model themselves, and a coordinator that remembers its shards' hashes.

use std::{fs, path::PathBuf};

use serde_json::Value;

use crate::support::*;

fn copy_of_model(site: &Site, name: &str) -> PathBuf {
    fs::create_dir(site.path(name)).unwrap();
    for file in ["config.json", "model.safetensors"] {
        fs::copy(format!("{MODEL}/{file}"), site.path(name).join(file)).unwrap();
    }
    site.path(name).join("model.safetensors")
}

/// Changes one bit in each kilobyte of the weights, and leaves the time of modification as it was.
fn alter(weights: &PathBuf) {
    let modified = weights.metadata().unwrap().modified().unwrap();
    let mut bytes = fs::read(weights).unwrap();
    let header = 8 + u64::from_le_bytes(*bytes.first_chunk().unwrap()) as usize;
    bytes[header + 600..]
        .iter_mut()
        .step_by(1024)
        .for_each(|byte| *byte ^= 0x40);
    fs::write(weights, bytes).unwrap();
    let file = fs::File::options().write(true).open(weights).unwrap();
    file.set_modified(modified).unwrap();
}

#[test]
fn a_rank_reads_its_own_checkpoint_only_if_that_is_the_same() {
    let site = Site::new();
    let start = |split: &str, checkpoint: &str| {
        let rank = site.process_beside_checkpoint("a") + "cache_size = 0\n" + checkpoint;
        site.write(&[&format!("split = '{split}'"), HERE, &rank]);
        let output = site.run(&SCORE);
        let shipped = assert_scored_together(&output, 2)["ranks"][1]["shipped_bytes"].as_u64();
        (shipped.unwrap(), log(&output))
    };
    let copy = copy_of_model(&site, "copy");
    assert_eq!(start("experts", ""), (0, String::new()));
    assert_eq!(start("tensor", "checkpoint = 'copy'"), (0, String::new()));
    alter(&copy);
    for (checkpoint, cause) in [
        ("copy", "not the coordinator's"),
        ("missing", "is not used"),
    ] {
        let (shipped, log) = start("tensor", &format!("checkpoint = '{checkpoint}'"));
        assert!(shipped > 0 && log.matches(cause).count() == 1, "{log}");
    }
}

#[test]
fn hashes_are_remembered_until_the_checkpoint_is_written_to() {
    let site = Site::new();
    let weights = copy_of_model(&site, "model");
    site.write(&[HERE, &site.process("a")]);
    let arguments = [&SCORE[..], &["--model", "model"]].concat();
    let start = || json(&site.run(&arguments));
    let shipped = |score: &Value| score["ranks"][1]["shipped_bytes"].as_u64().unwrap();
    let hashes = || {
        let files = fs::read_dir(site.path("cache/hashes")).unwrap();
        let modified = files.map(|file| file.unwrap().metadata().unwrap().modified().unwrap());
        modified.max().unwrap()
    };
    let (first, written) = (start(), hashes());
    assert!(shipped(&first) > 0);
    assert_eq!((shipped(&start()), hashes()), (0, written));

    alter(&weights);
    let altered = start();
    assert_eq!(shipped(&altered), shipped(&first));
    assert_ne!(altered["logprobs"], first["logprobs"]);
}
