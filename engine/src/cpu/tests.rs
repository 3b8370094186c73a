//! The device as a whole, and its blocks against plain f64 loops.

use std::sync::Arc;

use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};

use super::test_devices;
use crate::{decoder::Standalone, grouped::naive, model::*, *};

crate::conformance::suite!(test_devices);
crate::conformance::suite!(test_devices;
    checkpoints::short_spans_give_the_bits_of_single_tokens => short_spans,
);

const HIDDEN: usize = 24;
const TOKENS: usize = 300;

fn values(rng: &mut ChaCha8Rng, count: usize, range: std::ops::Range<f32>) -> Vec<f32> {
    (0..count)
        .map(|_| rng.random_range(range.clone()))
        .collect()
}

fn linear(rng: &mut ChaCha8Rng, outputs: usize, inputs: usize) -> Linear {
    let bound = 2.0 / (inputs as f32).sqrt();
    let weights = values(rng, outputs * inputs, -bound..bound);
    let weight = Matrix::from_values(Format::F32, outputs, inputs, &weights).unwrap();
    Linear {
        weight,
        bias: Some(values(rng, outputs, -0.5..0.5)),
    }
}

fn norm(rng: &mut ChaCha8Rng, size: usize) -> Norm {
    Norm {
        gain: values(rng, size, 0.5..1.5),
        epsilon: 1e-5,
    }
}

/// Normalises runs of `size`, and repeats the gain if it is shorter than `x`.
fn normalized(norm: &Norm, x: &[f64], size: usize) -> Vec<f64> {
    let runs = x.chunks(size).flat_map(|run| {
        let mean = run.iter().map(|x| x * x).sum::<f64>() / size as f64;
        run.iter()
            .map(move |x| x / (mean + f64::from(norm.epsilon)).sqrt())
    });
    runs.zip(norm.gain.iter().cycle())
        .map(|(x, &gain)| x * f64::from(gain))
        .collect()
}

/// Feeds one sequence through a model of one block, in steps of many sizes.
fn check(mixer: Mixer, tolerance: f64, naive: impl Fn(&[Vec<f64>]) -> Vec<Vec<f64>>) {
    let rng = &mut ChaCha8Rng::seed_from_u64(1);
    let embedded = values(rng, TOKENS * HIDDEN, -1.0..1.0);
    let embedding = Matrix::from_values(Format::F32, TOKENS, HIDDEN, &embedded).unwrap();
    let model = Arc::new(Model {
        family: "test",
        files: Default::default(),
        logit_cap: None,
        mtp: None,
        context: TOKENS,
        stop_tokens: Vec::new(),
        sampling: Default::default(),
        head: embedding.clone(),
        embedding,
        embedding_scale: 1.0,
        ngram_table: None,
        blocks: vec![vec![Block::Mixer(mixer)]],
        residual_scale: 1.0,
        final_norm: norm(rng, HIDDEN),
    });
    let x: Vec<Vec<f64>> = embedded
        .chunks(HIDDEN)
        .map(|row| row.iter().map(|&x| x.into()).collect())
        .collect();
    let outputs = naive(&x);
    let expected = x.iter().zip(&outputs).flat_map(|(x, y)| {
        let residual: Vec<_> = x.iter().zip(y).map(|(x, y)| x + y).collect();
        normalized(&model.final_norm, &residual, HIDDEN)
    });
    let expected: Vec<_> = expected.collect();

    for device in test_devices() {
        let decoder = Standalone::load(&device, &model).unwrap();
        let step = |start: usize, end: usize| {
            let (tokens, pages) = (
                (start as u32..end as u32).collect(),
                (0..10).rev().collect(),
            );
            let span = Span {
                tokens,
                start,
                pages,
                state: 3,
                outputs: end - start,
                ..Span::default()
            };
            let mut step = decoder.begin(&Batch { spans: vec![span] }).unwrap();
            assert_eq!(step.advance().unwrap(), Stop::Head);
            step.final_rows().unwrap().into_values()
        };
        // What an earlier sequence left in the pages and the state must not matter.
        step(0, 70);
        let cuts = [0, 1, 2, 33, 64, 65, 290, 291, 293, TOKENS];
        let found: Vec<_> = cuts
            .windows(2)
            .flat_map(|cut| step(cut[0], cut[1]))
            .collect();
        assert_eq!(found.len(), expected.len());
        for (index, (found, expected)) in found.into_iter().zip(&expected).enumerate() {
            let (error, position) = ((f64::from(found) - expected).abs(), index / HIDDEN);
            assert!(
                error <= tolerance,
                "{device:?}: position {position} is off by {error}"
            );
        }
        assert!(device.progress() > 0);
    }
}

