//! Drafts by script, for tests.

use std::sync::Arc;

use super::{Context, Drafter, FinalRows, Guess, MAX_DEPTH, Order, Speculator};
use crate::Result;

/// Gives the guesses for what follows some tokens.
#[derive(Clone)]
pub(crate) struct Scripted(pub Arc<Script>);

type Script = dyn Fn(&[u32]) -> Vec<u32> + Send + Sync;

impl Scripted {
    /// One that checks all the guesses for which there is room.
    pub(crate) fn speculator(self) -> Speculator {
        Speculator {
            drafters: vec![Box::new(self)],
            least_depth: MAX_DEPTH,
            fixed_curve: [1.0; _],
            ..Speculator::default()
        }
    }

    fn guesses(&self, context: Context, depth: usize) -> Vec<Guess> {
        let tokens = (self.0)(context.tokens).into_iter().take(depth);
        tokens.map(|token| Guess { token, chance: 1.0 }).collect()
    }
}

impl Drafter for Scripted {
    fn follow(&mut self, _: Context, _: Option<&FinalRows>) -> Result<()> {
        Ok(())
    }

    fn retain(&mut self, _: &[u64]) {}

    fn forecast(&self, context: Context, depth: usize) -> Vec<f64> {
        vec![1.0; self.guesses(context, depth).len()]
    }

    fn draft(&mut self, orders: &[Order]) -> Result<Vec<Vec<Guess>>> {
        let draft = |order: &Order| self.guesses(order.context, order.depth);
        Ok(orders.iter().map(draft).collect())
    }
}
