use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::*;

const MASKED: f32 = f32::NEG_INFINITY;

/// Logits with ties and masked tokens.
fn random_logits(random: &mut StdRng, count: usize) -> Vec<f32> {
    let mut logits: Vec<f32> = (0..count)
        .map(|_| match random.random_range(0..10) {
            0 => MASKED,
            1 => random.random_range(-9..9) as f32,
            _ => random.random_range(-30.0..9.0),
        })
        .collect();
    logits[random.random_range(0..count)] = 1.0;
    logits
}

fn ranked(logits: &[f32]) -> Vec<u32> {
    let mut tokens: Vec<u32> = (0..logits.len() as u32).collect();
    tokens.retain(|&token| logits[token as usize] > MASKED);
    tokens.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
    tokens
}

/// Each token's probability, by sorting.
fn naive_distribution(logits: &[f32], options: &Sampling) -> Vec<f64> {
    let mut tokens = ranked(logits);
    if options.top_k > 0 {
        tokens.truncate(options.top_k);
    }
    let weight = |token: u32| f64::from(logits[token as usize] / options.temperature).exp();
    let nucleus = tokens.iter().map(|&token| weight(token)).sum::<f64>() * f64::from(options.top_p);
    let (mut kept, mut total) = (vec![0.0; logits.len()], 0.0);
    for &token in &tokens {
        let too_rare = weight(token) < weight(tokens[0]) * f64::from(options.min_p);
        if total > 0.0 && (total >= nucleus || too_rare) {
            break;
        }
        kept[token as usize] = weight(token);
        total += weight(token);
    }
    kept.iter().map(|weight| weight / total).collect()
}

fn draws(options: &Sampling, prompt: &[u32], logits: &[f32], count: usize) -> Vec<u32> {
    let mut sampler = Sampler::new(options, prompt, logits.len()).unwrap();
    (0..count)
        .map(|_| sampler.sample(&mut logits.to_vec()).unwrap())
        .collect()
}

#[test]
fn passes_equal_naive_ones() {
    let mut random = StdRng::seed_from_u64(1);
    for count in [1, 2, 31, 32, 33, 1023, 1024, 1025, 5000] {
        let logits = random_logits(&mut random, count);
        let order = ranked(&logits);
        assert_eq!(argmax(&logits), order[0]);
        for n in [0, 1, 5, 300, usize::MAX] {
            assert_eq!(top_tokens(&logits, n), order[..n.min(order.len())]);
        }
        let exact = logits.iter().map(|&x| f64::from(x).exp()).sum::<f64>().ln();
        assert!(
            (f64::from(log_sum_exp(&logits)) - exact).abs() < 2e-6,
            "{count} logits"
        );
    }
    assert_eq!(argmax(&[f32::NAN, 1.0, f32::NAN]), 1);
    assert_eq!(log_sum_exp(&[MASKED; 3]), MASKED);
    assert!(log_sum_exp(&[0.0, f32::NAN]).is_nan());
}

#[test]
fn draws_follow_the_filtered_distribution() {
    const DRAWS: usize = 4000;
    let logits = random_logits(&mut StdRng::seed_from_u64(2), 1200);
    for (temperature, top_k, top_p, min_p) in [
        (1.0, 0, 1.0, 0.0),
        (0.6, 7, 1.0, 0.0),
        (1.5, 0, 0.4, 0.0),
        (1.0, 0, 1.0, 0.3),
        (2.0, 40, 0.8, 0.2),
        (1.0, 0, 0.0, 0.0),
    ] {
        let options = Sampling {
            temperature,
            top_k,
            top_p,
            min_p,
            ..Sampling::default()
        };
        let mut counts = vec![0.0; logits.len()];
        for token in draws(&options, &[], &logits, DRAWS) {
            counts[token as usize] += 1.0;
        }
        for (count, probability) in counts.iter().zip(naive_distribution(&logits, &options)) {
            let expected = probability * DRAWS as f64;
            let allowed = if probability == 0.0 {
                0.0
            } else {
                4.0 * expected.sqrt() + 2.0
            };
            assert!(
                (count - expected).abs() <= allowed,
                "{options:?}: {count} for {expected}"
            );
        }
    }
}

