//! What more rows add to a step, as measured on the running plan.
//!
//! Costs are kept as parts of a plain step of as many sequences, which was timed shortly before. So
//! they stay true while contexts grow and the machine's speed drifts.

use std::{
    array::from_fn,
    collections::{HashMap, VecDeque},
    time::Duration,
};

use partita_engine::{Model, SHORT_SPAN_ROWS};

/// Plain steps whose median is the measure of the others, and the fewest that will do.
const PLAIN_STEPS: usize = 5;
const LEAST_PLAIN_STEPS: usize = 2;

/// After so many steps, the time of a plain step is out of date.
const FRESH_STEPS: u64 = 48;

/// What a measurement still counts for after each step. A cost that kept drafts away thus gives way
/// to the assumed one, and is measured again.
const KEPT: f64 = 0.99;

/// What the assumed cost counts for, and a measurement at another depth, beside one at this depth.
const PRIOR_WEIGHT: f64 = 0.04;
const NEIGHBOUR_WEIGHT: f64 = 0.1;

/// A row cannot cost much more than a step of its own. A step that says so was interrupted.
const MOST_PER_ROW: f64 = 1.25;

/// It is assumed at first that the rows of this many sequences take half of a step.
const HALF_LOAD: f64 = 8.0;

/// Where nothing may be timed: what leaving the kernels for one row costs, and each row beside the
/// weights that it reads.
const FIXED_START: f64 = 0.3;
const FIXED_PER_ROW: f64 = 0.04;

/// For each number of rows that every sequence adds to its one, the step's time in plain steps.
pub(super) type Curve = [f64; SHORT_SPAN_ROWS];

/// The curve of a model that is bound by reading its weights. It depends on no clock.
pub(super) fn fixed_curve(model: &Model) -> Curve {
    from_fn(|extra| match extra {
        0 => 1.0,
        _ => {
            let reading = model.bytes_read(1 + extra) / model.bytes_read(1);
            reading + FIXED_START + FIXED_PER_ROW * extra as f64
        }
    })
}

/// A weighted mean.
#[derive(Clone, Copy, Default)]
struct Mean {
    sum: f64,
    weight: f64,
}

impl Mean {
    fn add(&mut self, value: f64, weight: f64) {
        self.sum += value * weight;
        self.weight += weight;
    }

    fn fade(&mut self) {
        self.sum *= KEPT;
        self.weight *= KEPT;
    }

    fn or(self, prior: f64) -> f64 {
        (self.sum + prior * PRIOR_WEIGHT) / (self.weight + PRIOR_WEIGHT)
    }
}

/// What is known of steps with about the same number of sequences.
#[derive(Default)]
struct Class {
    /// The cost of one row of each sequence, by how many each adds.
    per_row: [Mean; SHORT_SPAN_ROWS],
    /// The cost of making one token for each sequence, by drafter.
    per_token: HashMap<usize, Mean>,
}

struct PlainStep {
    number: u64,
    sequences: usize,
    seconds: f64,
}

#[derive(Default)]
pub(super) struct StepCosts {
    steps: u64,
    /// The fresh ones, oldest first.
    plain: VecDeque<PlainStep>,
    /// By the logarithm of the number of sequences.
    classes: HashMap<u32, Class>,
}

impl StepCosts {
    /// Takes note of a step in which `sequences` decoded with `rows` rows in all.
    pub(super) fn time_step(&mut self, sequences: usize, rows: usize, time: Duration) {
        self.steps += 1;
        self.plain.retain(|it| it.number + FRESH_STEPS > self.steps);
        for class in self.classes.values_mut() {
            let means = class.per_row.iter_mut().chain(class.per_token.values_mut());
            means.for_each(Mean::fade);
        }
        if rows == sequences {
            return self.plain.push_back(PlainStep {
                number: self.steps,
                sequences,
                seconds: time.as_secs_f64(),
            });
        }
        let Some(steps) = self.in_plain_steps(sequences, time) else {
            return;
        };
        let extra = (rows - sequences) as f64 / sequences as f64;
        let depth = (extra.ceil() as usize).min(SHORT_SPAN_ROWS - 1);
        // A few rows among many sequences are lost in the noise.
        let weight = extra.min(1.0).powi(2);
        let per_row = ((steps - 1.0) / extra).clamp(0.0, MOST_PER_ROW);
        self.class(sequences).per_row[depth].add(per_row, weight);
    }

    /// Takes note that `drafter` has made `tokens` for a step of `sequences`.
    pub(super) fn time_draft(
        &mut self,
        drafter: usize,
        sequences: usize,
        tokens: usize,
        time: Duration,
    ) {
        if let Some(steps) = self.in_plain_steps(sequences, time).filter(|_| tokens > 0) {
            let per_token = (steps * sequences as f64 / tokens as f64).min(MOST_PER_ROW);
            let means = &mut self.class(sequences).per_token;
            means.entry(drafter).or_default().add(per_token, 1.0);
        }
    }

    /// A sequence that comes or goes changes what a plain step takes.
    pub(super) fn forget_plain_steps(&mut self) {
        self.plain.clear();
    }

    /// `None` if plain steps must be timed first.
    pub(super) fn curve(&self, sequences: usize) -> Option<Curve> {
        let class = self.classes.get(&sequences.ilog2());
        let measured = class.map(|it| it.per_row).unwrap_or_default();
        let is_known = measured.iter().any(|it| it.weight > 1.0);
        let prior = sequences as f64 / (sequences as f64 + HALF_LOAD);
        let cost = |extra: usize| {
            let mut mean = measured[extra];
            for other in measured {
                mean.sum += NEIGHBOUR_WEIGHT * other.sum;
                mean.weight += NEIGHBOUR_WEIGHT * other.weight;
            }
            1.0 + mean.or(prior) * extra as f64
        };
        (is_known || self.plain_seconds(sequences).is_some()).then(|| from_fn(cost))
    }

    /// The cost of one token from `drafter` for each of `sequences`, in plain steps.
    pub(super) fn per_token(&self, drafter: usize, sequences: usize, prior: f64) -> f64 {
        let class = self.classes.get(&sequences.ilog2());
        let measured = class.and_then(|it| it.per_token.get(&drafter));
        measured.map_or(prior, |it| it.or(prior))
    }

    fn class(&mut self, sequences: usize) -> &mut Class {
        self.classes.entry(sequences.ilog2()).or_default()
    }

    fn in_plain_steps(&self, sequences: usize, time: Duration) -> Option<f64> {
        let plain = self.plain_seconds(sequences).filter(|&it| it > 0.0)?;
        Some(time.as_secs_f64() / plain)
    }

    fn plain_seconds(&self, sequences: usize) -> Option<f64> {
        let alike = self.plain.iter().filter(|it| it.sequences == sequences);
        let mut recent = Vec::from_iter(alike.rev().take(PLAIN_STEPS).map(|it| it.seconds));
        recent.sort_by(f64::total_cmp);
        (recent.len() >= LEAST_PLAIN_STEPS).then(|| recent[(recent.len() - 1) / 2])
    }
}
