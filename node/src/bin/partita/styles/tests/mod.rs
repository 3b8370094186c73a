pub(crate) mod families;
mod reading;
pub(crate) mod round_trips;
pub(crate) mod support;

use partita::Message;
use serde_json::{Map, json};

use self::support::*;
use super::*;

/// Reads `text` whole, cut in two at every character, and a byte at a time.
#[track_caller]
fn read_cut_anywhere(turn: &Turn, text: &str) -> Vec<Event> {
    let whole = read(turn, [text]);
    for (at, _) in text.char_indices() {
        assert_eq!(read(turn, [&text[..at], &text[at..]]), whole, "cut at {at}");
    }
    let mut stream = turn.style.tokenizer.stream(&[]);
    let pieces: Vec<_> = text.bytes().map(|byte| stream.push(byte.into())).collect();
    assert_eq!(read(turn, pieces.iter().map(String::as_str)), whole);
    whole
}