#[test]
fn top_p_breaks_ties_by_id() {
    let tokens = draws(
        &Sampling {
            top_p: 0.5,
            ..Sampling::default()
        },
        &[],
        &[0.0; 4],
        100,
    );
    assert_eq!(
        (tokens.iter().min(), tokens.iter().max()),
        (Some(&0), Some(&1))
    );
}

/// Among 65,536 equal logits, a token is the top of SplitMix64's published output for seed 0.
#[test]
fn a_seed_keeps_its_meaning() {
    assert_eq!(
        draws(&Sampling::default(), &[], &vec![0.0; 1 << 16], 3),
        [0xe220, 0x6e78, 0x06c4]
    );
}

#[test]
fn a_tiny_temperature_is_greedy() {
    let options = Sampling {
        temperature: 1e-44,
        ..Sampling::default()
    };
    assert_eq!(draws(&options, &[], &[1.0, 1.001, MASKED], 20), [1; 20]);
}

#[test]
fn penalties_and_bias_move_the_choice() {
    let logits = [3.0, 2.5, 0.0];
    let frequency = Sampling {
        frequency_penalty: 2.0,
        ..Sampling::greedy()
    };
    assert_eq!(draws(&frequency, &[0], &logits, 5), [0, 1, 0, 1, 2]);
    let presence = Sampling {
        presence_penalty: 2.0,
        ..Sampling::greedy()
    };
    assert_eq!(draws(&presence, &[0], &logits, 4), [0, 1, 0, 0]);
    let repetition = Sampling {
        repetition_penalty: 2.0,
        ..Sampling::greedy()
    };
    assert_eq!(draws(&repetition, &[0], &logits, 2), [1, 0]);
    assert_eq!(draws(&repetition, &[0], &[-1.0, -1.5], 1), [1]);
    let bias = Sampling {
        logit_bias: vec![(0, MASKED), (2, 2.6)],
        ..Sampling::greedy()
    };
    assert_eq!(draws(&bias, &[], &logits, 1), [2]);
}

#[test]
fn bad_options_are_refused_by_name() {
    let base = Sampling::default;
    for (name, options) in [
        (
            "temperature",
            Sampling {
                temperature: -1.0,
                ..base()
            },
        ),
        (
            "temperature",
            Sampling {
                temperature: f32::NAN,
                ..base()
            },
        ),
        (
            "top_p",
            Sampling {
                top_p: 1.5,
                ..base()
            },
        ),
        (
            "min_p",
            Sampling {
                min_p: -0.1,
                ..base()
            },
        ),
        (
            "frequency_penalty",
            Sampling {
                frequency_penalty: 3.0,
                ..base()
            },
        ),
        (
            "presence_penalty",
            Sampling {
                presence_penalty: f32::INFINITY,
                ..base()
            },
        ),
        (
            "repetition_penalty",
            Sampling {
                repetition_penalty: 0.0,
                ..base()
            },
        ),
        (
            "logit_bias",
            Sampling {
                logit_bias: vec![(4, 1.0)],
                ..base()
            },
        ),
        (
            "logit_bias",
            Sampling {
                logit_bias: vec![(1, f32::NAN)],
                ..base()
            },
        ),
    ] {
        assert!(
            Sampler::new(&options, &[], 4)
                .unwrap_err()
                .to_string()
                .starts_with(name)
        );
    }
    assert!(
        Sampler::new(&base(), &[4], 4)
            .unwrap_err()
            .to_string()
            .contains("token 4")
    );
}

#[test]
fn bad_logits_are_an_error() {
    for options in [Sampling::greedy(), Sampling::default()] {
        let mut sampler = Sampler::new(&options, &[], 1000).unwrap();
        for (place, bad) in [
            (0, f32::NAN),
            (700, f32::NAN),
            (999, f32::NAN),
            (5, f32::INFINITY),
        ] {
            let mut logits = vec![0.0; 1000];
            logits[place] = bad;
            assert!(
                sampler
                    .sample(&mut logits)
                    .unwrap_err()
                    .to_string()
                    .contains("NaN")
            );
        }
        assert!(
            sampler
                .sample(&mut [MASKED; 1000])
                .unwrap_err()
                .to_string()
                .contains("banned")
        );
        assert!(sampler.sample(&mut [0.0; 999]).is_err());
    }
}
