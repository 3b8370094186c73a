//! Parsing a request within a bound on memory.

use serde_json::Value;

use crate::server::error::{ApiError, Result};

/// Several times the text of a million tokens.
pub(crate) const MAX_REQUEST_BYTES: usize = 16 << 20;

const MAX_VALUES: usize = 2 << 20;

/// The most that a parsed value takes, though two bytes of text can spell it.
const BYTES_PER_VALUE: usize = 150;

/// A list or an object sets aside room for so many values at once.
const VALUES_PER_CONTAINER: usize = 4;

pub(crate) fn parse(json: &[u8]) -> Result<Value> {
    check_length(json.len())?;
    if count_values(json) > MAX_VALUES {
        return Err(ApiError::too_large(format!(
            "a request may have up to {MAX_VALUES} JSON values, \
             where a list or an object counts as {VALUES_PER_CONTAINER}"
        )));
    }
    serde_json::from_slice(without_byte_order_mark(json))
        .map_err(|problem| ApiError::bad_request(format!("this is not valid JSON: {problem}")))
}

pub(in crate::server) fn check_length(bytes: usize) -> Result<()> {
    if bytes <= MAX_REQUEST_BYTES {
        return Ok(());
    }
    let most = MAX_REQUEST_BYTES >> 20;
    Err(ApiError::too_large(format!(
        "a request may have up to {most} MiB"
    )))
}

/// The most memory that this text takes once it is parsed.
pub(super) fn parsed_bytes(json: &[u8]) -> usize {
    json.len() + count_values(json) * BYTES_PER_VALUE
}

/// Windows puts one before text.
pub(crate) fn without_byte_order_mark(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)
}

fn count_values(json: &[u8]) -> usize {
    let (mut values, mut in_string, mut escaped) = (0, false, false);
    for byte in json {
        match byte {
            _ if escaped => escaped = false,
            b'\\' => escaped = true,
            b'"' => in_string = !in_string,
            _ if in_string => {}
            b',' | b':' => values += 1,
            b'[' | b'{' => values += VALUES_PER_CONTAINER,
            _ => {}
        }
    }
    values
}

#[test]
fn punctuation_in_a_string_is_not_counted() {
    assert_eq!(
        count_values(br#"["[,\"{:\\", 1]"#),
        VALUES_PER_CONTAINER + 1
    );
}
