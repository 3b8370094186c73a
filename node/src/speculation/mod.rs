//! Speculative decoding: which tokens to guess, so that one step can check several.
//!
//! The scheduler samples each position as it would without a draft, and accepts a guess only if it
//! is that very token. So nothing here can change an answer; it only decides what is worth a try.

mod acceptance;
mod costs;
mod depth;
mod drafter;
mod mode;
mod model;
mod ngram;
#[cfg(any(test, feature = "testing"))]
mod scripted;
#[cfg(test)]
mod tests;

use std::time::Duration;

use costs::{Curve, StepCosts};
use depth::Price;
pub(crate) use drafter::{Context, Drafter, FinalRows};
use drafter::{Guess, Order};
pub use mode::Speculate;
pub(crate) use model::ModelDrafter;
pub(crate) use ngram::Ngrams;
use partita_engine::{Model, SHORT_SPAN_ROWS};
#[cfg(any(test, feature = "testing"))]
pub(crate) use scripted::Scripted;
use tokio::time::Instant;

use crate::Result;

/// The most guesses that one step checks for a sequence.
const MAX_DEPTH: usize = SHORT_SPAN_ROWS - 1;

/// A step is sent behind others that are still being checked if it is this likely to be of use.
const LEAST_CHANCE_AHEAD: f64 = 0.6;

/// A sequence whose next step is due.
pub(crate) struct Candidate<'a> {
    pub context: Context<'a>,
    /// The most guesses that it has room for.
    pub room: usize,
    /// See [`Price::replayed`].
    pub replayed: Option<usize>,
}

/// The default one drafts nothing.
#[derive(Default)]
pub(crate) struct Speculator {
    drafters: Vec<Box<dyn Drafter>>,
    /// So many guesses are checked whether or not they pay.
    least_depth: usize,
    costs: StepCosts,
    fixed_curve: Curve,
    /// A GPU's rounding depends on the rows of a step. There, the same seed gives the same bits
    /// only if a lone sequence's depth depends on no clock.
    uses_gpu: bool,
}

impl Speculator {
    pub(crate) fn new(model: &Model, drafters: Vec<Box<dyn Drafter>>, least_depth: usize) -> Self {
        Self {
            drafters,
            least_depth,
            fixed_curve: costs::fixed_curve(model),
            ..Self::default()
        }
    }

    pub(crate) fn is_off(&self) -> bool {
        self.drafters.is_empty()
    }

    /// Whether its calls run a model, which may take long.
    pub(crate) fn computes(&self) -> bool {
        self.drafters.iter().any(|it| it.cost() > 0.0)
    }

    pub(crate) fn needs_final_rows(&self) -> bool {
        self.drafters.iter().any(|it| it.needs_final_rows())
    }

    /// Steps have other costs from now on.
    pub(crate) fn change_plan(&mut self, uses_gpu: bool) {
        (self.costs, self.uses_gpu) = (StepCosts::default(), uses_gpu);
    }

    /// Takes note of a step in which `sequences` decoded with `rows` rows in all.
    pub(crate) fn time_step(&mut self, sequences: usize, rows: usize, time: Duration) {
        self.costs.time_step(sequences, rows, time);
    }

    /// Takes note that a sequence has come or gone.
    pub(crate) fn change_load(&mut self) {
        self.costs.forget_plain_steps();
    }

    /// See [`Drafter::follow`].
    pub(crate) fn follow(&mut self, context: Context, rows: Option<&FinalRows>) {
        self.drafters
            .retain_mut(|it| it.follow(context, rows).inspect_err(give_up).is_ok());
    }

    pub(crate) fn retain(&mut self, running: &[u64]) {
        self.drafters.iter_mut().for_each(|it| it.retain(running));
    }

