//! Ending the text that a model writes when it must call a tool.
//!
//! A grammar can forbid the end of the answer, but the model would then talk on for ever. So where
//! it would end, or has talked for long enough, the call is begun for it.

use std::collections::VecDeque;

use llguidance::toktrie::{SimpleVob, TokTrie};
use partita::TextStream;

use crate::styles::{Event, Parser, Turn};

/// The text before a required call, and after each. A few sentences.
pub(super) const MAX_TEXT_TOKENS: usize = 128;

/// A shorter answer has no text, since its call may need all of it.
pub(crate) const MIN_ANSWER_TOKENS: usize = 4 * MAX_TEXT_TOKENS;

#[derive(Clone)]
pub(super) struct Preamble {
    turn: Turn,
    /// The tokens that begin a call.
    opening: Vec<u32>,
    stops: Vec<u32>,
}

impl Preamble {
    pub(super) fn new(turn: &Turn, tokens: &TokTrie, stops: &[u32]) -> Self {
        Self {
            turn: turn.clone(),
            opening: tokens.greedy_tokenize(turn.style.calls.opening().as_bytes()),
            stops: stops.into(),
        }
    }

    pub(super) fn follow(&self) -> Progress {
        let stream = self.turn.style.tokenizer.stream(&[]);
        let mut turn = self.turn.clone();
        turn.whole_calls = false;
        Progress {
            preamble: self.clone(),
            stream: stream.keeping_special_tokens(),
            parser: turn.parser(),
            text_tokens: 0,
            forced: VecDeque::new(),
        }
    }
}

/// One answer so far.
pub(super) struct Progress {
    preamble: Preamble,
    stream: TextStream,
    parser: Parser,
    /// Since the reasoning or the last call.
    text_tokens: usize,
    /// What is left of the opening, once it has begun.
    forced: VecDeque<u32>,
}

impl Progress {
    /// The only token that may come next, if the text is over.
    pub(super) fn forced(&mut self, logits: &[f32], allowed: &SimpleVob) -> Option<u32> {
        let Preamble { opening, stops, .. } = &self.preamble;
        if self.forced.is_empty() && self.parser.is_in_text() {
            let is_spent = self.text_tokens >= MAX_TEXT_TOKENS;
            if let Some(&stop) = stops.iter().find(|&&stop| allowed.is_allowed(stop)) {
                return is_spent.then_some(stop);
            }
            let best = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            if is_spent || stops.iter().any(|&stop| logits[stop as usize] == best) {
                self.forced.extend(opening);
            }
        }
        // Within a character, the grammar wants the rest of it first.
        if self
            .forced
            .front()
            .is_some_and(|&next| !allowed.is_allowed(next))
        {
            self.forced.clear();
        }
        self.forced.front().copied()
    }

    pub(super) fn accept(&mut self, token: u32) {
        self.forced.pop_front();
        self.text_tokens += usize::from(self.parser.is_in_text());
        let events = self.parser.push_text(&self.stream.push(token), false);
        if !events.iter().all(|event| matches!(event, Event::Text(_))) {
            self.text_tokens = 0;
        }
    }
}
