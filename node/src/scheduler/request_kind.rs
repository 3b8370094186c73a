//! What a sequence does with its logits: samples an answer, or scores a text.

use std::panic::{AssertUnwindSafe, catch_unwind};

use partita_engine::{Sampler, argmax, log_sum_exp, top_tokens};
use tokio::sync::{mpsc, oneshot};

use super::{Constraint, FinishReason, Score, Token};
use crate::{Error, Result};

pub(crate) enum RequestKind {
    Answer(Answering),
    Score(Score, oneshot::Sender<Result<Score>>),
}

pub(crate) struct Answering {
    pub sampler: Sampler,
    pub constraint: Option<Box<dyn Constraint>>,
    /// How many alternatives to report with each token's log-probability, if that is wanted.
    pub logprobs: Option<usize>,
    pub stop_tokens: Vec<u32>,
    /// The sequence's length when the answer is cut off.
    pub max_length: usize,
    pub output: mpsc::UnboundedSender<Result<Sampled>>,
}

/// One token of an answer, on its way to the caller's stream.
pub(crate) struct Sampled {
    pub token: Token,
    pub finish: Option<FinishReason>,
    /// Of the prompt's tokens, how many were found in the cache.
    pub cached_tokens: usize,
    /// Of the answer so far.
    pub drafts: DraftCounts,
    pub at: tokio::time::Instant,
}

/// How many guesses were sent to be checked, and how many of those were right.
#[derive(Clone, Copy, Default)]
pub(crate) struct DraftCounts {
    pub drafted: usize,
    pub accepted: usize,
}

impl RequestKind {
    pub(super) fn is_abandoned(&self) -> bool {
        match self {
            Self::Answer(answering) => answering.output.is_closed(),
            Self::Score(_, output) => output.is_closed(),
        }
    }

    pub(super) fn is_guided(&self) -> bool {
        matches!(
            self,
            Self::Answer(Answering {
                constraint: Some(_),
                ..
            })
        )
    }

    /// The first position whose logits are still needed, in a sequence of `length` tokens.
    pub(super) fn first_needed(&self, length: usize) -> usize {
        match self {
            Self::Answer(_) => length - 1,
            Self::Score(score, _) => score.argmax.len(),
        }
    }

    /// Tells the caller how it ended, unless its last token has.
    pub(super) fn end(self, outcome: Result<()>) {
        match (self, outcome) {
            (Self::Answer(_), Ok(())) => {}
            (Self::Answer(answering), Err(cause)) => drop(answering.output.send(Err(cause))),
            (Self::Score(score, output), outcome) => drop(output.send(outcome.map(|()| score))),
        }
    }
}

impl Answering {
    /// Picks the token that follows `length` others, and says whether it ends the answer.
    pub(super) fn sample(
        &mut self,
        logits: &mut [f32],
        length: usize,
    ) -> Result<(Token, Option<FinishReason>)> {
        // Log-probabilities are the model's own, before any mask or penalty.
        let raw = self
            .logprobs
            .map(|alternatives| (logits.to_vec(), alternatives));
        if let Some(constraint) = &mut self.constraint {
            guarded(|| constraint.mask(logits))?;
        }
        let id = self.sampler.sample(logits)?;
        let mut token = Token {
            id,
            logprob: None,
            alternatives: Vec::new(),
        };
        if let Some((raw, alternatives)) = raw {
            let total = log_sum_exp(&raw);
            let logprob = |id: u32| raw[id as usize] - total;
            token.logprob = Some(logprob(id));
            token.alternatives = top_tokens(&raw, alternatives)
                .iter()
                .map(|&id| (id, logprob(id)))
                .collect();
        }
        if self.stop_tokens.contains(&id) {
            return Ok((token, Some(FinishReason::Stop)));
        }
        if let Some(constraint) = &mut self.constraint {
            guarded(|| constraint.accept(id))?;
        }
        Ok((
            token,
            (length + 1 >= self.max_length).then_some(FinishReason::Length),
        ))
    }
}

/// Runs a user's constraint, whose panic must not reach the other requests.
fn guarded(call: impl FnOnce() -> Result<(), String>) -> Result<()> {
    let outcome = catch_unwind(AssertUnwindSafe(call));
    outcome
        .unwrap_or_else(|_| Err("the request's constraint has panicked".into()))
        .map_err(Error::Request)
}

impl Score {
    /// Takes the logits of the next position, and says whether that was the last.
    pub(super) fn push(&mut self, logits: &[f32]) -> Result<bool> {
        let total = log_sum_exp(logits);
        if !total.is_finite() {
            return Err(Error::Request(
                "the model's logits are not finite; its weights may be damaged".into(),
            ));
        }
        self.argmax.push(argmax(logits));
        if self.top > 0 {
            let likeliest = top_tokens(logits, self.top);
            let with_logprob = |&id: &u32| (id, logits[id as usize] - total);
            self.alternatives
                .push(likeliest.iter().map(with_logprob).collect());
        }
        let next = self.ids.get(self.argmax.len());
        self.logprobs
            .extend(next.map(|&id| logits[id as usize] - total));
        Ok(next.is_none())
    }
}
