//! One request's tokens and its place in the KV cache.

use std::sync::Arc;

use partita_engine::{PAGE_TOKENS, Span};
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::{
    RequestKind, Sampled, Score,
    pages::{Pages, PrefixKey, prefix_key},
};
use crate::Result;

pub(crate) struct Sequence {
    tokens: Vec<u32>,
    pub(super) kind: RequestKind,
    /// Whether it takes pages from the prefix cache and leaves its own there.
    pub shares_prefix: bool,
    /// Sequences of one group count as one when places are shared out.
    pub group: Option<u64>,
    /// Its place in the bounded queue.
    pub place: Option<Arc<OwnedSemaphorePermit>>,
    /// Tells this time that it runs from every other, of any sequence.
    pub(super) admission: u64,
    /// How many tokens it had to compute when it last started.
    pub(super) prompt_rows: usize,
    /// How many tokens are in the KV cache.
    computed: usize,
    /// How many more are in the batches in flight.
    in_flight: usize,
    /// How many were found in the cache when it first started.
    cached: Option<usize>,
    pages: Vec<u32>,
    /// Of each full page of `tokens`.
    keys: Vec<PrefixKey>,
    pub(super) state: u32,
}

impl Sequence {
    /// `tokens` are in the vocabulary, at least one, and no more than the context.
    pub(crate) fn new(tokens: Vec<u32>, kind: RequestKind) -> Self {
        let (pages, keys, group, place, cached) = Default::default();
        Self {
            tokens,
            kind,
            shares_prefix: true,
            group,
            place,
            admission: 0,
            prompt_rows: 0,
            computed: 0,
            in_flight: 0,
            cached,
            pages,
            keys,
            state: 0,
        }
    }

    /// The least work that shows whether the model can be run.
    pub(crate) fn probe() -> (Self, oneshot::Receiver<Result<Score>>) {
        let (output, score) = oneshot::channel();
        (
            Self::new(vec![0], RequestKind::Score(Score::of(vec![0], 0), output)),
            score,
        )
    }

    pub(super) fn length(&self) -> usize {
        self.tokens.len()
    }

    /// The position of the first token that no batch has taken yet.
    fn unsent(&self) -> usize {
        self.computed + self.in_flight
    }

    /// The tokens that are still to be sent.
    pub(super) fn pending(&self) -> usize {
        self.tokens.len() - self.unsent()
    }

    /// Whether only its last token is missing from the cache.
    pub(super) fn is_decoding(&self) -> bool {
        self.computed + 1 == self.tokens.len()
    }

    /// How many of the next `rows` tokens need logits.
    pub(super) fn outputs(&self, rows: usize) -> usize {
        let first = self.kind.first_needed(self.tokens.len()).max(self.unsent());
        (self.unsent() + rows).saturating_sub(first)
    }

    pub(super) fn hash_full_pages(&mut self) {
        for page in self.tokens.chunks_exact(PAGE_TOKENS).skip(self.keys.len()) {
            self.keys.push(prefix_key(self.keys.last(), page));
        }
    }

    /// The pages that could come from the cache: all before the first position that needs logits.
    fn reusable(&self) -> &[PrefixKey] {
        let pages = self.kind.first_needed(self.tokens.len()) / PAGE_TOKENS;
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
        self.prompt_rows = self.pending();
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
        (self.computed, self.in_flight) = (0, 0);
    }

    /// Gives its next `rows` tokens to a batch.
    pub(super) fn send(&mut self, rows: usize) -> Span {
        let (start, outputs) = (self.unsent(), self.outputs(rows));
        self.in_flight += rows;
        Span {
            tokens: self.tokens[start..start + rows].to_vec(),
            start,
            pages: self.pages[..(start + rows).div_ceil(PAGE_TOKENS)].to_vec(),
            state: self.state,
            outputs,
        }
    }

    /// Forgets its tokens in flight, and says whether there were any.
    pub(super) fn take_back(&mut self) -> bool {
        std::mem::take(&mut self.in_flight) > 0
    }

    /// Takes in its oldest `rows` in flight, with their `logits`. Says whether it is finished.
    pub(super) fn record(
        &mut self,
        rows: usize,
        logits: Vec<&mut [f32]>,
        pages: &mut Pages,
    ) -> Result<bool> {
        let first = self.computed / PAGE_TOKENS;
        self.computed += rows;
        self.in_flight -= rows;
        if self.shares_prefix {
            self.hash_full_pages();
            (first..self.computed / PAGE_TOKENS)
                .for_each(|i| pages.publish(self.pages[i], self.keys[i]));
        }
        let mut finished = false;
        for logits in logits {
            finished = match &mut self.kind {
                RequestKind::Score(score, _) => score.push(logits)?,
                RequestKind::Answer(answering) => {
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
