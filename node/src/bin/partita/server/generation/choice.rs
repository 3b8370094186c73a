//! One answer's tokens, as what they add to the reply.

use std::{sync::Arc, time::Instant};

use partita::{Delta, Finish, FinishReason};

use super::{Ending, Generator, Options, Piece, StopReason, Update, Usage, offsets::Offsets};
use crate::styles::Parser;

pub(super) struct Choice {
    pub generator: Arc<Generator>,
    pub options: Arc<Options>,
    pub index: usize,
    /// `None` for a raw prompt.
    pub parser: Option<Parser>,
    /// `None` unless log-probabilities are wanted.
    pub offsets: Option<Offsets>,
    pub echo: bool,
    /// When the request came, until its first token has.
    pub asked: Option<Instant>,
    pub progress: Progress,
}

#[derive(Default)]
pub(super) struct Progress {
    is_reasoning: bool,
    reasoning_tokens: usize,
    has_called: bool,
}

impl Choice {
    pub(super) fn update(&mut self, delta: Delta) -> Update {
        if let Some(asked) = self.asked.take() {
            self.generator.metrics.began(asked.elapsed());
        }
        let pieces = match &mut self.parser {
            Some(parser) => parser.push(&delta),
            None if delta.text.is_empty() => Vec::new(),
            None => vec![Piece::Text(delta.text.clone())],
        };
        let (token, last) = (delta.token, delta.finish.is_some());
        let mut logprobs = Vec::new();
        // Evaluations drop an echo's last entry, so there it must be the generated token's.
        let is_listed = self.echo || !delta.finish.is_some_and(ends_at_stop_token);
        if let Some(offsets) = &mut self.offsets {
            if is_listed {
                offsets.push(token.id, token.logprob, token.alternatives);
            }
            logprobs = offsets.release(&delta.text, last);
        }
        self.progress.note(&pieces);
        Update {
            index: self.index,
            pieces,
            logprobs,
            ending: delta.finish.map(|finish| self.ending(finish)),
        }
    }

    fn ending(&self, finish: Finish) -> Ending {
        self.generator.metrics.finished(&finish);
        let options = &self.options;
        let reason = match (finish.reason, finish.stop_index) {
            (FinishReason::Length, _) if options.max_tokens == Some(finish.generated_tokens) => {
                StopReason::MaxTokens
            }
            (FinishReason::Length, _) => StopReason::ContextFull,
            _ if self.progress.has_called => StopReason::ToolCalls,
            (_, Some(index)) => StopReason::StopString(options.stop[index].clone()),
            (_, None) => StopReason::EndOfTurn,
        };
        let mut usage = Usage {
            generated: finish.generated_tokens,
            reasoning: self.progress.reasoning_tokens,
            ..Usage::default()
        };
        if self.index.is_multiple_of(options.choices) {
            (usage.prompt, usage.cached) = (finish.prompt_tokens, finish.cached_tokens);
        }
        Ending { reason, usage }
    }
}

fn ends_at_stop_token(finish: Finish) -> bool {
    finish.reason == FinishReason::Stop && finish.stop_index.is_none()
}

impl Progress {
    /// Takes what one token has added.
    fn note(&mut self, pieces: &[Piece]) {
        for piece in pieces {
            self.is_reasoning = matches!(piece, Piece::Reasoning(_));
            self.has_called |= matches!(piece, Piece::Call { .. });
        }
        self.reasoning_tokens += usize::from(self.is_reasoning);
    }
}
