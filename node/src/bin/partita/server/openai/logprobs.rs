//! Log-probabilities, which the two endpoints spell differently.

use partita::Token;
use serde_json::{Map, Value, json};

use super::Service;

/// JSON has no infinity, and this is OpenAI's stand-in.
const FLOOR: f32 = -9999.0;

pub(super) fn for_chat(service: &Service, tokens: &[(Token, usize)]) -> Value {
    let entry = |&(id, logprob): &(u32, f32)| {
        let bytes = service.tokenizer.token_bytes(id);
        json!({"token": service.spelling(id), "logprob": logprob.max(FLOOR), "bytes": bytes})
    };
    let content = tokens.iter().map(|(token, _)| {
        let mut chosen = entry(&own(token));
        chosen["top_logprobs"] = token.alternatives.iter().map(entry).collect();
        chosen
    });
    json!({"content": content.collect::<Value>(), "refusal": null})
}

pub(super) fn for_completion(service: &Service, tokens: &[(Token, usize)]) -> Value {
    let column = |cell: &dyn Fn(&Token) -> Value| -> Value {
        tokens.iter().map(|(token, _)| cell(token)).collect()
    };
    let likeliest = |token: &Token| {
        let mut by_text = Map::new();
        for &(id, logprob) in token.alternatives.iter().chain([&own(token)]) {
            by_text
                .entry(service.spelling(id))
                .or_insert(logprob.max(FLOOR).into());
        }
        Value::Object(by_text)
    };
    json!({
        "tokens": column(&|token| service.spelling(token.id).into()),
        "token_logprobs": column(&|token| own(token).1.into()),
        "top_logprobs": column(&likeliest),
        "text_offset": tokens.iter().map(|&(_, offset)| offset).collect::<Value>(),
    })
}

fn own(token: &Token) -> (u32, f32) {
    (token.id, token.logprob.unwrap_or(FLOOR).max(FLOOR))
}
