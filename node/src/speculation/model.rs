//! Drafts from a model on the coordinator: a smaller one, or the main model's MTP layer.
//!
//! Its KV cache is paged as the main model's is, so a prefix that is reused there is reused here.

use std::collections::HashMap;

use partita_engine::{
    Batch, DraftDecoder, DraftOutput, Model, PAGE_TOKENS, Rows, SHORT_SPAN_ROWS, Span, argmax,
    log_sum_exp,
};

use super::{Context, Drafter, FinalRows, Guess, Order, acceptance::Acceptance};
use crate::Result;

/// The most tokens that it catches up on between two steps, since all answers wait meanwhile.
const CATCH_UP_ROWS: usize = 512;

/// Guesses are told apart by the draft's own probability: each class's least, and what is first
/// assumed of it.
const CLASSES: [(f32, f64); 4] = [(0.0, 0.3), (0.4, 0.55), (0.7, 0.75), (0.9, 0.92)];

/// What is first assumed of any guess.
const PRIOR: f64 = 0.75;

/// What a token costs beside the draft's weights or layers, in steps of the main model.
const FIXED_COST: f64 = 0.03;

pub(crate) struct ModelDrafter {
    decoder: DraftDecoder,
    cost: f64,
    /// The main model's, which may be padded to another size.
    vocabulary: usize,
    sequences: HashMap<u64, Followed>,
    /// The prefix that each full page of its cache holds.
    filled: HashMap<u32, [u8; 32]>,
}

/// One sequence, as far as the draft has followed it.
struct Followed {
    /// Its recurrent state after `computed` tokens is in this slot, and after guesses in the next.
    state: u32,
    /// The tokens that are in the draft's cache for good.
    computed: usize,
    /// For an MTP layer: for each token from `computed` on, the final row of the one before it.
    previous: Vec<f32>,
    /// The sequence's length when it was last seen.
    length: usize,
    /// The last draft's tokens that the sequence has not reached yet, each with its class.
    unchecked: Vec<(u32, usize)>,
    overall: Acceptance,
    by_class: [Acceptance; CLASSES.len()],
}

/// A step of the draft model, while it is put together.
#[derive(Default)]
struct Input {
    batch: Batch,
    previous: Vec<f32>,
}

impl Followed {
    /// Counts which guesses `tokens` have borne out.
    fn check(&mut self, tokens: &[u32]) {
        let mut guesses = std::mem::take(&mut self.unchecked).into_iter();
        for &token in &tokens[self.length..] {
            let Some((guess, class)) = guesses.next() else {
                self.overall.fade();
                continue;
            };
            self.overall.count(guess == token);
            self.by_class[class].count(guess == token);
            if guess != token {
                guesses = Vec::new().into_iter();
            }
        }
        (self.length, self.unchecked) = (tokens.len(), guesses.collect());
    }
}

impl ModelDrafter {
    /// Its step is expected to take `size` steps of the main model, which has `vocabulary` logits.
    pub(crate) fn new(decoder: DraftDecoder, vocabulary: usize, size: f64) -> Self {
        Self {
            cost: FIXED_COST + size,
            vocabulary,
            sequences: HashMap::new(),
            filled: HashMap::new(),
            decoder,
        }
    }

    fn model(&self) -> &Model {
        self.decoder.draft().model()
    }

    fn begin(&self, context: Context, rows: Option<&FinalRows>) -> Followed {
        let is_taken = |state: &u32| self.sequences.values().any(|it| it.state == *state);
        let known = (context.pages.iter().zip(context.keys))
            .take((context.tokens.len() - 1) / PAGE_TOKENS)
            .take_while(|(page, key)| self.filled.get(page) == Some(key));
        let (computed, previous) = match rows.filter(|_| self.needs_final_rows()) {
            // Nothing comes before the first token, and the end of a reused prefix was not kept.
            Some(rows) => (rows.start, vec![0.0; self.model().hidden()]),
            None if self.model().state_bytes() > 0 => (0, Vec::new()),
            None => (known.count() * PAGE_TOKENS, Vec::new()),
        };
        Followed {
            state: (0..).step_by(2).find(|it| !is_taken(it)).unwrap_or(0),
            computed,
            previous,
            length: context.tokens.len(),
            unchecked: Vec::new(),
            overall: Acceptance::assuming(PRIOR),
            by_class: CLASSES.map(|(_, prior)| Acceptance::assuming(prior)),
        }
    }

    fn followed(&mut self, context: Context) -> &mut Followed {
        let followed = self.sequences.get_mut(&context.id);
        followed.expect("a sequence is followed before anything is asked about it")
    }

    fn span(&mut self, context: Context, start: usize, tokens: &[u32]) -> Span {
        let pages = &context.pages[..(start + tokens.len()).div_ceil(PAGE_TOKENS)];
        for page in &pages[start / PAGE_TOKENS..] {
            self.filled.remove(page);
        }
        let last = self.model().vocabulary() as u32 - 1;
        Span {
            tokens: tokens.iter().map(|&token| token.min(last)).collect(),
            start,
            pages: pages.to_vec(),
            state: self.followed(context).state,
            ..Span::default()
        }
    }

