//! Blocks of the backbone at sizes that the tiny checkpoints do not reach, against the CPU device.

use std::ops::Range;

use super::*;
use crate::model::{
    Attention, Block, ExpertGroups, FeedForward, LatentAttention, Mixer, Norm, QueryUp, Rope,
    Router, Scoring,
};

const HIDDEN: usize = 72;
const TOKENS: usize = 200;

fn norm(seed: u64, width: usize) -> Norm {
    Norm {
        gain: values(seed, width, 0.2)
            .iter()
            .map(|gain| 1.0 + gain)
            .collect(),
        epsilon: 1e-5,
    }
}

pub(super) fn attention(heads: usize, kv_heads: usize, head_size: usize) -> Attention {
    let frequency = |pair: usize| 1e4f32.powf(-2.0 * pair as f32 / head_size as f32);
    let linears = [
        linear(Format::F32, 2, heads * head_size, HIDDEN),
        linear(Format::F32, 3, kv_heads * head_size, HIDDEN),
        linear(Format::F32, 4, kv_heads * head_size, HIDDEN),
        linear(Format::F32, 5, HIDDEN, heads * head_size),
    ];
    Attention {
        scale: 2.0 / (head_size as f32).sqrt(),
        rope: Some(Rope {
            frequencies: (0..head_size / 2).map(frequency).collect(),
            magnitude: 1.1,
        }),
        ..Attention::new(norm(1, HIDDEN), linears, head_size)
    }
}

fn latent(query_rank: Option<usize>, [rank, plain, rope, value]: [usize; 4]) -> LatentAttention {
    let (heads, format) = (4, Format::F16);
    let queries = heads * (plain + rope);
    LatentAttention {
        selection: None,
        norm: norm(1, HIDDEN),
        query: linear(format, 2, query_rank.unwrap_or(queries), HIDDEN),
        query_up: query_rank.map(|size| QueryUp {
            norm: norm(3, size),
            linear: linear(format, 4, queries, size),
        }),
        latent: linear(format, 5, rank + rope, HIDDEN),
        latent_norm: norm(9, rank),
        key_up: linear(format, 10, heads * rank, plain),
        value_up: linear(format, 11, heads * value, rank),
        output: linear(format, 12, HIDDEN, heads * value),
        heads,
        rope: attention(1, 1, rope).rope.unwrap(),
        scale: (rank as f32).sqrt().recip(),
    }
}

/// The embedding is small, so that the block's output is all that is compared.
fn model(block: Block) -> Arc<Model> {
    Arc::new(Model {
        ngram_table: None,
        family: "test",
        files: Default::default(),
        logit_cap: None,
        mtp: None,
        context: 4096,
        stop_tokens: Vec::new(),
        sampling: Default::default(),
        embedding: linear(Format::F32, 6, TOKENS, HIDDEN).weight,
        embedding_scale: 0.5,
        blocks: vec![vec![block]],
        residual_scale: 0.9,
        final_norm: norm(7, HIDDEN),
        head: linear(Format::F32, 8, TOKENS, HIDDEN).weight,
    })
}

pub(super) fn model_of(attention: Attention) -> Arc<Model> {
    model(Block::Mixer(Mixer::Attention(attention)))
}

/// Two sequences interleave their pages.
pub(super) fn span(sequence: u32, positions: Range<usize>) -> Span {
    Span {
        tokens: positions
            .clone()
            .map(|at| (at * at / 3 + sequence as usize) as u32 % 199)
            .collect(),
        start: positions.start,
        pages: (0..positions.end.div_ceil(PAGE_TOKENS) as u32)
            .map(|p| 2 * p + sequence)
            .collect(),
        state: sequence,
        outputs: positions.len(),
        ..Span::default()
    }
}

