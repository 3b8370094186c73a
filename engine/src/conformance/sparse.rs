//! The families with indexers and hyper-connections. Their texts go well past each budget.
//!
//! Rounding alone can change what a row selects, so most tests widen the weights to F32.

use std::{ops::Range, path::PathBuf, sync::Arc};

use super::checkpoints::{Expected, check_cuts, error, fixtures, relative_error, some_logits};
use crate::{
    decoder::Standalone,
    model::{Block, Mixer},
    *,
};

const CASES: [&str; 5] = [
    "glm_moe_dsa",
    "glm5_next",
    "qwen4_exp",
    "deepseek_v4",
    "deepseek_v4_published",
];

fn folder(case: &str) -> PathBuf {
    fixtures().join("sparse").join(case)
}

fn open(case: &str, file: &str, quantize: Option<Format>) -> Arc<Model> {
    let options = OpenOptions {
        quantize,
        ..Default::default()
    };
    Arc::new(Model::open(&folder(case).join(file), &options).unwrap())
}

fn exact(case: &str) -> Arc<Model> {
    let mut model = Model::clone(&open(case, "", Some(Format::F32)));
    // The loader leaves the small matrices as they are.
    for block in model.blocks.iter_mut().flatten() {
        let linears = match block {
            Block::Mixer(mixer) => mixer.linears_mut(),
            Block::Connection(connection) => connection.linears_mut(),
            Block::FeedForward(it) => it.router.iter_mut().map(|it| &mut it.scores).collect(),
            Block::OutputNorm(_) => Vec::new(),
        };
        for linear in linears {
            linear.weight = linear.weight.clone().decoded();
        }
    }
    Arc::new(model)
}

fn expected(case: &str) -> Expected {
    serde_json::from_slice(&std::fs::read(folder(case).join("expected.json")).unwrap()).unwrap()
}

/// Some of `ids` as one of two sequences, whose pages are interleaved and out of order.
fn span(ids: &[u32], positions: Range<usize>, sequence: u32) -> Span {
    let pages = (0..ids.len().div_ceil(PAGE_TOKENS) as u32).rev();
    Span {
        earlier: Span::last_few(&ids[..positions.start]),
        start: positions.start,
        outputs: positions.len(),
        tokens: ids[positions].to_vec(),
        pages: pages.map(|page| 2 * page + sequence).collect(),
        state: sequence,
        ..Span::default()
    }
}

/// The logits of `ids` as one sequence for each of up to two `chunks`, all in the same steps.
fn logits(model: &Standalone, ids: &[u32], chunks: &[usize]) -> Vec<Vec<Vec<f32>>> {
    let mut all = vec![Vec::new(); chunks.len()];
    while all.iter().any(|done| done.len() < ids.len()) {
        let open = (0..chunks.len()).filter(|&it| all[it].len() < ids.len());
        let next = |it: usize| all[it].len()..ids.len().min(all[it].len() + chunks[it]);
        let spans = Vec::from_iter(open.map(|it| span(ids, next(it), it as u32)));
        let owners = Vec::from_iter(spans.iter().flat_map(|it| vec![it.state; it.outputs]));
        let rows = model.logits(&Batch { spans }).unwrap();
        for (owner, row) in owners.into_iter().zip(rows.iter()) {
            all[owner as usize].push(row.to_vec());
        }
    }
    all
}

/// The median of each quarter is within `tolerance`, and nine errors in ten within four times that.
#[track_caller]
fn assert_small(mut errors: Vec<f32>, tolerance: f32, context: &str) {
    let count = errors.len();
    assert!(errors.iter().all(|it| it.is_finite()), "{context}");
    for quarter in errors.chunks_mut(count.div_ceil(4)) {
        quarter.sort_by(f32::total_cmp);
        let median = quarter[quarter.len() / 2];
        assert!(median <= tolerance, "{context}: median error {median}");
    }
    let far = errors.iter().filter(|&&it| it > 4.0 * tolerance).count();
    assert!(10 * far <= count, "{context}: {far} of {count} are far off");
}

fn check(model: &Standalone, case: &str, chunks: &[usize], tolerance: f32, context: &str) {
    let expected = expected(case);
    for rows in logits(model, &expected.ids[..expected.logprobs.len()], chunks) {
        let errors = rows.iter().enumerate();
        let errors = errors.map(|(position, row)| error(row, &expected, position));
        let context = format!("{case} {context}, chunks {chunks:?}");
        assert_small(errors.collect(), tolerance, &context);
    }
}

pub(crate) fn safetensors_agree_with_transformers(devices: &[Device]) {
    for (case, device) in CASES.into_iter().zip(devices.iter().cycle()) {
        let model = Standalone::load(device, &exact(case)).unwrap();
        // Its experts stay in MXFP4, for which the CPU rounds their input.
        let tolerance = if case.ends_with("published") {
            0.03
        } else {
            0.002
        };
        for chunks in [&[512, 7][..], &[1]] {
            check(&model, case, chunks, tolerance, &format!("on {device:?}"));
        }
    }
}

