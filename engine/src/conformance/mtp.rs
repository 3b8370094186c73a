//! MTP layers against llama.cpp, since transformers leaves them out.

use std::path::Path;

use super::checkpoints::{error, fixtures, open};
use crate::{decoder::placer, *};

/// `ids` in steps of `chunk`. Each is paired with its row of `previous`.
fn run(decoder: &DraftDecoder, ids: &[u32], previous: &Rows, chunk: usize) -> Vec<DraftOutput> {
    let step = |(start, tokens): (usize, &[u32])| {
        let span = Span {
            tokens: tokens.to_vec(),
            start,
            pages: Vec::from_iter(0..ids.len().div_ceil(PAGE_TOKENS) as u32),
            outputs: tokens.len(),
            ..Span::default()
        };
        let previous = previous.slice(start..start + tokens.len());
        decoder
            .step(&Batch { spans: vec![span] }, &previous)
            .unwrap()
    };
    (0..)
        .step_by(chunk)
        .zip(ids.chunks(chunk))
        .map(step)
        .collect()
}

fn check(placer: &Placer, path: &Path, folder: &Path) {
    let (model, expected) = open(path, folder);
    let (ids, width) = (&expected.ids[..expected.logprobs.len()], model.hidden());
    let main = DraftDecoder::load(placer, &DraftModel::new(Model::clone(&model))).unwrap();
    let hidden = &run(&main, ids, &Rows::zeros(ids.len(), width), ids.len())[0].hidden;
    let previous = Rows::new(width, [&vec![0.0; width], hidden.values()].concat()).unwrap();

    let mtp = DraftDecoder::load(placer, model.mtp().unwrap()).unwrap();
    let outputs = run(&mtp, ids, &previous, 7);
    let logits = outputs.iter().flat_map(|output| output.logits.iter());
    let errors = (0..).zip(logits).map(|(at, row)| error(row, &expected, at));
    for quarter in Vec::from_iter(errors).chunks_mut(ids.len().div_ceil(4)) {
        quarter.sort_by(f32::total_cmp);
        let median = quarter[quarter.len() / 2];
        assert!(median <= 0.03, "{}: median error {median}", path.display());
    }
}

pub(crate) fn layers_agree_with_llama_cpp(devices: &[Device]) {
    let families = ["qwen3_5_moe", "glm4_moe", "glm4_moe_lite"];
    for (family, device) in families.into_iter().zip(devices.iter().cycle()) {
        let placer = placer(device).unwrap();
        let folder = fixtures().join("mtp").join(family);
        check(&placer, &folder, &folder);
        check(&placer, &folder.join("model.gguf"), &folder);
    }
}
