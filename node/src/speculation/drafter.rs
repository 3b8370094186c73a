//! What a source of drafts implements.

use partita_engine::Rows;

use crate::Result;

/// What a drafter sees of one sequence.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    /// Changes whenever the sequence starts again.
    pub id: u64,
    /// The prompt and the answer so far.
    pub tokens: &'a [u32],
    /// Its page table. A drafter with a KV cache of its own uses the same numbers.
    pub pages: &'a [u32],
    /// The hash of each full page's prefix, if the sequence shares them.
    pub keys: &'a [[u8; 32]],
}

/// The main model's final rows for consecutive tokens of a sequence.
pub(crate) struct FinalRows {
    /// The position of the first.
    pub start: usize,
    pub rows: Rows,
}

/// A token of a draft.
#[derive(Clone, Copy)]
pub(crate) struct Guess {
    pub token: u32,
    /// That it is accepted, if those before it are.
    pub chance: f64,
}

/// A request for one sequence's draft.
#[derive(Clone, Copy)]
pub(crate) struct Order<'a> {
    pub context: Context<'a>,
    /// The most tokens that are wanted, at least one. The page table has room for them.
    pub depth: usize,
    /// A further token is not worth making if it is less likely than this to be reached and accepted.
    pub least_chance: f64,
}

/// Guesses how sequences go on. A bad guess costs time and nothing else.
pub(crate) trait Drafter: Send {
    /// What making one token is expected to cost, in steps of the main model. Zero for a look-up.
    fn cost(&self) -> f64 {
        0.0
    }

    /// Whether [`Drafter::follow`] needs the main model's final rows.
    fn needs_final_rows(&self) -> bool {
        false
    }

    /// Takes note of what a step has done for a sequence.
    fn follow(&mut self, context: Context, rows: Option<&FinalRows>) -> Result<()>;

    /// Forgets all sequences but those that are `running`.
    fn retain(&mut self, running: &[u64]);

    /// The [`Guess::chance`] of each of up to `depth` tokens, if they were drafted now. It is quick.
    fn forecast(&self, context: Context, depth: usize) -> Vec<f64>;

    /// Does what is left over from steps without a draft, which is no part of a draft's cost.
    fn catch_up(&mut self, _context: Context) -> Result<()> {
        Ok(())
    }

    /// A draft for each order.
    fn draft(&mut self, orders: &[Order]) -> Result<Vec<Vec<Guess>>>;
}
