//! One request's tokens and its place in the KV cache.

use std::sync::Arc;

use partita_engine::{PAGE_TOKENS, Span};
use tokio::sync::OwnedSemaphorePermit;

use super::{
    goal::{Goal, Sampled},
    pages::{Pages, PrefixKey, prefix_key},
};
use crate::Result;

pub(crate) struct Sequence {
    tokens: Vec<u32>,
    pub(super) goal: Goal,
    /// Whether it takes pages from the prefix cache and leaves its own there.
    pub(super) shares_prefix: bool,
    /// How many tokens are in the KV cache.
    computed: usize,
    /// How many more the current step computes.
    pub(super) scheduled: usize,
    /// How many were found in the cache when it first started.
    cached: Option<usize>,
    pages: Vec<u32>,
    /// Of each full page of `tokens`.
    keys: Vec<PrefixKey>,
    pub(super) state: u32,
    /// Its place in the bounded queue.
    _permit: Option<Arc<OwnedSemaphorePermit>>,
}

impl Sequence {
    /// `tokens` are in the vocabulary, at least one, and no more than the context.
    pub(crate) fn new(
        tokens: Vec<u32>,
        goal: Goal,
        shares_prefix: bool,
        permit: Option<Arc<OwnedSemaphorePermit>>,
    ) -> Self {
        let (pages, keys) = Default::default();
        Self {
            tokens,
            goal,
            shares_prefix,
            computed: 0,
            scheduled: 0,
            cached: None,
            pages,
            keys,
            state: 0,
            _permit: permit,
        }
    }

    /// The tokens that are still to be computed: one, while it decodes.
    pub(super) fn pending(&self) -> usize {
        self.tokens.len() - self.computed
    }

    /// How many of the next `rows` tokens need logits.
    pub(super) fn outputs(&self, rows: usize) -> usize {
        (self.computed + rows)
            .saturating_sub(self.goal.first_needed(self.tokens.len()).max(self.computed))
    }

    pub(super) fn hash_full_pages(&mut self) {
        for page in self.tokens.chunks_exact(PAGE_TOKENS).skip(self.keys.len()) {
            self.keys.push(prefix_key(self.keys.last(), page));
        }
    }

    /// The pages that could come from the cache: all before the first position that needs logits.
    fn reusable(&self) -> &[PrefixKey] {
        let pages = self.goal.first_needed(self.tokens.len()) / PAGE_TOKENS;
        &self.keys[..if self.shares_prefix { pages } else { 0 }]
    }

    /// Whether `other` is about to fill a page that this one could then reuse.
    pub(super) fn should_follow(&self, other: &Self, pages: &Pages) -> bool {
        let first_missing = self.reusable().iter().position(|key| !pages.knows(key));
        first_missing.is_some_and(|page| {
            let unfilled = other.computed < (page + 1) * PAGE_TOKENS;
            other.shares_prefix && unfilled && other.keys.get(page) == Some(&self.keys[page])
        })
    }

    /// Takes cached pages and new ones for all its tokens, or none at all, leaving `spare` free.
    pub(super) fn start(&mut self, pages: &mut Pages, spare: usize) -> bool {
        self.pages = self
            .reusable()
            .iter()
            .map_while(|key| pages.reuse(key))
            .collect();
        self.computed = self.pages.len() * PAGE_TOKENS;
        if self.tokens.len().div_ceil(PAGE_TOKENS) - self.pages.len() + spare > pages.free() {
            self.vacate(pages);
            return false;
        }
        self.cached.get_or_insert(self.computed);
        self.grow(pages)
    }

    /// Takes a page for each token that has none. Says `false` if they run out.
    pub(super) fn grow(&mut self, pages: &mut Pages) -> bool {
        let missing = self.tokens.len().div_ceil(PAGE_TOKENS) - self.pages.len();
        self.pages
            .extend((0..missing).map_while(|_| pages.allocate()));
        self.pages.len() * PAGE_TOKENS >= self.tokens.len()
    }

    /// Gives up its pages. If it starts again, what is no longer cached is recomputed.
    pub(super) fn vacate(&mut self, pages: &mut Pages) {
        pages.release(std::mem::take(&mut self.pages));
        self.computed = 0;
    }

    pub(super) fn span(&self) -> Span {
        let end = self.computed + self.scheduled;
        Span {
            tokens: self.tokens[self.computed..end].to_vec(),
            start: self.computed,
            pages: self.pages[..end.div_ceil(PAGE_TOKENS)].to_vec(),
            state: self.state,
            outputs: self.outputs(self.scheduled),
        }
    }

    /// Takes in the step that has run, with this sequence's `logits`. Says whether it is finished.
    pub(super) fn record(&mut self, logits: Vec<&mut [f32]>, pages: &mut Pages) -> Result<bool> {
        let first = self.computed / PAGE_TOKENS;
        self.computed += std::mem::take(&mut self.scheduled);
        if self.shares_prefix {
            self.hash_full_pages();
            (first..self.computed / PAGE_TOKENS)
                .for_each(|i| pages.publish(self.pages[i], self.keys[i]));
        }
        let mut finished = false;
        for logits in logits {
            finished = match &mut self.goal {
                Goal::Score(score, _) => score.push(logits)?,
                Goal::Answer(answering) => {
                    let (token, finish) = answering.sample(logits, self.tokens.len())?;
                    self.tokens.push(token.id);
                    let (cached_tokens, at) =
                        (self.cached.unwrap_or(0), tokio::time::Instant::now());
                    let _ = answering.output.send(Ok(Sampled {
                        token,
                        finish,
                        cached_tokens,
                        at,
                    }));
                    finish.is_some()
                }
            };
        }
        Ok(finished)
    }
}