    /// The guesses that the next step should check, for each of the sequences that it will hold.
    pub(crate) fn draft(&mut self, candidates: &[Candidate]) -> Vec<Vec<u32>> {
        let mut drafts = vec![Vec::new(); candidates.len()];
        let Some(curve) = self.curve(candidates.len()) else {
            return drafts;
        };
        let choose = |candidate| self.choose_drafter(candidate, curve, candidates.len());
        let chosen = Vec::from_iter(candidates.iter().map(choose));
        for drafter in (0..self.drafters.len()).rev() {
            let own = chosen.iter().enumerate().filter_map(|(index, chosen)| {
                let (_, order) = chosen.filter(|(chosen, _)| *chosen == drafter)?;
                Some((index, order))
            });
            let (indices, orders): (Vec<_>, Vec<_>) = own.unzip();
            let Ok(made) = self
                .make(drafter, &orders, candidates.len())
                .inspect_err(give_up)
            else {
                self.drafters.remove(drafter);
                continue;
            };
            for (index, guesses) in indices.into_iter().zip(made) {
                // What they took to make is spent by now.
                let price = Price {
                    curve,
                    per_token: 0.0,
                    replayed: candidates[index].replayed,
                };
                let chances = Vec::from_iter(guesses.iter().map(|it| it.chance));
                let depth = price.choose(&chances, self.least_depth).depth;
                drafts[index].extend(guesses[..depth].iter().map(|it| it.token));
            }
        }
        drafts
    }

    /// Up to `room` guesses to follow `unchecked` ones, for a stage that would otherwise be idle.
    pub(crate) fn draft_ahead(
        &mut self,
        context: Context,
        unchecked: &[u32],
        room: usize,
    ) -> Vec<u32> {
        let order = Order {
            context,
            depth: unchecked.len() + room,
            least_chance: 0.0,
        };
        for drafter in self.drafters.iter_mut().filter(|it| it.cost() == 0.0) {
            let guesses = drafter.draft(&[order]).unwrap_or_default().concat();
            let mut tokens = Vec::from_iter(guesses.iter().map(|it| it.token));
            let needed = guesses.iter().take(unchecked.len() + 1);
            let chance: f64 = needed.map(|it| it.chance).product();
            if tokens.starts_with(unchecked) && chance >= LEAST_CHANCE_AHEAD {
                return tokens.split_off(unchecked.len());
            }
        }
        Vec::new()
    }

    fn is_timed(&self, sequences: usize) -> bool {
        sequences > 1 || !self.uses_gpu
    }

    fn curve(&self, sequences: usize) -> Option<Curve> {
        match sequences {
            0 => None,
            _ if self.least_depth < MAX_DEPTH && self.is_timed(sequences) => {
                self.costs.curve(sequences)
            }
            _ => Some(self.fixed_curve),
        }
    }

    /// The drafter that promises the most, if any pays, and what to ask of it.
    fn choose_drafter<'a>(
        &self,
        candidate: &Candidate<'a>,
        curve: Curve,
        sequences: usize,
    ) -> Option<(usize, Order<'a>)> {
        let offers = self.drafters.iter().enumerate().map(|(index, drafter)| {
            let price = Price {
                curve,
                per_token: match self.is_timed(sequences) {
                    true => self.costs.per_token(index, sequences, drafter.cost()),
                    false => drafter.cost(),
                },
                replayed: candidate.replayed,
            };
            let chances = drafter.forecast(candidate.context, candidate.room);
            (index, price, price.choose(&chances, self.least_depth))
        });
        let paying = offers.filter(|(.., choice)| choice.depth > 0);
        let (index, price, choice) = paying.max_by(|a, b| a.2.speed.total_cmp(&b.2.speed))?;
        let order = Order {
            context: candidate.context,
            depth: candidate.room,
            least_chance: (price.per_row() + price.per_token) * choice.speed,
        };
        Some((index, order))
    }

    /// Has `drafter` fill `orders` for a step of `sequences`, and times it.
    fn make(
        &mut self,
        drafter: usize,
        orders: &[Order],
        sequences: usize,
    ) -> Result<Vec<Vec<Guess>>> {
        for order in orders {
            self.drafters[drafter].catch_up(order.context)?;
        }
        let start = Instant::now();
        let made = self.drafters[drafter].draft(orders)?;
        let tokens = made.iter().map(Vec::len).sum();
        self.costs
            .time_draft(drafter, sequences, tokens, start.elapsed());
        Ok(made)
    }
}

/// A drafter's fault must not fail a request.
fn give_up(cause: &crate::Error) {
    tracing::warn!("a source of drafts has failed, and is no longer used: {cause}");
}
