//! The JSON files beside safetensors.

use std::path::Path;

use serde_json::{Map, Value};

use super::{Container, Name, Settings, file::DataFile};
use crate::error::Result;

/// The largest published index has 14 MB.
pub(super) const MAX_JSON_BYTES: u64 = 100 << 20;
pub(super) const END_TOKENS: Name = ["eos_token_id", ""];

pub(super) fn read(path: &Path) -> Result<Map<String, Value>> {
    let file = DataFile::open(path)?;
    if file.length > MAX_JSON_BYTES {
        return Err(file.fault(format!(
            "a JSON file can have at most {MAX_JSON_BYTES} bytes"
        )));
    }
    let mut bytes = vec![0; file.length as usize];
    file.read_at(0, &mut bytes)?;
    let text = String::from_utf8(bytes).map_err(|_| file.fault("it is not UTF-8 text"))?;
    serde_json::from_str(&quote_infinity(text.trim_start_matches('\u{feff}')))
        .map_err(|error| file.fault(format!("it is not a JSON object: {error}")))
}

/// Python writes a bare `Infinity`, which JSON lacks. This spells it as transformers 5 does.
fn quote_infinity(text: &str) -> String {
    let (mut in_string, mut escaped) = (false, false);
    let mut quoted = String::with_capacity(text.len());
    for character in text.chars() {
        in_string ^= character == '"' && !escaped;
        escaped = character == '\\' && !escaped;
        quoted.push(character);
        if !in_string && quoted.ends_with("Infinity") {
            quoted.replace_range(
                quoted.len() - "Infinity".len()..,
                r#"{"__float__":"Infinity"}"#,
            );
        }
    }
    quoted
}

/// The folder's `generation_config.json`, which is empty if there is none.
pub(super) fn generation_config(folder: &Path) -> Result<Settings> {
    let path = folder.join("generation_config.json");
    let values = if path.exists() {
        read(&path)?
    } else {
        Map::new()
    };
    Ok(Settings::new(&path, Container::Safetensors, values))
}

/// The end tokens that either file names.
pub(super) fn stop_tokens(generation: &Settings, config: &Settings) -> Result<Vec<u32>> {
    Ok([
        generation.one_or_many(END_TOKENS)?,
        config.one_or_many(END_TOKENS)?,
    ]
    .concat())
}
