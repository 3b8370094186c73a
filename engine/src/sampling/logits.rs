//! Passes over a whole vocabulary.
//!
//! They use only additions, multiplications and comparisons, in a fixed order, so they give the
//! same bits on every processor. The system's `exp` would not.

use std::f32::consts::LOG2_E;

use super::lanes::{fold, widest};

/// Values that are summarised together, so that a search can skip them together.
pub(super) const BLOCK: usize = 1024;

/// The likeliest token, and the first of several that tie. NaN never wins.
pub fn argmax(logits: &[f32]) -> u32 {
    Peak::of(logits).token
}

/// Replaces each logit by `cap * tanh(logit / cap)`.
pub(crate) fn soft_cap(logits: &mut [f32], cap: f32) {
    let rate = -2.0 * LOG2_E / cap;
    widest(
        #[inline(always)]
        || {
            for logit in logits {
                let decay = exp2(rate * logit.abs());
                // The last term keeps a NaN.
                *logit = (cap * (1.0 - decay) / (1.0 + decay)).copysign(*logit) + 0.0 * *logit;
            }
        },
    );
}

/// `ln(sum(exp(logit)))`. A logit minus this is its token's log-probability.
pub fn log_sum_exp(logits: &[f32]) -> f32 {
    let Peak {
        logit: highest,
        saw_nan,
        ..
    } = Peak::of(logits);
    if saw_nan {
        return f32::NAN;
    }
    if highest.is_infinite() {
        return highest;
    }
    let mut weights = [0.0; BLOCK];
    let blocks = logits.chunks(BLOCK).map(|block| {
        let weights = &mut weights[..block.len()];
        weigh(block, highest, 1.0, weights);
        f64::from(sum(weights))
    });
    (f64::from(highest) + blocks.sum::<f64>().ln()) as f32
}

/// The `n` likeliest tokens, likeliest first, and in order of id where they tie. Tokens that are
/// masked with negative infinity are left out, so there may be fewer.
pub fn top_tokens(logits: &[f32], n: usize) -> Vec<u32> {
    if n == 0 {
        return Vec::new();
    }
    // Adding zero makes the two zeros tie.
    let logit = |token: &u32| logits[*token as usize] + 0.0;
    let likelier = |a: &u32, b: &u32| logit(b).total_cmp(&logit(a)).then(a.cmp(b));
    let mut best = Vec::new();
    let mut bar = f32::NEG_INFINITY;
    for (block, start) in logits.chunks(BLOCK).zip((0..).step_by(BLOCK)) {
        if highest(block) <= bar {
            continue;
        }
        best.extend(
            block
                .iter()
                .zip(start..)
                .filter(|(x, _)| **x > bar)
                .map(|(_, token)| token),
        );
        if best.len() / 2 >= n {
            bar = logit(best.select_nth_unstable_by(n - 1, likelier).1);
            best.truncate(n);
        }
    }
    best.sort_unstable_by(likelier);
    best.truncate(n);
    best
}

/// The highest logit.
pub(super) struct Peak {
    pub(super) token: u32,
    pub(super) logit: f32,
    pub(super) saw_nan: bool,
}

impl Peak {
    pub(super) fn of(logits: &[f32]) -> Self {
        let (mut start, mut logit, mut saw_nan) = (0, f32::NEG_INFINITY, false);
        for (index, block) in logits.chunks(BLOCK).enumerate() {
            let highest = highest(block);
            // A sum is the cheapest way to notice a NaN, though infinities can make one too.
            saw_nan |= sum(block).is_nan() && block.iter().any(|x| x.is_nan());
            if highest > logit {
                (start, logit) = (index * BLOCK, highest);
            }
        }
        let offset = logits[start..]
            .iter()
            .position(|&x| x == logit)
            .unwrap_or(0);
        Self {
            token: (start + offset) as u32,
            logit,
            saw_nan,
        }
    }
}

fn highest(values: &[f32]) -> f32 {
    fold(values, f32::NEG_INFINITY, higher)
}

pub(super) fn sum(values: &[f32]) -> f32 {
    fold(values, 0.0, |total, x| total + x)
}

/// One instruction, unlike `f32::max`. A NaN in `x` is ignored.
fn higher(best: f32, x: f32) -> f32 {
    if x > best { x } else { best }
}

/// Sets each weight to `exp((logit - highest) * scale)`.
pub(super) fn weigh(logits: &[f32], highest: f32, scale: f32, weights: &mut [f32]) {
    let scale = (scale * LOG2_E).min(f32::MAX);
    widest(
        #[inline(always)]
        move || {
            for (weight, logit) in weights.iter_mut().zip(logits) {
                *weight = exp2((logit - highest) * scale);
            }
        },
    );
}

/// `2^x` for `x <= 0`, to two parts in ten million. It is exactly 0 from -64 down, which keeps
/// masked tokens out and slow subnormal numbers away.
#[inline(always)]
fn exp2(x: f32) -> f32 {
    /// Adding this rounds to a whole number, and leaves that number in the lowest bits.
    const ROUNDER: f32 = 12_582_912.0;
    /// The Taylor series of `2^x`, highest power first.
    const SERIES: [f32; 6] = [
        1.540_353e-4,
        1.333_355_8e-3,
        9.618_129e-3,
        5.550_411e-2,
        0.240_226_5,
        std::f32::consts::LN_2,
    ];

    let x = higher(-64.0, x);
    let rounded = x + ROUNDER;
    let fraction = x - (rounded - ROUNDER);
    let series = SERIES[1..]
        .iter()
        .fold(SERIES[0], |sum, term| sum * fraction + term);
    let power = (series * fraction + 1.0)
        .to_bits()
        .wrapping_add(rounded.to_bits() << 23);
    if x > -64.0 {
        f32::from_bits(power)
    } else {
        0.0
    }
}