    /// Adds to `input` the sequence's tokens that it lacks up to `end`.
    fn add_known(&mut self, input: &mut Input, context: Context, end: usize, outputs: usize) {
        let width = self.model().hidden() * usize::from(self.needs_final_rows());
        let followed = self.followed(context);
        let start = std::mem::replace(&mut followed.computed, end);
        (input.previous).extend(followed.previous.drain(..(end - start) * width));
        let span = self.span(context, start, &context.tokens[start..end]);
        input.batch.spans.push(Span { outputs, ..span });
        let pages = context
            .pages
            .iter()
            .copied()
            .zip(context.keys.iter().copied());
        self.filled
            .extend(pages.take(end / PAGE_TOKENS).skip(start / PAGE_TOKENS));
    }

    /// Adds to `input` the last of a sequence's `guesses`, which came from the row `hidden`.
    fn add_guess(
        &mut self,
        input: &mut Input,
        context: Context,
        guesses: &[Guess],
        hidden: &[f32],
    ) {
        let last = guesses.len() - 1;
        let span = self.span(context, context.tokens.len() + last, &[guesses[last].token]);
        input.previous.extend(hidden);
        input.batch.spans.push(Span {
            outputs: 1,
            state: span.state + 1,
            resume: (last == 0).then_some(span.state),
            ..span
        });
    }

    fn run(&self, Input { batch, previous }: Input) -> Result<DraftOutput> {
        let previous = Rows::new(self.model().hidden(), previous)?;
        Ok(self.decoder.step(&batch, &previous)?)
    }

    /// Computes the sequence's tokens up to `end`, without logits.
    fn advance(&mut self, context: Context, end: usize) -> Result<()> {
        let mut input = Input::default();
        self.add_known(&mut input, context, end, 0);
        self.run(input).map(drop)
    }

    fn guess(&mut self, context: Context, logits: &[f32]) -> Guess {
        let logits = &logits[..logits.len().min(self.vocabulary)];
        let token = argmax(logits);
        let probability = (logits[token as usize] - log_sum_exp(logits)).exp();
        let class = CLASSES.iter().rposition(|&(least, _)| least <= probability);
        let (followed, class) = (self.followed(context), class.unwrap_or(0));
        followed.unchecked.push((token, class));
        Guess {
            token,
            chance: followed.by_class[class].chance(),
        }
    }
}

impl Drafter for ModelDrafter {
    fn cost(&self) -> f64 {
        self.cost
    }

    fn needs_final_rows(&self) -> bool {
        self.decoder.draft().is_mtp()
    }

    fn follow(&mut self, context: Context, rows: Option<&FinalRows>) -> Result<()> {
        if !self.sequences.contains_key(&context.id) {
            self.sequences.insert(context.id, self.begin(context, rows));
        }
        self.followed(context).check(context.tokens);
        let Some(FinalRows { start, rows }) = rows.filter(|_| self.needs_final_rows()) else {
            return Ok(());
        };
        // Rows that were computed again are here already.
        let (followed, end) = (self.followed(context), start + rows.count());
        let first_new = followed.computed + followed.previous.len() / rows.width() - 1;
        let new_rows = rows.iter().skip(first_new - start);
        followed.previous.extend(new_rows.flatten());
        // A full page may be reused, and its final rows will then be gone.
        if end / PAGE_TOKENS > followed.computed / PAGE_TOKENS {
            self.advance(context, end)?;
        }
        Ok(())
    }

    fn retain(&mut self, running: &[u64]) {
        self.sequences.retain(|id, _| running.contains(id));
    }

    fn forecast(&self, context: Context, depth: usize) -> Vec<f64> {
        let followed = self.sequences.get(&context.id);
        let is_due = |it: &&Followed| it.computed < context.tokens.len();
        followed
            .filter(is_due)
            .map_or_else(Vec::new, |it| vec![it.overall.chance(); depth])
    }

    fn catch_up(&mut self, context: Context) -> Result<()> {
        let (computed, last) = (self.followed(context).computed, context.tokens.len() - 1);
        if last - computed < SHORT_SPAN_ROWS {
            return Ok(());
        }
        self.advance(context, last.min(computed + CATCH_UP_ROWS))
    }

    fn draft(&mut self, orders: &[Order]) -> Result<Vec<Vec<Guess>>> {
        let mut drafts = vec![Vec::<Guess>::new(); orders.len()];
        let (mut input, mut open) = (Input::default(), Vec::new());
        for (index, &Order { context, .. }) in orders.iter().enumerate() {
            let followed = self.followed(context);
            followed.unchecked.clear();
            if context.tokens.len() - followed.computed <= SHORT_SPAN_ROWS {
                self.add_known(&mut input, context, context.tokens.len(), 1);
                open.push(index);
            }
        }
        while !open.is_empty() {
            let DraftOutput { logits, hidden } = self.run(std::mem::take(&mut input))?;
            let rows = logits.iter().zip(hidden.iter());
            for (index, (logits, hidden)) in std::mem::take(&mut open).into_iter().zip(rows) {
                let (order, guesses) = (orders[index], &mut drafts[index]);
                guesses.push(self.guess(order.context, logits));
                let reach: f64 = guesses.iter().map(|it| it.chance).product();
                let next = reach * self.followed(order.context).overall.chance();
                if guesses.len() < order.depth && next >= order.least_chance {
                    self.add_guess(&mut input, order.context, guesses, hidden);
                    open.push(index);
                }
            }
        }
        Ok(drafts)
    }
}
