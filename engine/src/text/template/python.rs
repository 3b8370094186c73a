//! Values as Python prints them, since that is what models were trained on.

use std::fmt::Write;

use minijinja::{Error, ErrorKind, Value, value::ValueKind};

use super::MAX_BYTES;
use crate::text::guard::{BREAK, MAX_NESTING};

/// Python's `str`.
pub(super) fn str(value: &Value) -> Result<String, Error> {
    const REPR: Style = Style {
        json: false,
        ascii: false,
        sort_keys: false,
        indent: None,
        comma: ", ",
        colon: ": ",
    };
    match value.kind() {
        ValueKind::String | ValueKind::Undefined => Ok(value.to_string()),
        _ => REPR.print(value),
    }
}

/// The options of `json.dumps`, or with `json` off, `repr`.
pub(super) struct Style<'a> {
    pub(super) json: bool,
    pub(super) ascii: bool,
    pub(super) sort_keys: bool,
    pub(super) indent: Option<usize>,
    pub(super) comma: &'a str,
    pub(super) colon: &'a str,
}

impl Style<'_> {
    pub(super) fn print(&self, value: &Value) -> Result<String, Error> {
        let mut text = String::new();
        self.value(value, 0, &mut text)?;
        Ok(text)
    }

    fn value(&self, value: &Value, depth: usize, out: &mut String) -> Result<(), Error> {
        match value.kind() {
            ValueKind::String => self.string(value.as_str().unwrap_or_default(), out)?,
            ValueKind::Number if !value.is_integer() => float(value.clone().try_into()?, out)?,
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => {
                self.collection(value, depth, out)?;
            }
            ValueKind::None | ValueKind::Undefined if self.json => out.push_str("null"),
            ValueKind::Bool if self.json => write!(out, "{}", value.is_true())?,
            _ => write!(out, "{value}")?,
        }
        Ok(())
    }

    fn collection(&self, value: &Value, depth: usize, out: &mut String) -> Result<(), Error> {
        if depth > 2 * MAX_NESTING {
            return Err(Error::new(
                ErrorKind::InvalidOperation,
                "a value is nested too deeply",
            ));
        }
        let is_map = value.kind() == ValueKind::Map;
        let mut entries: Vec<Value> = value.try_iter()?.collect();
        if is_map && self.sort_keys {
            entries.sort();
        }
        out.push(if is_map { '{' } else { '[' });
        for (index, entry) in entries.iter().enumerate() {
            if out.len() > MAX_BYTES {
                return Err(ErrorKind::WriteFailure.into());
            }
            if index > 0 {
                out.push_str(self.comma);
            }
            self.new_line(depth + 1, out);
            if is_map {
                let key = if self.json {
                    str(entry)?.into()
                } else {
                    entry.clone()
                };
                self.value(&key, depth + 1, out)?;
                out.push_str(self.colon);
                self.value(&value.get_item(entry)?, depth + 1, out)?;
            } else {
                self.value(entry, depth + 1, out)?;
            }
        }
        if !entries.is_empty() {
            self.new_line(depth, out);
        }
        out.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn new_line(&self, depth: usize, out: &mut String) {
        if let Some(indent) = self.indent {
            out.push('\n');
            out.extend(std::iter::repeat_n(' ', indent * depth));
        }
    }

    fn string(&self, text: &str, out: &mut String) -> std::fmt::Result {
        let double = self.json || (text.contains('\'') && !text.contains('"'));
        let quote = if double { '"' } else { '\'' };
        out.push(quote);
        for character in text.chars() {
            match character {
                '\n' => out.push_str("\\n"),
                '\r' => out.push_str("\\r"),
                '\t' => out.push_str("\\t"),
                '\x08' if self.json => out.push_str("\\b"),
                '\x0c' if self.json => out.push_str("\\f"),
                c if c == quote || c == '\\' => write!(out, "\\{c}")?,
                c if !self.json && c.is_control() => write!(out, "\\x{:02x}", u32::from(c))?,
                c if c < ' ' || (self.ascii && c > '~' && c != BREAK) => {
                    for unit in c.encode_utf16(&mut [0; 2]) {
                        write!(out, "\\u{unit:04x}")?;
                    }
                }
                c => out.push(c),
            }
        }
        out.push(quote);
        Ok(())
    }
}

/// Rust turns to exponents at the same sizes as Python, but gives them no sign or padding.
fn float(number: f64, out: &mut String) -> std::fmt::Result {
    let text = format!("{number:?}");
    match text
        .split_once('e')
        .map(|(digits, exponent)| (digits, exponent.parse::<i32>()))
    {
        Some((digits, Ok(exponent))) => write!(out, "{digits}e{exponent:+03}"),
        _ => out.write_str(&text),
    }
}
