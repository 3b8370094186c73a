mod chats;
mod decoding;
mod files;
mod gguf;
mod published;
mod reshaping;
mod templates;

use serde_json::{Value, json};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use super::*;

const CHATML: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n\
    {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

fn added(id: usize, content: &str, special: bool) -> Value {
    json!({"id": id, "content": content, "special": special,
           "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
}

fn numbered(tokens: impl IntoIterator<Item = String>) -> Value {
    tokens.into_iter().zip(0..).collect()
}

/// One token for each byte, two merges, and Qwen's control tokens from id 258 on.
fn byte_level_json() -> String {
    let mut letters: Vec<String> = ByteLevel::alphabet()
        .into_iter()
        .map(String::from)
        .collect();
    letters.sort();
    letters.extend(["hi".into(), "Ġhi".into()]);
    let level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
    json!({
        "added_tokens": [
            added(258, "<|im_start|>", true), added(259, "<|im_end|>", true),
            added(260, "<think>", false), added(261, "</think>", false),
        ],
        "truncation": {"max_length": 4, "strategy": "LongestFirst", "stride": 0},
        "pre_tokenizer": level, "decoder": level,
        "model": {"type": "BPE", "vocab": numbered(letters), "merges": ["h i", "Ġ hi"]},
    })
    .to_string()
}

fn byte_level(template: &str) -> Tokenizer {
    Tokenizer::from_json(&byte_level_json(), Some(template)).unwrap()
}

/// Laid out like Mixtral's, but with merges that lead to `<s>`.
fn sentence_piece(template: &str) -> Tokenizer {
    let words = ["<s>", "▁", "h", "i", "hi", "▁hi", "<", "s", ">", "<s"].map(String::from);
    let bytes = (0..=255).map(|byte| format!("<0x{byte:02X}>"));
    let json = json!({
        "added_tokens": [added(0, "<s>", true)],
        "pre_tokenizer":
            {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false},
        "decoder": {"type": "Sequence", "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"}, {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ]},
        "model": {"type": "BPE", "byte_fallback": true, "merges": ["h i", "▁ hi", "< s", "<s >"],
                  "vocab": numbered(words.into_iter().chain(bytes))},
    });
    Tokenizer::from_json(&json.to_string(), Some(template)).unwrap()
}

fn asking(text: &str) -> Chat {
    Chat::new([Message::user(text)])
}

fn object(value: Value) -> serde_json::Map<String, Value> {
    serde_json::from_value(value).unwrap()
}
