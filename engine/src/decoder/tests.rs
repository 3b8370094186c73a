//! What decoders refuse, and what they keep. The conformance tests check what they compute.

use std::sync::Arc;

use super::standalone::{decode, decoder, encode, placer};
use crate::{
    checkpoint::tests::{open, tiny},
    *,
};

fn cpu() -> Placer {
    placer(&Device::cpu(CpuOptions::new(1, false)).unwrap()).unwrap()
}

fn span(rows: usize) -> Span {
    Span {
        tokens: vec![1; rows],
        start: 0,
        pages: vec![0],
        state: 0,
        outputs: 1,
        ..Span::default()
    }
}

/// Runs a step to its end, with zeros for the experts' outputs.
fn run(decoder: &Decoder, rows: usize) -> Result<Rows> {
    let (batch, width) = (
        Batch {
            spans: vec![span(rows)],
        },
        decoder.input_width(),
    );
    let mut step = decoder.begin(&batch, Rows::new(width, vec![0.5; rows * width])?)?;
    loop {
        let (partials, term) = match step.advance()? {
            Stop::FeedForward(layer) => (None, decoder.post_reduce(layer, &step.route()?.1)?),
            Stop::Mixer => step.mixer_partial().map(|(it, term)| (Some(it), term))?,
            Stop::End => return step.residual(),
            Stop::Head | Stop::Done => return step.final_rows(),
        };
        step.add(&reduce(partials, term)?)?;
    }
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, words: &str) {
    let message = result.map(drop).expect_err(words).to_string();
    assert!(message.contains(words), "{message:?} lacks {words:?}");
}

#[test]
fn a_damaged_description_is_refused_or_runs() {
    let placer = cpu();
    for (case, layer) in [
        ("gpt_oss", 1),
        ("qwen3", 0),
        ("qwen3_5", 0),
        ("nemotron_h_moe", 0),
        ("nemotron_h_moe", 1),
        ("../sparse/glm_moe_dsa", 0),
        ("../sparse/qwen4_exp", 1),
        ("../sparse/deepseek_v4", 0),
    ] {
        let sent = open(&tiny(case))
            .unwrap()
            .backbone(layer, &[9.0, 1.0], 0)
            .unwrap();
        let (bytes, matrices, mut refused) = (encode(&sent), sent.matrices(), 0);
        // Sizes and lengths are small integers, so these values hit most of them.
        let places = (0..bytes.len()).filter(|&at| bytes[at] <= 64 || bytes[at] >= 251);
        for (at, value) in places.flat_map(|at| [0, 3, 253].map(|value| (at, value))) {
            let mut damaged = bytes.clone();
            damaged[at] = value;
            let Some(Ok(received)) = decode(&damaged).map(|it| it.with_matrices(matrices.clone()))
            else {
                refused += 1;
                continue;
            };
            // Most of what passes differs only in a float.
            if at < 16 || at + 400 > bytes.len() || at % 16 == 0 {
                let mut loader = placer.begin_decoder(DecoderSite::Cpu);
                loader.push(&received).unwrap();
                run(&loader.finish().unwrap(), 2).unwrap();
            }
        }
        assert!(refused > 20, "{case}: only {refused} were refused");
    }
}

#[test]
fn matrices_must_arrive_and_fit() {
    let sent = Model::tiny(40, 0).unwrap().backbone(0, &[1.0], 0).unwrap();
    let received = decode(&encode(&sent)).unwrap();
    assert_eq!(received.weight_bytes(), sent.weight_bytes());
    assert_fails(
        cpu().begin_decoder(DecoderSite::Cpu).push(&received),
        "only its shape",
    );
    assert_fails(
        received.clone().with_matrices(Vec::new()),
        "number of a layer's matrices",
    );
    let mut swapped = sent.matrices();
    swapped.swap(0, 1);
    assert_fails(
        received.with_matrices(swapped),
        "is F32[16 x 32], but must be F32[32 x 32]",
    );
}

#[test]
fn a_decoder_lets_go_of_the_matrices_that_it_was_given() {
    let model = open(&tiny("nemotron_h_moe")).unwrap();
    #[cfg(feature = "gpu")]
    let gpus = crate::gpu::test_devices();
    #[cfg(not(feature = "gpu"))]
    let gpus = Vec::new();
    for placer in gpus
        .iter()
        .take(1)
        .map(|gpu| placer(gpu).unwrap())
        .chain([cpu()])
    {
        let mut loader = placer.begin_decoder(DecoderSite::Gpu);
        for layer in 0..model.layer_count() {
            let (layer, mut held) = (model.backbone(layer, &[1.0], 0).unwrap(), Vec::new());
            let copy = |it: &Matrix| {
                let bytes: Arc<[u8]> = it.read().unwrap().to_vec().into();
                held.push(Arc::downgrade(&bytes));
                let bytes = bytes::Bytes::from_owner(bytes);
                Matrix::from_bytes(it.format(), it.rows(), it.columns(), bytes).unwrap()
            };
            let matrices = layer.matrices().iter().map(copy).collect();
            loader
                .push(&layer.with_matrices(matrices).unwrap())
                .unwrap();
            assert!(held.iter().all(|bytes| bytes.strong_count() == 0));
        }
    }
}

