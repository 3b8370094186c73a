//! The answers of transformers, and what it means to agree with them.

use std::path::{Path, PathBuf};

use partita::Coordinator;
use serde::{Deserialize, de::DeserializeOwned};

pub(crate) fn fixture(path: &str) -> PathBuf {
    let beside = || Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures");
    std::env::var_os("PARTITA_FIXTURES")
        .map_or_else(beside, PathBuf::from)
        .join(path)
}

pub(crate) fn read<T: DeserializeOwned>(path: &Path) -> T {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

#[derive(Deserialize)]
pub(crate) struct Expected {
    #[serde(default)]
    pub text: String,
    pub ids: Vec<u32>,
    pub logprobs: Vec<f32>,
}

pub(crate) fn errors(found: &[f32], expected: &[f32]) -> Vec<f32> {
    assert_eq!(found.len(), expected.len());
    found
        .iter()
        .zip(expected)
        .map(|(a, b)| (a - b).abs())
        .collect()
}

/// The median error in each quarter of the positions is at most 0.03.
#[track_caller]
pub(crate) fn assert_within_rounding(found: &[f32], expected: &[f32], context: &str) {
    for quarter in errors(found, expected).chunks_mut(found.len().div_ceil(4)) {
        quarter.sort_by(f32::total_cmp);
        let median = quarter[quarter.len() / 2];
        assert!(median <= 0.03, "{context}: median error {median}");
    }
}

#[track_caller]
pub(crate) fn assert_every_rank_computed(coordinator: &Coordinator, context: &str) {
    let status = coordinator.status();
    assert_eq!(status.covered_exchanges, 0, "{context}");
    // Some layers of this family have no experts, so a stage may have nothing for its further ranks.
    let has_spares = status.stages.len() > 1
        && coordinator
            .model()
            .is_ok_and(|it| it.family == "nemotron_h");
    let is_spare =
        |rank: &&partita::RankStatus| has_spares && rank.shard_bytes + rank.backbone_bytes == 0;
    for rank in status
        .ranks
        .iter()
        .filter(|rank| status.ranks.len() > 1 && !is_spare(rank))
    {
        assert!(
            rank.exchanges > 0 && rank.shard_bytes + rank.backbone_bytes > 0,
            "{context}: {rank:?}"
        );
    }
}