#[test]
fn long_attention_agrees_with_the_cpu() {
    let per_head = Some([norm(9, 128), norm(10, 128)]);
    let all_heads = Some([norm(9, 3 * 22), norm(10, 22)]);
    let blocks = [
        Attention {
            query_key_norms: per_head,
            ..attention(4, 1, 128)
        },
        Attention {
            window: Some(300),
            sinks: Some(values(11, 4, 3.0)),
            ..attention(4, 2, 64)
        },
        Attention {
            query_key_norms: all_heads,
            rope: None,
            ..attention(3, 1, 22)
        },
        Attention {
            window: Some(40),
            ..attention(1, 1, 256)
        },
        Attention {
            gate: Some(linear(Format::F32, 16, 2 * 512, HIDDEN)),
            value_norm: Some(1e-6),
            rope: attention(1, 1, 20).rope,
            ..attention(2, 1, 512)
        },
    ];
    // Sizes that tiles fit, and sizes that nothing fits.
    let latents = [
        latent(Some(40), [128, 64, 32, 128]),
        latent(None, [50, 12, 6, 22]),
        latent(None, [512, 32, 64, 32]),
    ];
    // A software adapter takes long over the widest, for which it has no other kernel.
    let count = if adapters().first().is_some_and(|it| it.software) {
        7
    } else {
        8
    };
    let mixers = blocks
        .map(Mixer::Attention)
        .into_iter()
        .chain(latents.map(Mixer::Latent));
    // A long context is made of the first prompt's pages, over and over.
    let late = |positions: Range<usize>| {
        let mut span = span(0, positions);
        (0..20).for_each(|page| span.pages[page] = (page * page / 3 % 3 * 2) as u32);
        span
    };
    // Prompts, decoding, and both at once, while the cache grows.
    let steps = [
        vec![span(0, 0..97)],
        vec![span(0, 97..98)],
        vec![span(1, 0..5), late(640..660)],
        vec![late(660..661), span(1, 5..6)],
        vec![late(661..664)],
    ];
    for (index, mixer) in mixers.take(count).enumerate() {
        let model = model(Block::Mixer(mixer));
        let run = |device: &Device| {
            let model = Standalone::load(device, &model).unwrap();
            steps
                .clone()
                .map(|spans| model.logits(&Batch { spans }).unwrap())
        };
        let expected = run(&cpu());
        for device in test_devices() {
            for (step, (found, expected)) in run(&device).iter().zip(&expected).enumerate() {
                assert_close(found, expected, &format!("mixer {index}, step {step}"));
            }
        }
    }
}

#[test]
fn the_delta_rule_agrees_with_the_cpu() {
    let steps = [
        vec![span(0, 0..37)],
        vec![span(1, 0..5), span(0, 37..38)],
        vec![span(0, 38..39), span(1, 5..6)],
        vec![span(1, 0..18)],
    ];
    for (block, device) in crate::conformance::mixers::delta_rules(HIDDEN)
        .into_iter()
        .zip(test_devices())
    {
        let model = model(Block::Mixer(Mixer::DeltaRule(block)));
        let [found, expected] = [device, cpu()].map(|it| Standalone::load(&it, &model).unwrap());
        for (step, spans) in steps.iter().cloned().enumerate() {
            let batch = Batch { spans };
            let logits = [&found, &expected].map(|it| it.logits(&batch).unwrap());
            assert_close(&logits[0], &logits[1], &format!("step {step}"));
        }
    }
}

#[test]
fn open_steps_share_a_sequence_while_its_cache_grows() {
    let model = model_of(attention(2, 1, 16));
    let run = |device: &Device| {
        let decoder = Standalone::load(device, &model).unwrap();
        let begin = |positions| {
            let span = Span {
                pages: vec![0, 1, 100],
                ..span(0, positions)
            };
            let mut step = decoder.begin(&Batch { spans: vec![span] }).unwrap();
            assert_eq!(step.advance().unwrap(), Stop::Head);
            step
        };
        let (first, second) = (begin(0..50), begin(50..90));
        [second.final_rows().unwrap(), first.final_rows().unwrap()]
    };
    let expected = run(&cpu());
    for device in test_devices() {
        run(&device)
            .iter()
            .zip(&expected)
            .for_each(|(a, b)| assert_close(a, b, "an open step"));
    }
}

