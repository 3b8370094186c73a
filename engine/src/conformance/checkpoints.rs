//! The tiny checkpoint of each family, against the answers of transformers.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use crate::*;

#[derive(serde::Deserialize)]
struct Expected {
    ids: Vec<u32>,
    logprobs: Vec<f32>,
}

fn folders() -> Vec<PathBuf> {
    let beside = || Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures");
    let fixtures = std::env::var_os("PARTITA_FIXTURES").map_or_else(beside, PathBuf::from);
    let entries = fixtures.join("tiny").read_dir().unwrap();
    let mut folders: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    folders.sort();
    assert!(!folders.is_empty());
    folders
}

fn open(path: &Path, folder: &Path) -> (Arc<Model>, Expected) {
    let expected = std::fs::read(folder.join("expected.json")).unwrap();
    let model = Model::open(path, &OpenOptions::default()).unwrap();
    (Arc::new(model), serde_json::from_slice(&expected).unwrap())
}

/// Feeds the same ids as one sequence per entry of `chunks`, all in the same steps, each advancing
/// by its own chunk. Their pages are interleaved and out of order.
fn check(model: &Standalone, expected: &Expected, chunks: &[usize], context: &str) {
    let ids = &expected.ids[..expected.logprobs.len()];
    let mut errors = vec![Vec::new(); chunks.len()];
    while errors.iter().any(|done| done.len() < ids.len()) {
        let span = |(sequence, done): (usize, &Vec<f32>)| {
            let tokens = ids[done.len()..].chunks(chunks[sequence]).next()?.to_vec();
            let pages = (0..ids.len().div_ceil(PAGE_TOKENS)).rev();
            let pages = pages
                .map(|page| (page * chunks.len() + sequence) as u32)
                .collect();
            let (start, state) = (done.len(), sequence as u32);
            Some(Span {
                outputs: tokens.len(),
                tokens,
                start,
                pages,
                state,
            })
        };
        let batch = Batch {
            spans: errors.iter().enumerate().filter_map(span).collect(),
        };
        let logits = model.logits(&batch).unwrap();
        let owners = batch
            .spans
            .iter()
            .flat_map(|span| vec![span.state as usize; span.outputs]);
        for (sequence, row) in owners.zip(logits.iter()) {
            let position = errors[sequence].len();
            errors[sequence].push(error(row, expected, position));
        }
    }
    for quarter in errors
        .iter_mut()
        .flat_map(|all| all.chunks_mut(ids.len().div_ceil(4)))
    {
        quarter.sort_by(f32::total_cmp);
        let median = quarter[quarter.len() / 2];
        assert!(
            median <= 0.03,
            "{context}, chunks {chunks:?}: median error {median}"
        );
    }
}

fn error(logits: &[f32], expected: &Expected, position: usize) -> f32 {
    let total = logits.iter().map(|logit| logit.exp()).sum::<f32>().ln();
    (logits[expected.ids[position + 1] as usize] - total - expected.logprobs[position]).abs()
}

fn on_each(devices: &[Device], file: &str, test: impl Fn(&Standalone, &Expected, &str)) {
    for folder in folders().iter().filter(|folder| folder.join(file).exists()) {
        let (model, expected) = open(&folder.join(file), folder);
        for device in devices {
            let context = format!("{} on {device:?}", folder.join(file).display());
            test(
                &Standalone::load(device, &model).unwrap(),
                &expected,
                &context,
            );
        }
    }
}

pub(crate) fn safetensors_agree_with_transformers(devices: &[Device]) {
    on_each(devices, "", |model, expected, context| {
        for chunk in [80, 7, 1] {
            check(model, expected, &[chunk], context);
        }
    });
}

pub(crate) fn gguf_agrees_with_transformers(devices: &[Device]) {
    on_each(devices, "model.gguf", |model, expected, context| {
        check(model, expected, &[80], context);
    });
}

pub(crate) fn sequences_in_one_batch_stay_apart(devices: &[Device]) {
    on_each(devices, "", |model, expected, context| {
        check(model, expected, &[33, 9, 50], context);

        // Asking only for some rows' logits, or for none, must not change them.
        let span = |state: u32, tokens: std::ops::Range<usize>, outputs| Span {
            start: tokens.start,
            tokens: expected.ids[tokens].to_vec(),
            pages: (3 * state..3 * state + 3).collect(),
            state,
            outputs,
        };
        let run = |spans| model.logits(&Batch { spans }).unwrap();
        assert_eq!(run(vec![span(0, 0..40, 0)]).count(), 0);
        let logits = run(vec![
            span(1, 0..20, 5),
            span(2, 0..3, 0),
            span(0, 40..70, 4),
        ]);
        let positions = (15..20).chain(66..70);
        let errors = positions
            .zip(logits.iter())
            .map(|(at, row)| error(row, expected, at));
        let mut errors: Vec<_> = errors.collect();
        errors.sort_by(f32::total_cmp);
        // The median is the measure of agreement; the bound on each catches one misplaced row.
        assert!(
            logits.count() == 9 && errors[4] <= 0.03 && errors[8] <= 0.15,
            "{context}: {errors:?}"
        );
    });
}