fn naive_attention(block: &Attention, x: &[Vec<f64>]) -> Vec<Vec<f64>> {
    let size = block.head_size;
    let project = |which: usize| -> Vec<Vec<f64>> {
        let linear = [&block.query, &block.key, &block.value][which];
        let row = |(position, x): (usize, &Vec<f64>)| {
            let mut y = naive::linear(linear, &normalized(&block.norm, x, HIDDEN));
            if let Some(norm) = block
                .query_key_norms
                .as_ref()
                .and_then(|norms| norms.get(which))
            {
                y = normalized(norm, &y, norm.gain.len());
            }
            let Some(rope) = block.rope.as_ref().filter(|_| which < 2) else {
                return y;
            };
            let rotated = |index: usize| {
                let angle = position as f64 * f64::from(rope.frequencies[index % (size / 2)]);
                let first_half = index % size < size / 2;
                let other = if first_half {
                    -y[index + size / 2]
                } else {
                    y[index - size / 2]
                };
                f64::from(rope.magnitude) * (y[index] * angle.cos() + other * angle.sin())
            };
            (0..y.len()).map(rotated).collect()
        };
        x.iter().enumerate().map(row).collect()
    };
    let [queries, keys, values] = [0, 1, 2].map(project);
    let head = |position: usize, head: usize| -> Vec<f64> {
        let start = head / (block.heads / block.kv_heads) * size;
        let seen = (position + 1).saturating_sub(block.window.unwrap_or(TOKENS))..position + 1;
        let weight = |key: &Vec<f64>| {
            let dot = (0..size).map(|i| queries[position][head * size + i] * key[start + i]);
            (dot.sum::<f64>() * f64::from(block.scale)).exp()
        };
        let weights: Vec<_> = keys[seen.clone()].iter().map(weight).collect();
        let sink = block
            .sinks
            .as_ref()
            .map_or(0.0, |sinks| f64::from(sinks[head]).exp());
        let total = weights.iter().sum::<f64>() + sink;
        let terms = |i| {
            weights
                .iter()
                .zip(&values[seen.clone()])
                .map(move |(w, v)| w * v[start + i])
        };
        (0..size).map(|i| terms(i).sum::<f64>() / total).collect()
    };
    let heads = |position| {
        (0..block.heads)
            .flat_map(|h| head(position, h))
            .collect::<Vec<_>>()
    };
    (0..x.len())
        .map(|position| naive::linear(&block.output, &heads(position)))
        .collect()
}

#[test]
fn attention_equals_the_naive_block() {
    let rng = &mut ChaCha8Rng::seed_from_u64(0);
    // The lengths of the query and key norms: none, one head's, or all heads'.
    for (heads, kv_heads, head_size, window, norms) in [
        (2, 2, 32, None, None),
        (3, 1, 40, None, Some([40, 40])),
        (4, 2, 6, Some(41), Some([24, 12])),
        (2, 1, 64, Some(1), None),
    ] {
        let frequencies = values(rng, head_size / 2, 0.0..1.0);
        let linears = [
            linear(rng, heads * head_size, HIDDEN),
            linear(rng, kv_heads * head_size, HIDDEN),
            linear(rng, kv_heads * head_size, HIDDEN),
            linear(rng, HIDDEN, heads * head_size),
        ];
        let block = Attention {
            query_key_norms: norms.map(|sizes| sizes.map(|size| norm(rng, size))),
            rope: (heads > 2).then_some(Rope {
                frequencies,
                magnitude: 1.1,
            }),
            window,
            sinks: (heads > 2).then(|| values(rng, heads, -1.0..4.0)),
            ..Attention::new(norm(rng, HIDDEN), linears, head_size)
        };
        // Keys and values are rounded to f16.
        check(Mixer::Attention(block.clone()), 4e-3, |x| {
            naive_attention(&block, x)
        });
    }
}

fn silu(x: f64) -> f64 {
    x / (1.0 + (-x).exp())
}

/// For the last of `rows`, whose channels start at the column `first`.
fn naive_convolution(convolution: &Linear, rows: &[Vec<f64>], first: usize) -> Vec<f64> {
    let taps = convolution.weight.to_values().unwrap();
    let convolve = |(channel, taps): (usize, &[f32])| {
        let inputs = rows.iter().rev().map(|row| row[first + channel]);
        let sum: f64 = taps
            .iter()
            .rev()
            .zip(inputs)
            .map(|(&tap, x)| f64::from(tap) * x)
            .sum();
        silu(
            sum + convolution
                .bias
                .as_ref()
                .map_or(0.0, |bias| bias[channel].into()),
        )
    };
    taps.chunks(convolution.weight.columns())
        .enumerate()
        .map(convolve)
        .collect()
}

