//! What a model says.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use futures::{Stream, StreamExt};
use partita_engine::TextStream;
use tokio::{sync::mpsc, time::Instant};

use super::{Coordinator, stops::Stops};
use crate::{Error, FinishReason, Result, Token, scheduler::Sampled};

/// How an answer ended, and what it took.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finish {
    /// Why it ended.
    pub reason: FinishReason,
    /// The index in [`Request::stop`](crate::Request::stop) of the text that ended it, if one did.
    pub stop_index: Option<usize>,
    /// The prompt's length.
    pub prompt_tokens: usize,
    /// How many of those were found in the KV cache.
    pub cached_tokens: usize,
    /// The answer's length, a final stop token included.
    pub generated_tokens: usize,
    /// How many tokens were guessed for it, and checked by the model.
    pub drafted_tokens: usize,
    /// How many of those were right.
    pub accepted_tokens: usize,
    /// From the request to its first token, any wait in the queue included.
    pub prefill_time: Duration,
    /// From the first token to the last.
    pub decode_time: Duration,
}

/// One more token of an answer.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Delta {
    /// The token.
    pub token: Token,
    /// The text that is now complete, in whole characters. Always empty without a tokenizer.
    pub text: String,
    /// Present on the last.
    pub finish: Option<Finish>,
}

/// A whole answer.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Completion {
    /// Its text.
    pub text: String,
    /// Its tokens.
    pub tokens: Vec<Token>,
    /// How it ended.
    pub finish: Finish,
}

/// An answer as it is generated: a stream of [`Delta`]s. Dropping it cancels the request.
pub struct Answer {
    pub(super) prompt_ids: Vec<u32>,
    /// `None` once the answer has ended.
    pub(super) sampled: Option<mpsc::UnboundedReceiver<Result<Sampled>>>,
    pub(super) text: Option<TextStream>,
    pub(super) stops: Stops,
    pub(super) asked: Instant,
    pub(super) first: Option<Instant>,
    pub(super) generated: usize,
    /// An answer in progress keeps the ranks running.
    pub(super) coordinator: Coordinator,
}

impl Answer {
    /// The prompt's tokens.
    pub fn prompt_ids(&self) -> &[u32] {
        &self.prompt_ids
    }

    /// Waits for all that has not been taken from the stream yet.
    pub async fn complete(mut self) -> Result<Completion> {
        let (mut text, mut tokens) = (String::new(), Vec::new());
        loop {
            let ended = || Error::Request("the answer has already ended".into());
            let delta = self.next().await.ok_or_else(ended)??;
            text.push_str(&delta.text);
            tokens.push(delta.token);
            if let Some(finish) = delta.finish {
                return Ok(Completion {
                    text,
                    tokens,
                    finish,
                });
            }
        }
    }

    /// The text that a token makes certain.
    fn text_of(&mut self, token: u32, finish: Option<FinishReason>) -> String {
        let (Some(stream), Ok(tokenizer)) = (&mut self.text, self.coordinator.tokenizer()) else {
            return String::new();
        };
        let mut text = if finish == Some(FinishReason::Stop) {
            String::new()
        } else if tokenizer.is_special(token) {
            let name = String::from_utf8_lossy(tokenizer.token_bytes(token));
            self.stops.push_control_token(&name)
        } else {
            self.stops.push(&stream.push(token))
        };
        if finish.is_some() {
            text += &self.stops.push(&stream.finish());
            text += &self.stops.flush();
        }
        text
    }

    fn delta(&mut self, sampled: Sampled) -> Delta {
        let Sampled {
            token,
            finish,
            cached_tokens,
            drafts,
            at,
        } = sampled;
        let first = *self.first.get_or_insert(at);
        self.generated += 1;
        let text = self.text_of(token.id, finish);
        let stop_index = self.stops.found();
        let finish = stop_index
            .map(|_| FinishReason::Stop)
            .or(finish)
            .map(|reason| Finish {
                reason,
                stop_index,
                prompt_tokens: self.prompt_ids.len(),
                cached_tokens,
                generated_tokens: self.generated,
                drafted_tokens: drafts.drafted,
                accepted_tokens: drafts.accepted,
                prefill_time: first - self.asked,
                decode_time: at - first,
            });
        Delta {
            token,
            text,
            finish,
        }
    }
}

impl Stream for Answer {
    type Item = Result<Delta>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Some(sampled) = &mut self.sampled else {
            return Poll::Ready(None);
        };
        let sampled = ready!(sampled.poll_recv(context)).unwrap_or(Err(Error::Stopped));
        let delta = sampled.map(|sampled| self.delta(sampled));
        if !matches!(delta, Ok(Delta { finish: None, .. })) {
            self.sampled = None;
        }
        Poll::Ready(Some(delta))
    }
}

impl fmt::Debug for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Answer")
            .field("generated", &self.generated)
            .finish_non_exhaustive()
    }
}
