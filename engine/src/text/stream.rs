//! Decoding a token at a time.

use super::Tokenizer;

/// Turns tokens into text as they arrive, and never splits a character.
///
/// Made by [`Tokenizer::stream`]. Bytes that can never be UTF-8 become U+FFFD.
#[derive(Clone, Debug)]
pub struct TextStream {
    tokenizer: Tokenizer,
    /// The bytes of a character that is not finished yet.
    pending: Vec<u8>,
    /// Whether a space that comes next is only the one that the tokenizer puts before a text.
    skip_space: bool,
    keep_special: bool,
}

impl TextStream {
    pub(super) fn new(tokenizer: Tokenizer, skip_space: bool) -> Self {
        Self {
            tokenizer,
            pending: Vec::new(),
            skip_space,
            keep_special: false,
        }
    }

    /// Spells special tokens out, where by default they give nothing.
    #[must_use]
    pub fn keeping_special_tokens(self) -> Self {
        Self {
            keep_special: true,
            ..self
        }
    }

    /// The text that this token completes, which may be none.
    pub fn push(&mut self, id: u32) -> String {
        let mut bytes = self.tokenizer.token_bytes(id);
        if bytes.is_empty() || (self.tokenizer.is_special(id) && !self.keep_special) {
            return String::new();
        }
        if std::mem::take(&mut self.skip_space) {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        self.pending.extend(bytes);

        let tail = self
            .pending
            .utf8_chunks()
            .last()
            .map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let ready = self.pending.len() - if unfinished { tail.len() } else { 0 };
        String::from_utf8_lossy(self.pending.drain(..ready).as_slice()).into_owned()
    }

    /// What is left at the end: U+FFFD if the last character was cut short, and otherwise nothing.
    pub fn finish(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.pending)).into_owned()
    }
}
