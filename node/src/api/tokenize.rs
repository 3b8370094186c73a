//! Tokenising a prompt, and refusing early one that cannot fit.
//!
//! The tokenizer takes about a hundred bytes of memory for each byte of text. So a long text is
//! first counted a piece at a time, and the count stops as soon as it is too high.

use partita_engine::Tokenizer;

use super::Prompt;
use crate::{Error, Result};

const PIECE_BYTES: usize = 64 << 10;

/// A cut between pieces may split a word into a few more tokens than the whole text has there.
const TOKENS_PER_CUT: usize = 32;

/// The longest text that is tokenised whole: this, or `BYTES_PER_TOKEN` for each token of room.
const MAX_TEXT_BYTES: usize = 4 << 20;

/// Twice what prose and code take.
const BYTES_PER_TOKEN: usize = 8;

impl Prompt {
    /// Its tokens, if there are at most `room`. A text that is far too long is refused before all
    /// of it is read. This blocks, which [`Coordinator::tokenize`](crate::Coordinator::tokenize)
    /// does not.
    pub fn encode(self, tokenizer: &Tokenizer, room: usize) -> Result<Vec<u32>> {
        let ids = match self {
            Self::Tokens(ids) => ids,
            Self::Text(text) => {
                check_length(tokenizer, &text, room)?;
                tokenizer.encode(&text).map_err(refusal)?
            }
            Self::Chat(chat) => {
                let text = tokenizer.render_chat(&chat).map_err(refusal)?;
                check_length(tokenizer, &text, room)?;
                tokenizer.encode_chat(&chat).map_err(refusal)?
            }
        };
        match ids.len() {
            tokens if tokens > room => Err(Error::ContextExceeded { tokens, room }),
            _ => Ok(ids),
        }
    }
}

fn check_length(tokenizer: &Tokenizer, text: &str, room: usize) -> Result<()> {
    if text.len() <= room.max(PIECE_BYTES) {
        return Ok(());
    }
    let (mut rest, mut tokens) = (text, 0);
    while !rest.is_empty() {
        let (piece, after) = rest.split_at(rest.floor_char_boundary(PIECE_BYTES));
        let in_piece = tokenizer.encode(piece).map_err(refusal)?.len();
        tokens += in_piece.saturating_sub(TOKENS_PER_CUT);
        if tokens > room {
            return Err(Error::ContextExceeded { tokens, room });
        }
        rest = after;
    }
    let most = MAX_TEXT_BYTES.max(room.saturating_mul(BYTES_PER_TOKEN));
    if text.len() > most {
        return Err(Error::Request(format!(
            "the prompt has {} bytes of text, but may have at most {most}",
            text.len()
        )));
    }
    Ok(())
}

fn refusal(cause: partita_engine::Error) -> Error {
    Error::Request(cause.to_string())
}
