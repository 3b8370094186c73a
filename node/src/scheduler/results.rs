//! What sampling and scoring give their callers, and take from them.

use serde::Serialize;

/// A token of an answer.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Token {
    /// Its id.
    pub id: u32,
    /// Its log-probability under the model, if the request asked for that.
    pub logprob: Option<f32>,
    /// The likeliest tokens at its position with their log-probabilities, as many as were asked for.
    pub alternatives: Vec<(u32, f32)>,
}

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FinishReason {
    /// At a stop token or a stop string.
    Stop,
    /// At the request's limit or the end of the context.
    Length,
}

/// The log-probabilities of a text's tokens.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Score {
    /// The text's tokens.
    pub ids: Vec<u32>,
    /// Entry `i` is the log-probability of `ids[i + 1]` given `ids[..=i]`.
    pub logprobs: Vec<f32>,
    /// The likeliest token after each position.
    pub argmax: Vec<u32>,
    /// Entry `i` has the likeliest tokens after `ids[..=i]` with their log-probabilities, if
    /// [`Coordinator::score_prompt`](crate::Coordinator::score_prompt) was asked for them.
    #[serde(skip)]
    pub alternatives: Vec<Vec<(u32, f32)>>,
    /// How many alternatives are wanted at each position.
    #[serde(skip)]
    pub(super) top: usize,
}

impl Score {
    /// One that is still to be computed, with `top` alternatives at each position.
    pub(crate) fn of(ids: Vec<u32>, top: usize) -> Self {
        Self {
            ids,
            logprobs: Vec::new(),
            argmax: Vec::new(),
            alternatives: Vec::new(),
            top,
        }
    }

    /// `exp` of the mean negative log-probability. `None` for a text of one token.
    pub fn perplexity(&self) -> Option<f64> {
        let total: f64 = self.logprobs.iter().copied().map(f64::from).sum();
        (!self.logprobs.is_empty()).then(|| (-total / self.logprobs.len() as f64).exp())
    }
}

/// Restricts which tokens an answer may take, as a grammar does. It runs between steps, so it should
/// be quick. An error or a panic ends that one request.
pub trait Constraint: Send {
    /// Sets the logit of every token that may not come next to negative infinity.
    fn mask(&mut self, logits: &mut [f32]) -> Result<(), String>;

    /// Takes note of the token that was sampled, unless it is a stop token.
    fn accept(&mut self, token: u32) -> Result<(), String>;
}
