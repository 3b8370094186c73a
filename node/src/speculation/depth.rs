//! How many tokens of a draft are worth checking.

use super::costs::Curve;

/// A draft must promise this much more than a plain step, since costs and chances are estimates.
const MARGIN: f64 = 1.03;

/// What a sequence pays for a draft, in plain steps.
#[derive(Clone, Copy)]
pub(super) struct Price {
    pub curve: Curve,
    /// For making each token.
    pub per_token: f64,
    /// Present with a recurrent state, which a rejection leaves where it was before the step: the
    /// accepted tokens that this step computes again.
    pub replayed: Option<usize>,
}

#[derive(Clone, Copy)]
pub(super) struct Choice {
    pub depth: usize,
    /// The tokens that are expected in the time of a plain step.
    pub speed: f64,
}

impl Price {
    /// What one more row costs.
    pub(super) fn per_row(&self) -> f64 {
        let last = self.curve.len() - 1;
        (self.curve[last] - 1.0) / last as f64
    }

    /// The fastest depth for a draft with these `chances`, of at least `least` if it is that long.
    pub(super) fn choose(&self, chances: &[f64], least: usize) -> Choice {
        let replayed = self.replayed.unwrap_or(0);
        let mut best = Choice {
            depth: 0,
            speed: MARGIN / self.curve[replayed],
        };
        let (mut tokens, mut reach, mut replays) = (1.0, 1.0, 0.0);
        for ((depth, chance), step) in (1..).zip(chances).zip(&self.curve[replayed + 1..]) {
            if self.replayed.is_some() {
                replays += reach * (1.0 - chance) * (replayed + depth) as f64;
            }
            reach *= chance;
            tokens += reach;
            let cost = step + depth as f64 * self.per_token + replays * self.per_row();
            let speed = tokens / cost;
            if depth <= least || speed > best.speed {
                best = Choice { depth, speed };
            }
        }
        best
    }
}