pub(crate) fn gguf_agrees_with_transformers(devices: &[Device]) {
    let cases = CASES
        .into_iter()
        .filter(|it| folder(it).join("model.gguf").exists());
    for (case, device) in cases.zip(devices.iter().cycle().skip(1)) {
        let model = Standalone::load(device, &open(case, "model.gguf", None)).unwrap();
        // The converter rounds FP8 to Q8_0.
        let tolerance = if case.ends_with("published") {
            0.1
        } else {
            0.03
        };
        check(&model, case, &[45], tolerance, &format!("on {device:?}"));
    }
}

pub(crate) fn stages_and_divided_heads_equal_the_whole(devices: &[Device]) {
    // With seven members, some have no heads in the layer whose indexer they need later.
    let cuts: [(usize, &[f64]); 2] = [(1, &[1.0]), (2, &[1.0, 3.0, 0.5, 2.0, 1.0, 1.0, 1.5])];
    for (case, device) in CASES[..4].iter().zip(devices.iter().cycle()) {
        check_cuts(device, &exact(case), &cuts, 2e-3);
    }
}

/// As after a prefix hit, or after drafts that were rejected.
pub(crate) fn a_sequence_resumes_from_a_saved_state(devices: &[Device]) {
    for (case, device) in CASES[..4].iter().zip(devices.iter().cycle()) {
        let (model, ids) = (
            Standalone::load(device, &exact(case)).unwrap(),
            expected(case).ids,
        );
        let run = |span| model.logits(&Batch { spans: vec![span] }).unwrap();
        let resumed = |ids: &[u32], end| Span {
            state: 1,
            resume: Some(0),
            ..span(ids, 38..end, 0)
        };
        run(span(&ids, 0..38, 0));
        let first = run(resumed(&ids, 60));
        let others = [&ids[..38], &vec![5; ids.len() - 38]].concat();
        assert!(run(resumed(&others, 60)) != first, "{case} on {device:?}");
        assert!(run(resumed(&ids, 60)) == first, "{case} on {device:?}");
    }
}

/// Only the CPU promises this.
pub(crate) fn short_spans_give_the_bits_of_single_tokens(devices: &[Device]) {
    for (case, device) in CASES.into_iter().zip(devices.iter().cycle()) {
        let model = Standalone::load(device, &open(case, "", None)).unwrap();
        let all = logits(&model, &expected(case).ids, &[SHORT_SPAN_ROWS]);
        let alone = logits(&model, &expected(case).ids, &[1]);
        assert!(all == alone, "{case} on {device:?}");
    }
}

/// Budgets of more than a workgroup's keys, among more entries than one task scores.
pub(crate) fn long_contexts_agree(devices: &[Device]) {
    let ids = Vec::from_iter((0..1301u32).map(|at| (at * at / 7 + at) % 96));
    for (case, budget) in [
        ("glm_moe_dsa", 300),
        ("qwen4_exp", 70),
        ("deepseek_v4", 270),
    ] {
        let mut model = Model::clone(&exact(case));
        for block in model.blocks.iter_mut().flatten() {
            let selection = match block {
                Block::Mixer(Mixer::Attention(it)) => &mut it.selection,
                Block::Mixer(Mixer::Latent(it)) => &mut it.selection,
                Block::Mixer(Mixer::Compressed(it)) => &mut it.selection,
                Block::Mixer(Mixer::Indexer(it)) => {
                    it.budget = budget;
                    continue;
                }
                _ => continue,
            };
            selection.iter_mut().for_each(|it| it.budget = budget);
        }
        let model = Arc::new(model);
        let all = devices.iter().zip([433, 1300].into_iter().cycle());
        let all = Vec::from_iter(all.map(|(device, chunk)| {
            logits(&Standalone::load(device, &model).unwrap(), &ids, &[chunk]).remove(0)
        }));
        for (found, device) in all.iter().zip(devices).skip(1) {
            let errors = found.iter().zip(&all[0]).map(|(a, b)| relative_error(a, b));
            assert_small(errors.collect(), 0.002, &format!("{case} on {device:?}"));
        }
    }
}

pub(crate) fn a_delta_rule_takes_its_inputs_apart_too(devices: &[Device]) {
    let Some(device) = devices.first() else {
        return;
    };
    let whole = exact("glm5_next");
    let mut apart = Model::clone(&whole);
    for block in apart.blocks.iter_mut().flatten() {
        if let Block::Mixer(Mixer::DeltaRule(rule)) = block {
            let width = rule.key_width();
            let part = |index: usize| rule.input.slice_rows(index * width..(index + 1) * width);
            (rule.input, rule.key, rule.value) = (part(0), Some(part(1)), Some(part(2)));
        }
    }
    let apart = Arc::new(apart);
    let [expected, found] =
        [&whole, &apart].map(|it| some_logits(&Standalone::load(device, it).unwrap()));
    assert!(relative_error(&found, &expected) < 1e-4);
    check_cuts(device, &apart, &[(3, &[1.0; 3])], 2e-3);
}
