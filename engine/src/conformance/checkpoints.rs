//! The tiny checkpoint of each family, against the answers of transformers.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use crate::{decoder::Standalone, *};

#[derive(serde::Deserialize)]
pub(super) struct Expected {
    pub ids: Vec<u32>,
    pub logprobs: Vec<f32>,
}

pub(crate) fn fixtures() -> PathBuf {
    let beside = || Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures");
    std::env::var_os("PARTITA_FIXTURES").map_or_else(beside, PathBuf::from)
}

fn folders() -> Vec<PathBuf> {
    let entries = fixtures().join("tiny").read_dir().unwrap();
    let mut folders: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    folders.sort();
    assert!(!folders.is_empty());
    folders
}

pub(super) fn open(path: &Path, folder: &Path) -> (Arc<Model>, Expected) {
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
                ..Span::default()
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

pub(super) fn error(logits: &[f32], expected: &Expected, position: usize) -> f32 {
    let total = logits.iter().map(|logit| logit.exp()).sum::<f32>().ln();
    (logits[expected.ids[position + 1] as usize] - total - expected.logprobs[position]).abs()
}

/// With every other expert in RAM, for blocks with biases, output norms and streams.
#[cfg(feature = "gpu")]
pub(crate) fn split_layers_agree_with_transformers(gpus: &[Device]) {
    for name in ["tiny/gpt_oss", "tiny/gemma4_moe", "sparse/deepseek_v4"] {
        let folder = fixtures().join(name);
        let (model, expected) = open(&folder, &folder);
        for gpu in gpus {
            let placer = crate::decoder::placer(gpu).unwrap();
            let (whole, odd) = ((model.layer_count(), &[1.0][..]), (1..64).step_by(2));
            let split = Standalone::placed(&placer, &model, whole, &Offload::of(odd)).unwrap();
            placer.record(Recording::Totals);
            check(&split, &expected, &[7], &format!("{name} on {gpu:?}"));
            let tallies = placer.trace().tallies;
            assert!(tallies.iter().any(|it| it.device == Processor::Cpu));
        }
    }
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
            ..Span::default()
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

/// Only the CPU promises this. A prompt of 300 tokens has enough pages for threads to share them.
pub(crate) fn short_spans_give_the_bits_of_single_tokens(devices: &[Device]) {
    let tokens = Vec::from_iter((0..360).map(|at| (at * at + 3) % 61));
    let logits = |model: &Standalone, rows: std::ops::Range<usize>| {
        let span = Span {
            start: rows.start,
            outputs: rows.len(),
            tokens: tokens[rows].to_vec(),
            pages: Vec::from_iter(0..12),
            ..Span::default()
        };
        model
            .logits(&Batch { spans: vec![span] })
            .unwrap()
            .into_values()
    };
    let in_steps = |model: &Standalone, lengths: &[usize]| {
        let (mut all, mut start) = (logits(model, 0..300), 300);
        for length in lengths.iter().cycle() {
            let end = tokens.len().min(start + length);
            all.extend(logits(model, start..end));
            if end == tokens.len() {
                break;
            }
            start = end;
        }
        all
    };
    for (index, (folder, device)) in folders().iter().zip(devices.iter().cycle()).enumerate() {
        let options = OpenOptions {
            quantize: (index % 3 == 0).then_some(Format::Q8_0),
            ..OpenOptions::default()
        };
        let format = [KvFormat::F16, KvFormat::Q8][index % 2];
        let model = Model::open(folder, &options)
            .unwrap()
            .with_kv_format(format);
        let model = Standalone::load(device, &model.into()).unwrap();
        assert!(
            in_steps(&model, &[SHORT_SPAN_ROWS, 3, 7, 2, 5, 4, 6]) == in_steps(&model, &[1]),
            "{} on {device:?}",
            folder.display()
        );
    }
}

/// The logits of a prompt that needs none, of two sequences together, and of a decoding step.
pub(super) fn some_logits(model: &Standalone) -> Vec<f32> {
    let ids: Vec<u32> = (0..37).map(|at| (at * at + 3) % 61).collect();
    let span = |state: u32, tokens: std::ops::Range<usize>, outputs| Span {
        start: tokens.start,
        earlier: Span::last_few(&ids[..tokens.start]),
        tokens: ids[tokens].to_vec(),
        pages: vec![2 * state + 1, 2 * state],
        state,
        outputs,
        ..Span::default()
    };
    let steps = [
        vec![span(0, 0..18, 0)],
        vec![span(1, 0..5, 2), span(0, 18..36, 7)],
        vec![span(0, 36..37, 1), span(1, 5..6, 1)],
    ];
    let logits = steps.map(|spans| model.logits(&Batch { spans }).unwrap().into_values());
    logits.concat()
}

/// The length of the difference, relative to that of `expected`.
pub(super) fn relative_error(found: &[f32], expected: &[f32]) -> f32 {
    let error: f32 = found
        .iter()
        .zip(expected)
        .map(|(a, b)| (a - b).powi(2))
        .sum();
    (error / expected.iter().map(|it| it * it).sum::<f32>()).sqrt()
}

/// Fails unless each way of cutting `model`, into stages of so many layers whose heads are divided
/// by such shares, gives the logits of the whole within `tolerance` of their spread.
pub(super) fn check_cuts(
    device: &Device,
    model: &Arc<Model>,
    cuts: &[(usize, &[f64])],
    tolerance: f32,
) {
    let whole = some_logits(&Standalone::load(device, model).unwrap());
    for &(stage_layers, shares) in cuts {
        let cut = Standalone::divided(device, model, stage_layers, shares).unwrap();
        let found = some_logits(&cut);
        let context = format!(
            "{} on {device:?}, {stage_layers} by {shares:?}",
            model.family()
        );
        assert_eq!(found.len(), 11 * model.vocabulary(), "{context}");
        assert!(
            shares.len() > 1 || found == whole,
            "{context}: stages changed a bit"
        );
        assert!(
            some_logits(&cut) == found,
            "{context}: a second run changed a bit"
        );
        let error = relative_error(&found, &whole);
        assert!(error <= tolerance, "{context}: off by {error}");
    }
}

pub(crate) fn stages_and_divided_heads_equal_the_whole(devices: &[Device]) {
    let cuts: [(usize, &[f64]); 4] = [
        (1, &[1.0]),
        (usize::MAX / 2, &[1.0, 1.0]),
        (3, &[1.0, 2.1, 1.0]),
        (1, &[1.0, 3.0, 0.5, 2.0, 1.0, 1.0, 1.5]),
    ];
    let fixtures = folders().into_iter().map(|folder| open(&folder, &folder).0);
    let models = fixtures.chain([Arc::new(Model::tiny(64, 0).unwrap())]);
    for (model, device) in models.zip(devices.iter().cycle()) {
        check_cuts(device, &model, &cuts, 2e-3);
    }
}

pub(crate) fn open_steps_do_not_disturb_each_other(devices: &[Device]) {
    for (folder, device) in folders().iter().zip(devices.iter().cycle()) {
        let (model, expected) = open(folder, folder);
        let loaded = Standalone::load(device, &model).unwrap();
        let batch = |state: u32, rows: usize| Batch {
            spans: vec![Span {
                tokens: expected.ids[..rows].to_vec(),
                start: 0,
                pages: vec![2 * state, 2 * state + 1],
                state,
                outputs: rows,
                ..Span::default()
            }],
        };
        let halves = batch(0, 40).halves();
        let in_turn = halves.each_ref().map(|half| {
            loaded
                .interleaved_logits(std::slice::from_ref(half))
                .unwrap()
        });

        // One step is dropped half way through the same pages and state, and another stays open.
        let mut open_steps =
            Vec::from([0, 1].map(|state| loaded.begin(&batch(state, 33)).unwrap()));
        open_steps
            .iter_mut()
            .for_each(|step| _ = step.advance().unwrap());
        open_steps.remove(0);
        let together = loaded.interleaved_logits(&halves).unwrap();
        assert!(
            together == in_turn.concat(),
            "{} on {device:?}",
            model.family()
        );
    }
}

pub(crate) fn quantised_heads_are_cut_between_blocks(devices: &[Device]) {
    // Twelve heads of 64 make three blocks of Q4_K, which cut the two KV heads' groups.
    let config = serde_json::json!({
        "model_type": "llama", "vocab_size": 64, "hidden_size": 256, "intermediate_size": 256,
        "num_hidden_layers": 1, "num_attention_heads": 12, "num_key_value_heads": 2, "head_dim": 64,
    });
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let options = OpenOptions {
        random_weights: true,
        quantize: Some(Format::Q4_K),
    };
    let model = Arc::new(Model::open(folder.path(), &options).unwrap());
    assert_eq!(model.head_units(), 3);
    assert!(model.formats().contains(&Format::Q4_K));
    for device in devices {
        check_cuts(device, &model, &[(1, &[1.0, 2.0]), (1, &[1.0; 7])], 2e-3);
    }
}
