//! One request's tokens and its place in the KV cache.

use std::sync::Arc;

use partita_engine::{PAGE_TOKENS, Span};
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::{
    RequestKind, Sampled, Score,
    allocation::Allocation,
    cache::Cache,
    pool::{PrefixKey, prefix_key},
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
    allocation: Allocation,
    /// Of each full page of `tokens`.
    keys: Vec<PrefixKey>,
}

impl Sequence {
    /// `tokens` are in the vocabulary, at least one, and no more than the context.
    pub(crate) fn new(tokens: Vec<u32>, kind: RequestKind) -> Self {
        let (allocation, keys, group, place, cached) = Default::default();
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
            allocation,
            keys,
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

    /// Whether `other` is about to fill a page, or keep a state, that this one could then reuse.
    pub(super) fn should_follow(&self, other: &Self, cache: &Cache) -> bool {
        let (reusable, hit) = (self.reusable(), cache.find(self.reusable()));
        let shares = |end: usize| {
            let last = end / PAGE_TOKENS - 1;
            last < reusable.len() && other.keys.get(last) == Some(&reusable[last])
        };
        let next_page = hit.shared + PAGE_TOKENS;
        let fills = other.shares_prefix && other.computed < next_page && shares(next_page);
        let is_further = |point| point > hit.resumable && point <= hit.shared && shares(point);
        fills || other.allocation.will_keep(other.computed, is_further)
    }

    /// Takes cached pages and new ones for all its tokens, or none at all, leaving `spare` free.
    pub(super) fn start(&mut self, cache: &mut Cache, spare: usize) -> bool {
        let hit = cache.find(self.reusable());
        let keys = self.shares_prefix.then_some(&*self.keys);
        let Some(allocation) = Allocation::start(self.length(), keys, hit, cache, spare) else {
            return false;
        };
        (self.allocation, self.computed) = (allocation, hit.resumable);
        self.cached.get_or_insert(self.computed);
        self.prompt_rows = self.pending();
        true
    }

    /// Takes a page for each token that has none. Says `false` if they run out.
    pub(super) fn grow(&mut self, cache: &mut Cache) -> bool {
        (self.allocation).grow(self.tokens.len(), self.computed, cache)
    }

    /// Gives up its pages. If it starts again, what is no longer cached is recomputed.
    pub(super) fn vacate(&mut self, cache: &mut Cache) {
        std::mem::take(&mut self.allocation).vacate(cache);
        (self.computed, self.in_flight) = (0, 0);
    }

    /// Gives its next tokens to a batch: as many of `rows` as it has room for, leaving `spare`
    /// window pages free.
    pub(super) fn send(&mut self, rows: usize, cache: &mut Cache, spare: usize) -> Option<Span> {
        let start = self.unsent();
        let end = self.allocation.reserve(start..start + rows, cache, spare);
        if end == start {
            return None;
        }
        let outputs = self.outputs(end - start);
        self.in_flight += end - start;
        Some(Span {
            outputs,
            ..self.allocation.span(&self.tokens[start..end], start, cache)
        })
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
        cache: &mut Cache,
    ) -> Result<bool> {
        let positions = self.computed..self.computed + rows;
        self.computed += rows;
        self.in_flight -= rows;
        self.hash_full_pages();
        self.allocation.advance(positions, &self.keys, cache);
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
