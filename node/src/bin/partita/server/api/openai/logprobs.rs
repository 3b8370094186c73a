//! Log-probabilities, which the two endpoints spell differently.

use partita::Tokenizer;
use serde_json::{Map, Value, json};

use crate::server::generation::Logprob;

/// JSON has no infinity, and this is OpenAI's stand-in.
const FLOOR: f32 = -9999.0;

/// A list with an object for each token.
pub(in crate::server::api) fn for_chat(tokenizer: &Tokenizer, entries: &[Logprob]) -> Vec<Value> {
    let object = |&(id, logprob): &(u32, f32)| {
        let bytes = tokenizer.token_bytes(id);
        json!({"token": spelling(bytes), "logprob": logprob.max(FLOOR), "bytes": bytes})
    };
    let with_alternatives = |entry: &Logprob| {
        let mut chosen = object(&(entry.token, entry.logprob.unwrap_or(FLOOR)));
        chosen["top_logprobs"] = entry.alternatives.iter().map(object).collect();
        chosen
    };
    entries.iter().map(with_alternatives).collect()
}

/// An object with a list for each field.
pub(super) fn for_completion(tokenizer: &Tokenizer, entries: &[Logprob]) -> Value {
    let column = |cell: &dyn Fn(&Logprob) -> Value| entries.iter().map(cell).collect::<Value>();
    json!({
        "tokens": column(&|entry| spelling(tokenizer.token_bytes(entry.token)).into()),
        "token_logprobs": column(&|entry| entry.logprob.map(|own| own.max(FLOOR)).into()),
        "top_logprobs": column(&|entry| likeliest(tokenizer, entry).into()),
        "text_offset": column(&|entry| entry.offset.into()),
    })
}

/// The alternatives and the token itself, by their text.
fn likeliest(tokenizer: &Tokenizer, entry: &Logprob) -> Option<Map<String, Value>> {
    let own = (entry.token, entry.logprob?);
    let mut by_text = Map::new();
    for &(id, logprob) in entry.alternatives.iter().chain([&own]) {
        let text = spelling(tokenizer.token_bytes(id));
        by_text.entry(text).or_insert(logprob.max(FLOOR).into());
    }
    Some(by_text)
}

/// A token that is only part of a character is written as OpenAI does: `bytes:\xf0\x9f`.
fn spelling(bytes: &[u8]) -> String {
    let escaped = bytes.iter().map(|byte| format!("\\x{byte:02x}"));
    match str::from_utf8(bytes) {
        Ok(text) => text.into(),
        Err(_) => format!("bytes:{}", escaped.collect::<String>()),
    }
}