#[test]
fn layers_must_follow_each_other() {
    let model = Model::tiny(40, 0).unwrap();
    let layer = |index| model.backbone(index, &[1.0], 0).unwrap();
    assert_fails(
        cpu().begin_decoder(DecoderSite::Cpu).finish(),
        "needs a layer",
    );
    assert_fails(model.backbone(4, &[1.0], 0), "no layer 4");
    let mut loader = cpu().begin_decoder(DecoderSite::Cpu);
    loader.push(&layer(2)).unwrap();
    assert_fails(loader.push(&layer(1)), "next layer is 1, but must be 3");
    loader.push(&layer(3)).unwrap();
    assert_fails(loader.push(&layer(3)), "follow a model's last");
    let decoder = loader.finish().unwrap();
    assert_eq!((decoder.layers(), decoder.feed_forwards()), (2..4, 2..4));
    assert_eq!(decoder.experts(3).unwrap(), 4);
    assert_fails(decoder.experts(1), "blocks 2..4, not 1");
}

#[test]
fn bad_batches_and_rows_are_refused() {
    let model = open(&tiny("nemotron_h_moe")).unwrap();
    let (decoder, hidden) = (
        decoder(&cpu(), &model, 0..2, &[1.0], 0).unwrap(),
        model.hidden(),
    );
    let with = |change: fn(&mut Span)| {
        let mut span = span(2);
        change(&mut span);
        vec![span]
    };
    for (spans, words) in [
        (vec![], "1 to 8192 rows"),
        (with(|it| it.outputs = 3), "one for each of its outputs"),
        (with(|it| it.start = 31), "page table is shorter"),
        (with(|it| it.start = usize::MAX), "page table is shorter"),
        (
            with(|it| it.pages = vec![u32::MAX]),
            "page 4294967295 is past",
        ),
        (with(|it| it.state = u32::MAX), "slot 4294967295 is past"),
        (vec![span(1), span(1)], "cannot share a slot"),
        (vec![span(3)], "rows is 2, but must be 3"),
    ] {
        assert_fails(
            decoder.begin(&Batch { spans }, Rows::zeros(2, hidden)),
            words,
        );
    }
    let batch = Batch {
        spans: with(|it| it.tokens[1] = u32::MAX),
    };
    assert_fails(decoder.begin(&batch, Rows::zeros(2, hidden + 1)), "width");
    assert_fails(model.embed(&batch), "outside the vocabulary");
}

#[test]
fn a_step_refuses_calls_out_of_turn() {
    let model = Model::tiny(40, 0).unwrap();
    let decoder = decoder(&cpu(), &model, 0..1, &[1.0, 1.0], 1).unwrap();
    let (batch, rows) = (
        Batch {
            spans: vec![span(2)],
        },
        Rows::zeros(2, model.hidden()),
    );
    let mut step = decoder.begin(&batch, rows.clone()).unwrap();
    assert_eq!(step.advance().unwrap(), Stop::Mixer);
    assert_fails(step.route(), "not stopped at a feed-forward block");
    assert_fails(step.add(&rows), "not stopped");
    drop(step.mixer_partial().unwrap());
    assert_fails(step.mixer_partial(), "already run");
    assert_fails(step.residual(), "not stopped at the end");
    assert_fails(
        decoder.begin(&batch, rows).unwrap().final_rows(),
        "not stopped at the output",
    );
}

#[test]
fn only_the_last_stage_drops_rows_and_statistics_count_the_models_layers() {
    let (model, placer) = (Model::tiny(40, 0).unwrap(), cpu());
    let rows_left = |layers| {
        run(&decoder(&placer, &model, layers, &[1.0], 0).unwrap(), 5)
            .unwrap()
            .count()
    };
    assert_eq!([rows_left(2..3), rows_left(3..4)], [5, 1]);
    let statistics = serde_json::to_value(placer.take_statistics()).unwrap();
    let rows = |layer: usize| statistics[layer]["rows"].as_u64().unwrap();
    assert_eq!([0, 1, 2, 3].map(rows), [0, 0, 5, 1]);
}

#[test]
fn members_hold_their_share_of_weights_and_cache() {
    let model = Model::tiny(40, 0).unwrap();
    assert_eq!((model.head_units(), model.mixers()), (4, vec!["attention"]));
    let page_bytes = |shares: &[f64]| -> Vec<u64> {
        let members = (0..shares.len()).map(|it| model.backbone(0, shares, it).unwrap());
        members.map(|layer| layer.page_bytes()).collect()
    };
    // A KV head of 8 values takes 1 KiB a page, on each member that has one of its two query heads.
    assert_eq!(page_bytes(&[1.0]), [2048]);
    assert_eq!(page_bytes(&[1.0, 1.0]), [1024, 1024]);
    assert_eq!(page_bytes(&[1.0, 2.0, 1.0]), [1024, 2048, 1024]);
    let shape = BatchShape {
        rows: 1,
        sequences: 1,
        context: 99,
    };
    let demand = model.backbone(0, &[1.0], 0).unwrap().demand(shape);
    let weights = (32 + 16 + 16 + 32 + 4) * 32;
    assert_eq!(demand.bytes, (4 * weights + 100 * 64) as f64);
    assert_eq!(demand.operations, (2 * weights + 99 * 4 * 32) as f64);
    assert_eq!(open(&tiny("olmoe")).unwrap().head_units(), 1);
}