fn naive_mamba(block: &Mamba, x: &[Vec<f64>]) -> Vec<Vec<f64>> {
    let Mamba {
        heads,
        head_size,
        groups,
        state_size,
        ..
    } = *block;
    let inner = heads * head_size;
    let project = |x: &Vec<f64>| naive::linear(&block.input, &normalized(&block.norm, x, HIDDEN));
    let projected: Vec<_> = x.iter().map(project).collect();
    let mut state = vec![0.0; inner * state_size];
    let token = |time: usize| {
        let xbc = naive_convolution(&block.convolution, &projected[..=time], inner);
        let scan = |(i, state): (usize, &mut [f64])| {
            let head = i / head_size;
            let step = projected[time][inner + xbc.len() + head] + f64::from(block.step_bias[head]);
            let step = step
                .exp()
                .ln_1p()
                .clamp(block.step_limit[0].into(), block.step_limit[1].into());
            let b = &xbc[inner + head / (heads / groups) * state_size..];
            let mut y = f64::from(block.skip[head]) * xbc[i];
            for (n, state) in state.iter_mut().enumerate() {
                *state =
                    (step * f64::from(block.decay[head])).exp() * *state + step * xbc[i] * b[n];
                y += *state * b[groups * state_size + n];
            }
            y * silu(projected[time][i])
        };
        let y: Vec<_> = state.chunks_mut(state_size).enumerate().map(scan).collect();
        naive::linear(
            &block.output,
            &normalized(&block.gated_norm, &y, inner / groups),
        )
    };
    (0..x.len()).map(token).collect()
}

#[test]
fn mamba_equals_the_naive_block() {
    let rng = &mut ChaCha8Rng::seed_from_u64(0);
    for (heads, head_size, groups, state_size, taps) in [(4, 40, 2, 7, 4), (3, 5, 1, 16, 1)] {
        let inner = heads * head_size;
        let channels = inner + 2 * groups * state_size;
        let block = Mamba {
            norm: norm(rng, HIDDEN),
            input: linear(rng, inner + channels + heads, HIDDEN),
            convolution: linear(rng, channels, taps),
            heads,
            head_size,
            groups,
            state_size,
            step_bias: values(rng, heads, -2.0..1.0),
            step_limit: [0.05, 1.5],
            decay: values(rng, heads, -1.0..-0.01),
            skip: values(rng, heads, 0.5..1.5),
            gated_norm: norm(rng, inner),
            output: linear(rng, HIDDEN, inner),
        };
        check(Mixer::Mamba(block.clone()), 1e-4, |x| {
            naive_mamba(&block, x)
        });
    }
}

fn naive_delta_rule(block: &DeltaRule, x: &[Vec<f64>]) -> Vec<Vec<f64>> {
    let DeltaRule {
        heads,
        head_size,
        key_size,
        ..
    } = *block;
    let x: Vec<_> = x
        .iter()
        .map(|x| normalized(&block.norm, x, HIDDEN))
        .collect();
    let projected: Vec<_> = x.iter().map(|x| naive::linear(&block.input, x)).collect();
    let unit = |x: &[f64]| -> Vec<f64> {
        let length = (x.iter().map(|x| x * x).sum::<f64>() + 1e-6).sqrt();
        x[..key_size].iter().map(|x| x / length).collect()
    };
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let (mut state, decays) = (
        vec![0.0; block.inner() * key_size],
        block.decay.len() / heads,
    );
    let token = |time: usize| {
        let qkv = naive_convolution(&block.convolution, &projected[..=time], 0);
        let rates = naive::linear(&block.rates, &x[time]);
        let scan = |(i, column): (usize, &mut [f64])| {
            let head = i / head_size;
            let keys = &qkv[head / block.run % block.key_heads * key_size..];
            let (q, k) = (
                unit(&keys[..key_size]),
                unit(&keys[block.key_width()..][..key_size]),
            );
            for (n, value) in column.iter_mut().enumerate() {
                let at = head * decays + n % decays;
                let step = (rates[heads + at] + f64::from(block.step_bias[at]))
                    .exp()
                    .ln_1p();
                *value *= (step * f64::from(block.decay[at])).exp();
            }
            let error = qkv[2 * block.key_width() + i] - dot(&k, column);
            for (value, k) in column.iter_mut().zip(k) {
                *value += k * error / (1.0 + (-rates[head]).exp());
            }
            dot(&q, column) / (key_size as f64).sqrt()
        };
        let y: Vec<_> = state.chunks_mut(key_size).enumerate().map(scan).collect();
        let gates = naive::linear(&block.gate, &x[time]).into_iter().map(silu);
        let y = normalized(&block.gated_norm, &y, head_size)
            .into_iter()
            .zip(gates);
        naive::linear(
            &block.output,
            &y.map(|(y, gate)| y * gate).collect::<Vec<_>>(),
        )
    };
    (0..x.len()).map(token).collect()
}

#[test]
fn the_delta_rule_equals_the_naive_block() {
    for block in crate::conformance::mixers::delta_rules(HIDDEN) {
        check(Mixer::DeltaRule(block.clone()), 1e-4, |x| {
            naive_delta_rule(&block, x)
        });
    }
}

#[test]
fn a_pool_needs_a_thread() {
    let error = Device::cpu(CpuOptions {
        threads: 0,
        spin: true,
    })
    .unwrap_err();
    assert!(error.to_string().contains("1 to 1024 threads, not 0"));
}

crate::conformance::suite!(super::test_devices;
    sparse::short_spans_give_the_bits_of_single_tokens => sparse_short_spans,
    sparse::gguf_agrees_with_transformers => sparse_gguf,
    sparse::long_contexts_agree => sparse_long_contexts,
);
