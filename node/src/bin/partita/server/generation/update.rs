//! An answer as it grows, in no API's words.

use std::ops::AddAssign;

use super::Piece;

/// What a token adds to a choice, or many tokens.
#[derive(Clone, Default)]
pub(in crate::server) struct Update {
    pub index: usize,
    pub pieces: Vec<Piece>,
    /// Empty unless they were asked for.
    pub logprobs: Vec<Logprob>,
    pub ending: Option<Ending>,
}

#[derive(Clone)]
pub(in crate::server) struct Logprob {
    pub token: u32,
    /// `None` for a prompt's first token, which nothing predicts.
    pub logprob: Option<f32>,
    pub alternatives: Vec<(u32, f32)>,
    /// The characters of the choice's text that come before it.
    pub offset: usize,
}

#[derive(Clone)]
pub(in crate::server) struct Ending {
    pub reason: StopReason,
    pub usage: Usage,
}

#[derive(Clone, PartialEq)]
pub(in crate::server) enum StopReason {
    EndOfTurn,
    ToolCalls,
    StopString(String),
    MaxTokens,
    ContextFull,
}

impl StopReason {
    pub(in crate::server) fn cuts_short(&self) -> bool {
        matches!(self, Self::MaxTokens | Self::ContextFull)
    }
}

/// In tokens. A prompt counts with the first of its choices only.
#[derive(Clone, Copy, Default)]
pub(in crate::server) struct Usage {
    pub prompt: usize,
    /// Of `prompt`.
    pub cached: usize,
    pub generated: usize,
    /// Of `generated`.
    pub reasoning: usize,
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.prompt += other.prompt;
        self.cached += other.cached;
        self.generated += other.generated;
        self.reasoning += other.reasoning;
    }
}

impl Update {
    pub(in crate::server) fn append(&mut self, next: Self) {
        for piece in next.pieces {
            match (self.pieces.last_mut(), piece) {
                (Some(Piece::Reasoning(text)), Piece::Reasoning(more))
                | (Some(Piece::Text(text)), Piece::Text(more))
                | (Some(Piece::Arguments(text)), Piece::Arguments(more)) => text.push_str(&more),
                (_, piece) => self.pieces.push(piece),
            }
        }
        self.index = next.index;
        self.logprobs.extend(next.logprobs);
        self.ending = next.ending;
    }

    /// Without reasoning and calls.
    pub(in crate::server) fn text(&self) -> String {
        let texts = self.pieces.iter().filter_map(|piece| match piece {
            Piece::Text(text) => Some(text.as_str()),
            _ => None,
        });
        texts.collect()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.pieces.is_empty() && self.logprobs.is_empty() && self.ending.is_none()
    }
}
