//! What users stored with the first release opens, whole, in this one.

use std::{fs, path::Path, process::Command};

use serde_json::Value;

use crate::harness::*;

fn with_version_1() -> Workspace {
    let workspace = Workspace::new();
    let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/version-1/.");
    let copied = Command::new("cp")
        .arg("-R")
        .args([stored, workspace.path("")])
        .status();
    assert!(copied.unwrap().success());
    workspace
}

#[test]
fn a_cluster_finds_its_plan_and_its_cached_weights() {
    let workspace = with_version_1();
    // Otherwise the last rank would not need its cache.
    let file = fs::read_to_string(workspace.path("cluster.toml")).unwrap();
    workspace.write("cluster.toml", file + "checkpoint = 'off'\n");
    let output = workspace
        .partita("score --token-ids 5,9,2 --cluster cluster.toml --json")
        .output()
        .unwrap();
    let far = &serde_json::from_slice::<Value>(&output.stdout).unwrap()["ranks"][1];
    assert!(
        far["shard_bytes"] == 89088 && far["shipped_bytes"] == 0 && far["exchanges"] == 3,
        "{far}"
    );
    assert_eq!(workspace.path("cache/plans").read_dir().unwrap().count(), 1);
}

#[test]
fn cluster_files_keys_and_profiles_are_read() {
    let workspace = with_version_1();
    let ranks = |name| {
        partita::Cluster::from_file(workspace.path(&format!("examples/{name}.toml")))
            .unwrap()
            .ranks
            .len()
    };
    assert_eq!(
        ["gpu-server", "home-network", "one-machine"].map(ranks),
        [3, 4, 3]
    );
    assert!(ranks("slurm") > 0);
    assert!(!partita::create_keys(workspace.path("keys.pem")).unwrap());

    // A profile's name stands for the machine that made it, so only its content can be checked here.
    let file = workspace
        .path("cache/profiles")
        .read_dir()
        .unwrap()
        .next()
        .unwrap()
        .unwrap();
    let text = fs::read_to_string(file.path()).unwrap();
    let stored = text.split_once('\n').unwrap().1;
    let profile: partita_engine::Profile = serde_json::from_str(stored).unwrap();
    assert_eq!(
        serde_json::to_value(profile).unwrap(),
        serde_json::from_str::<Value>(stored).unwrap()
    );
}

#[test]
fn a_batch_keeps_its_results() {
    let workspace = with_version_1();
    let before = fs::read(workspace.path("results.jsonl")).unwrap();
    let output = workspace
        .partita("batch --input requests.jsonl --output results.jsonl")
        .output()
        .unwrap();
    let said = String::from_utf8_lossy(&output.stderr) + String::from_utf8_lossy(&output.stdout);
    assert!(
        output.status.success() && said.contains("2 in earlier runs"),
        "{said}"
    );
    assert_eq!(fs::read(workspace.path("results.jsonl")).unwrap(), before);
}
