//! Where each token's log-probability belongs in a raw prompt's answer.

use partita::{TextStream, Tokenizer};

use super::Logprob;

/// Counts characters as the text has them: a control token adds none, and the tokens that share a
/// character all have its offset.
pub(super) struct Offsets {
    tokenizer: Tokenizer,
    decoder: TextStream,
    /// Characters that the tokens so far decode to.
    decoded: usize,
    /// Characters that the client has been sent. A stop string keeps some back.
    sent: usize,
    /// Those whose text is still kept back.
    waiting: Vec<Logprob>,
}

impl Offsets {
    /// For the tokens that follow `prompt`, in a text that has `sent` characters before them.
    pub(super) fn new(tokenizer: &Tokenizer, prompt: &[u32], sent: usize) -> Self {
        Self {
            tokenizer: tokenizer.clone(),
            decoder: tokenizer.stream(prompt),
            decoded: sent,
            sent,
            waiting: Vec::new(),
        }
    }

    pub(super) fn push(&mut self, token: u32, logprob: Option<f32>, alternatives: Vec<(u32, f32)>) {
        let added = self.decoder.push(token).chars().count();
        // Before its own text, a token may release a character that was never finished.
        let own = str::from_utf8(self.tokenizer.token_bytes(token));
        let released = added.saturating_sub(own.map_or(added, |own| own.chars().count()));
        self.waiting.push(Logprob {
            token,
            logprob,
            alternatives,
            offset: self.decoded + released,
        });
        self.decoded += added;
    }

    /// The entries that can go out with `text`. With the `last`, all do, and none points past it.
    pub(super) fn release(&mut self, text: &str, last: bool) -> Vec<Logprob> {
        self.sent += text.chars().count();
        let ready = (self.waiting).partition_point(|entry| last || entry.offset <= self.sent);
        let within_text = |entry: Logprob| Logprob {
            offset: entry.offset.min(self.sent),
            ..entry
        };
        self.waiting.drain(..ready).map(within_text).collect()
    }
}
