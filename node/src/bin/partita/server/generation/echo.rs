//! A prompt, as the beginning of its own answer.

use partita::Request;

use super::{Ending, Generator, Piece, StopReason, Update, Usage, offsets::Offsets};
use crate::server::error::Result;

impl Generator {
    /// The prompt's text, with its tokens' log-probabilities if `request` asks for them.
    pub(super) async fn echo(&self, prompt: &[u32], request: Request) -> Result<Update> {
        let score = match request.logprobs {
            Some(_) => Some(self.coordinator.score_prompt(request).await?),
            None => None,
        };
        let text = self.tokenizer.decode(prompt);
        let mut offsets = Offsets::new(&self.tokenizer, &[], 0);
        if let Some(score) = score {
            offsets.push(prompt[0], None, Vec::new());
            let mut alternatives = score.alternatives.into_iter();
            for (&token, logprob) in prompt[1..].iter().zip(score.logprobs) {
                offsets.push(
                    token,
                    Some(logprob),
                    alternatives.next().unwrap_or_default(),
                );
            }
        }
        Ok(Update {
            logprobs: offsets.release(&text, true),
            pieces: vec![Piece::Text(text)],
            ..Update::default()
        })
    }
}

impl Ending {
    /// Of a prompt's `choice` that generates nothing.
    pub(super) fn of_echo(prompt: &[u32], choice: usize) -> Self {
        let usage = Usage {
            prompt: if choice == 0 { prompt.len() } else { 0 },
            ..Usage::default()
        };
        let reason = StopReason::MaxTokens;
        Self { reason, usage }
    }
}
