//! Drawing from a distribution without sorting it.

use super::{
    Sampling,
    lanes::widest,
    logits::{BLOCK, sum, weigh},
};

/// SplitMix64. It is written out because a seed must mean the same in every release.
#[derive(Clone, Debug)]
struct Random(u64);

impl Random {
    /// A number from 0 up to but not including 1.
    fn fraction(&mut self) -> f64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((z ^ (z >> 31)) >> 11) as f64 / (1u64 << 53) as f64
    }
}

/// Draws by weight. Its buffers are kept from token to token.
#[derive(Clone, Debug)]
pub(super) struct Lottery {
    random: Random,
    weights: Vec<f32>,
    block_sums: Vec<f32>,
}

impl Lottery {
    pub(super) fn new(seed: u64) -> Self {
        Self {
            random: Random(seed),
            weights: Vec::new(),
            block_sums: Vec::new(),
        }
    }

    /// An index into `logits`, whose highest value is `highest`.
    ///
    /// Top-p is by rejection: an entry is in the nucleus if those ahead of it weigh less than the
    /// nucleus does. One that is not takes all those behind it out of the next draw, so each round
    /// about halves the weight that is outside.
    pub(super) fn draw(&mut self, logits: &[f32], highest: f32, options: &Sampling) -> usize {
        self.weights.resize(logits.len(), 0.0);
        weigh(
            logits,
            highest,
            1.0 / options.temperature,
            &mut self.weights,
        );
        let mut total = self.add_up();
        let nucleus = total * f64::from(options.top_p);
        if options.min_p > 0.0 {
            // The likeliest entry weighs exactly 1.
            clear(&mut self.weights, |weight| weight < options.min_p);
            total = self.add_up();
        }
        loop {
            let index = self.pick(total);
            if total <= nucleus {
                return index;
            }
            let drawn = self.weights[index];
            let (earlier, later) = self.weights.split_at_mut(index);
            clear(earlier, |weight| weight < drawn);
            clear(later, |weight| weight <= drawn);
            total = self.add_up();
            if total < nucleus || total == 0.0 {
                return index;
            }
        }
    }

    fn add_up(&mut self) -> f64 {
        self.block_sums.clear();
        self.block_sums.extend(self.weights.chunks(BLOCK).map(sum));
        self.block_sums.iter().copied().map(f64::from).sum()
    }

    fn pick(&mut self, total: f64) -> usize {
        let (block, rest) = locate(&self.block_sums, self.random.fraction() * total);
        let start = block * BLOCK;
        let end = self.weights.len().min(start + BLOCK);
        start + locate(&self.weights[start..end], rest).0
    }
}

fn clear(weights: &mut [f32], unwanted: impl Fn(f32) -> bool) {
    widest(
        #[inline(always)]
        move || {
            for weight in weights {
                // A conditional would become a masked store, which is slow on some processors.
                *weight *= f32::from(u8::from(!unwanted(*weight)));
            }
        },
    );
}

/// The entry that covers `point` when the weights are laid end to end, and how far into it the point
/// is. If rounding leaves the point past the end, the last entry that has any weight.
fn locate(weights: &[f32], mut point: f64) -> (usize, f64) {
    let mut found = (0, 0.0);
    for (index, &weight) in weights
        .iter()
        .enumerate()
        .filter(|(_, weight)| **weight > 0.0)
    {
        found = (index, point);
        point -= f64::from(weight);
        if point < 0.0 {
            break;
        }
    }
    found
}
