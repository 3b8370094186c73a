//! What is asked of a model.

use std::fmt;

use partita_engine::{Chat, Sampling};

use crate::Constraint;

/// What an answer continues.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Prompt {
    /// Text as it stands, with no chat template. Control tokens in it count as such.
    Text(String),
    /// A conversation, for the model's chat template. Control tokens typed into it stay text.
    Chat(Chat),
    /// Token ids, which need no tokenizer.
    Tokens(Vec<u32>),
}

impl From<&str> for Prompt {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl From<String> for Prompt {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl From<Chat> for Prompt {
    fn from(chat: Chat) -> Self {
        Self::Chat(chat)
    }
}

impl From<Vec<u32>> for Prompt {
    fn from(ids: Vec<u32>) -> Self {
        Self::Tokens(ids)
    }
}

/// A prompt and how to answer it. Make one with [`Request::new`], then set its fields.
#[non_exhaustive]
pub struct Request {
    /// What the answer continues.
    pub prompt: Prompt,
    /// The most tokens to generate. The context bounds the answer in any case.
    pub max_tokens: Option<usize>,
    /// How tokens are chosen.
    pub sampling: Sampling,
    /// The answer ends before the first of these texts: up to 64, of up to 1,024 bytes each.
    /// They may spell control tokens.
    pub stop: Vec<String>,
    /// Tokens that end the answer as the model's own stop tokens do.
    pub stop_tokens: Vec<u32>,
    /// Asks for each token's log-probability, and for this many of the likeliest tokens.
    pub logprobs: Option<usize>,
    /// Restricts the tokens.
    pub constraint: Option<Box<dyn Constraint>>,
    /// Goes on past the model's own stop tokens, as a benchmark must.
    pub ignore_stop_tokens: bool,
    /// Leaves control tokens, other than the one that ends the answer, in its text.
    pub keep_special_tokens: bool,
    /// Whether it may share KV pages with other requests that begin alike. True by default.
    pub share_prefix: bool,
    /// Requests of one group, such as several answers for one user, share one place in the queue,
    /// and count as one when the places in a step are shared out.
    pub group: Option<u64>,
}

impl Request {
    /// A request to sample at temperature 1 until the model stops.
    pub fn new(prompt: impl Into<Prompt>) -> Self {
        Self {
            prompt: prompt.into(),
            max_tokens: None,
            sampling: Sampling::default(),
            stop: Vec::new(),
            stop_tokens: Vec::new(),
            logprobs: None,
            constraint: None,
            ignore_stop_tokens: false,
            keep_special_tokens: false,
            share_prefix: true,
            group: None,
        }
    }

    /// Sets the most tokens to generate.
    pub fn max_tokens(self, tokens: usize) -> Self {
        Self {
            max_tokens: Some(tokens),
            ..self
        }
    }

    /// Sets how tokens are chosen.
    pub fn sampling(self, sampling: Sampling) -> Self {
        Self { sampling, ..self }
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Request").field("prompt", &self.prompt))
            .field("max_tokens", &self.max_tokens)
            .field("sampling", &self.sampling)
            .finish_non_exhaustive()
    }
}