#[test]
fn every_page_and_state_is_usable_past_the_size_of_one_buffer() {
    let small = |abilities| Abilities {
        binding: 1 << 20,
        portion: 128 << 10,
        ..abilities
    };
    let Some(gpu) = open(None, small) else {
        return;
    };
    let sinks = Some(values(11, 4, 3.0));
    let mamba = crate::conformance::checkpoints::fixtures().join("tiny/nemotron_h");
    let mamba = Arc::new(Model::open(&mamba, &OpenOptions::default()).unwrap());
    // The first model's buffers hold 64 pages each.
    let placed = |sequence: u32, pages: &[u32], positions| Span {
        pages: pages.into(),
        state: 600 * sequence,
        tokens: span(sequence, Range::clone(&positions))
            .tokens
            .iter()
            .map(|id| id % 64)
            .collect(),
        ..span(sequence, positions)
    };
    let (scattered, far) = ([3, 280, 63, 64, 160, 0, 161, 162, 65, 4], [800, 801]);
    let steps = [
        vec![placed(0, &scattered, 0..20)],
        vec![placed(1, &far, 0..33)],
        vec![placed(1, &far, 33..34)],
        vec![placed(0, &scattered, 20..150), placed(1, &far, 34..40)],
        vec![placed(0, &scattered, 150..290)],
        vec![placed(0, &scattered, 290..291), placed(1, &far, 40..41)],
    ];
    assert!(600 * mamba.state_bytes() > 2 << 20);
    for model in [
        model_of(Attention {
            sinks,
            ..attention(4, 2, 64)
        }),
        mamba,
    ] {
        let run = |device: &Device| {
            let model = Standalone::load(device, &model).unwrap();
            steps
                .clone()
                .map(|spans| model.logits(&Batch { spans }).unwrap())
        };
        let found = run(&Device(Arc::new(gpu.clone())));
        let in_one_buffer = run(&test_devices()[0]);
        for (step, (found, expected)) in found.iter().zip(&in_one_buffer).enumerate() {
            assert_close(found, expected, &format!("{}, step {step}", model.family()));
        }
    }
}

#[test]
fn routes_of_many_experts_agree_with_the_cpu() {
    let sigmoid = Scoring::Sigmoid {
        selection_bias: values(12, 300, 0.1),
    };
    for (scoring, normalize) in [
        (Scoring::Softmax, false),
        (Scoring::Softmax, true),
        (sigmoid.clone(), true),
        (sigmoid, false),
    ] {
        let has_all = !normalize && matches!(scoring, Scoring::Sigmoid { .. });
        // Each score comes twice, so that there are ties to break.
        let scores = linear(Format::F32, 13, 150, HIDDEN)
            .weight
            .to_values()
            .unwrap()
            .repeat(2);
        let scores = [scores, values(16, usize::from(has_all) * 2 * HIDDEN, 0.1)].concat();
        let scores = Matrix::from_values(Format::F32, scores.len() / HIDDEN, HIDDEN, &scores);
        let model = model(Block::FeedForward(FeedForward {
            norm: norm(14, HIDDEN),
            router: Some(Router {
                norm: has_all.then(|| norm(17, HIDDEN)),
                scoring,
                groups: has_all.then_some(ExpertGroups { count: 6, used: 2 }),
                normalize,
                scale: 2.5,
                expert_scales: has_all.then(|| values(18, 300, 1.0)),
                shared: 2,
                gates_shared: has_all,
                ..Router::new(scores.unwrap().into(), 7)
            }),
            experts: layer(Format::F32, 302, HIDDEN, 1),
        }));
        let run = |device: &Device| {
            let batch = Batch {
                spans: vec![span(0, 0..6)],
            };
            let mut step = Standalone::load(device, &model)
                .unwrap()
                .begin(&batch)
                .unwrap();
            assert_eq!(step.advance().unwrap(), Stop::FeedForward(0));
            let (rows, routes) = step.route().unwrap();
            step.add(&Rows::new(HIDDEN, values(15, 6 * HIDDEN, 0.1)).unwrap())
                .unwrap();
            let mut routes = routes.all().to_vec();
            routes
                .chunks_mut(9)
                .for_each(|row| row.sort_by_key(|route| route.expert));
            let experts: Vec<_> = routes.iter().map(|route| route.expert).collect();
            let weights = Rows::new(1, routes.iter().map(|route| route.weight).collect()).unwrap();
            (experts, [rows, weights, step.final_rows().unwrap()])
        };
        let (experts, expected) = run(&cpu());
        for (chosen, found) in test_devices().iter().map(run) {
            assert_eq!(chosen, experts);
            found
                .iter()
                .zip(&expected)
                .for_each(|(a, b)| assert_close(a, b, "routing"));
        }
    }
}
