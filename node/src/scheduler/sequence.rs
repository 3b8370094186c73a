//! One request's tokens and its place in the KV cache.

use std::{ops::Range, sync::Arc};

use partita_engine::{PAGE_TOKENS, Sampler, Sampling, Span};
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};

use super::{
    Answering, DraftCounts, FinishReason, RequestKind, Sampled, Score, Token,
    allocation::Allocation,
    cache::Cache,
    pool::{PrefixKey, prefix_key},
};
use crate::{Result, speculation::Context};

pub(crate) struct Sequence {
    tokens: Vec<u32>,
    /// A draft of what follows them. These are sent as any other tokens are, but each is kept only
    /// if the sampler then picks it.
    pub(super) guesses: Vec<u32>,
    pub(super) drafts: DraftCounts,
    /// Accepted guesses that must be computed again, since a recurrent state could not keep them
    /// without the rejected one that followed.
    replayed: usize,
    pub(super) kind: RequestKind,
    sampled_ahead: Option<Result<(Token, Option<FinishReason>)>>,
    /// Whether it takes pages from the prefix cache and leaves its own there.
    pub shares_prefix: bool,
    /// Sequences of one group count as one when places are shared out.
    pub group: Option<u64>,
    /// Its place in the bounded queue.
    pub place: Option<Arc<OwnedSemaphorePermit>>,
    /// An id that is new each time it starts to run, so that it ignores batches from before.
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

/// What a span has done for its sequence.
pub(super) struct Recorded {
    /// The positions of its rows, up to the first whose token is not the sequence's.
    pub kept: Range<usize>,
    /// Whether a guess was wrong, and with it all later ones.
    pub rejects: bool,
    pub finishes: bool,
}

impl Sequence {
    /// `tokens` are in the vocabulary, at least one, and no more than the context.
    pub(crate) fn new(tokens: Vec<u32>, kind: RequestKind) -> Self {
        Self {
            tokens,
            guesses: Vec::new(),
            drafts: DraftCounts::default(),
            replayed: 0,
            kind,
            sampled_ahead: None,
            shares_prefix: true,
            group: None,
            place: None,
            admission: 0,
            prompt_rows: 0,
            computed: 0,
            in_flight: 0,
            cached: None,
            allocation: Allocation::default(),
            keys: Vec::new(),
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

    /// One that only leaves `tokens` in the prefix cache. It is abandoned with its reader.
    pub(crate) fn prefill(
        tokens: Vec<u32>,
        vocabulary: usize,
    ) -> Result<(Self, mpsc::UnboundedReceiver<Result<Sampled>>)> {
        let (output, reader) = mpsc::unbounded_channel();
        let answering = Answering {
            sampler: Sampler::new(&Sampling::greedy(), &[], vocabulary)?,
            constraint: None,
            logprobs: None,
            stop_tokens: Vec::new(),
            max_length: 0,
            output,
        };
        Ok((Self::new(tokens, RequestKind::Answer(answering)), reader))
    }

    /// Its tokens, if it would find them in the prefix cache when it starts again.
    pub(super) fn shared_tokens(&self) -> Option<&[u32]> {
        let is_answer = matches!(self.kind, RequestKind::Answer(_));
        (self.shares_prefix && is_answer).then_some(&self.tokens)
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
        self.tokens.len() + self.guesses.len() - self.unsent()
    }

    /// Whether only its last token is missing from the cache, and any that are replayed.
    pub(super) fn is_decoding(&self) -> bool {
        self.computed + self.replayed + 1 == self.tokens.len()
    }

    pub(super) fn replayed(&self) -> usize {
        self.replayed
    }

    pub(super) fn awaits_draft(&self) -> bool {
        self.is_decoding() && self.in_flight == 0 && self.guesses.is_empty()
    }

    pub(super) fn context(&self) -> Context<'_> {
        Context {
            id: self.admission,
            tokens: &self.tokens,
            pages: self.allocation.pages(),
            keys: &self.keys,
        }
    }

    /// Takes pages so that its next span can have up to `rows` rows, leaving `spare` free. Gives
    /// the number of further guesses that fit.
    pub(super) fn reserve_guesses(
        &mut self,
        rows: usize,
        cache: &mut Cache,
        spare: usize,
    ) -> usize {
        let RequestKind::Answer(answering) = &self.kind else {
            return 0;
        };
        // The last token of an answer is never computed.
        let end = (self.unsent() + rows).min(answering.max_length - 1);
        let end = (self.allocation).reserve_guesses(self.unsent()..end, cache, spare);
        end.saturating_sub(self.tokens.len() + self.guesses.len())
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
        (self.computed, self.in_flight, self.replayed) = (0, 0, 0);
        self.guesses.clear();
    }

    /// Gives its next tokens to a batch: as many of `rows` as it has room for, leaving `spare`
    /// window pages free.
    pub(super) fn send(&mut self, rows: usize, cache: &mut Cache, spare: usize) -> Option<Span> {
        let start = self.unsent();
        let length = self.length();
        let mut end = self.allocation.reserve(start..start + rows, cache, spare);
        if end > length && !self.allocation.keep_state(cache) {
            end = length;
        }
        if end == start {
            return None;
        }
        self.guesses.truncate(end.saturating_sub(length));
        let guesses = &self.guesses[start.saturating_sub(length)..];
        let tokens = [&self.tokens[start.min(length)..end.min(length)], guesses].concat();
        let outputs = self.outputs(end - start);
        self.drafts.drafted += guesses.len();
        self.in_flight += end - start;
        let all = self.tokens.iter().chain(&self.guesses);
        let earlier = all.take(start).skip(start.saturating_sub(Span::EARLIER));
        Some(Span {
            outputs,
            earlier: earlier.copied().collect(),
            ..self.allocation.span(tokens, start, end > length, cache)
        })
    }

    /// Forgets its tokens in flight, and says whether there were any.
    pub(super) fn take_back(&mut self) -> bool {
        self.guesses.clear();
        std::mem::take(&mut self.in_flight) > 0
    }

    /// Takes in its oldest `rows` in flight, with their `logits`.
    pub(super) fn record(
        &mut self,
        rows: usize,
        logits: Vec<&mut [f32]>,
        cache: &mut Cache,
    ) -> Result<Recorded> {
        let (start, had_guesses) = (self.computed, !self.guesses.is_empty());
        let mut recorded = Recorded {
            kept: start..start + rows - logits.len(),
            rejects: false,
            finishes: false,
        };
        for logits in logits {
            recorded.kept.end += 1;
            self.take_logits(logits, &mut recorded)?;
            if recorded.rejects || recorded.finishes {
                break;
            }
        }
        self.in_flight -= rows;
        if recorded.rejects {
            self.take_back();
        }
        self.hash_full_pages();
        let kept = recorded.kept.clone();
        if cache.is_recurrent && kept.len() < rows {
            self.replayed = kept.len();
            return Ok(recorded);
        }
        if had_guesses {
            self.allocation.commit_state(kept.clone(), cache);
        }
        (self.computed, self.replayed) = (kept.end, self.replayed.saturating_sub(rows));
        self.allocation.advance(kept, &self.keys, cache);
        Ok(recorded)
    }

    /// Samples from the first row of the logits that [`Sequence::record`] is about to get.
    pub(super) fn sample_ahead(&mut self, logits: &mut [f32]) {
        if let RequestKind::Answer(answering) = &mut self.kind {
            self.sampled_ahead = Some(answering.sample(logits, self.tokens.len()));
        }
    }

    /// The sampler sees nothing of a guess, so its token has the model's own distribution.
    fn take_logits(&mut self, logits: &mut [f32], recorded: &mut Recorded) -> Result<()> {
        let answering = match &mut self.kind {
            RequestKind::Answer(answering) => answering,
            RequestKind::Score(score, _) => {
                recorded.finishes = score.push(logits)?;
                return Ok(());
            }
        };
        let sampled = self.sampled_ahead.take();
        let (token, finish) =
            sampled.unwrap_or_else(|| answering.sample(logits, self.tokens.len()))?;
        self.tokens.push(token.id);
        if !self.guesses.is_empty() {
            recorded.rejects = self.guesses.remove(0) != token.id;
            self.drafts.accepted += usize::from(!recorded.rejects);
        }
        recorded.finishes = finish.is_some();
        let _ = answering.output.send(Ok(Sampled {
            token,
            finish,
            cached_tokens: self.cached.unwrap_or(0),
            drafts: self.drafts,
            at: tokio::time::Instant::now(),
        }));
        Ok(())
    }
}
