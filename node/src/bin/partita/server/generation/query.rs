//! The one kind of request that every API translates into.

use partita::{Chat, Prompt, Request, Sampling};

use super::Tools;
use crate::server::grammar::Schema;

pub(in crate::server) struct Query {
    pub input: Input,
    pub options: Options,
    /// What the answer must be, after any reasoning.
    pub format: Option<Schema>,
}

pub(in crate::server) enum Input {
    Chat {
        chat: Chat,
        tools: Tools,
    },
    Raw {
        /// At least one.
        prompts: Vec<Prompt>,
        /// Whether each answer begins with its prompt.
        echo: bool,
        /// What follows the gap that the answer is to fill.
        suffix: Option<String>,
    },
}

pub(in crate::server) struct Options {
    /// Answers to each prompt.
    pub choices: usize,
    /// `None` leaves only the context as a limit. It is 0 only with `echo`.
    pub max_tokens: Option<usize>,
    /// Asks for log-probabilities, with so many alternatives.
    pub logprobs: Option<usize>,
    pub ignore_eos: bool,
    pub sampling: Sampling,
    pub stop: Vec<String>,
    pub stop_tokens: Vec<u32>,
}

impl Options {
    /// The request for one of the choices, each of which has a seed of its own.
    pub(super) fn request(&self, prompt: &[u32], choice: usize, group: u64) -> Request {
        let mut request = Request::new(prompt.to_vec()).sampling(self.sampling.clone());
        request.sampling.seed = self.sampling.seed.wrapping_add(choice as u64);
        request.max_tokens = self.max_tokens;
        request.stop.clone_from(&self.stop);
        request.stop_tokens.clone_from(&self.stop_tokens);
        request.logprobs = self.logprobs;
        request.ignore_stop_tokens = self.ignore_eos;
        request.group = Some(group);
        request
    }
}
