//! Turning an object or an array into JSON as it arrives, from JSON, Python's or Gemma's notation.

use std::mem::take;

use serde_json::{Number, Value};

use super::{
    formats::GEMMA_QUOTE,
    marker::{Input, Step},
};

/// How reading something goes on.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Flow {
    Going,
    Done,
    Broken,
}

#[derive(Default)]
pub(super) struct Literal {
    depth: usize,
    quote: Option<Quote>,
    /// A number, a keyword or a bare key, so far.
    word: String,
}

#[derive(Clone, Copy)]
enum Quote {
    Escaping(char),
    Gemma,
}

impl Literal {
    /// The number of objects and arrays that are open.
    pub(super) fn depth(&self) -> usize {
        self.depth
    }

    pub(super) fn step(&mut self, input: &mut Input, json: &mut String) -> Step<Flow> {
        let Some(quote) = self.quote else {
            return self.outside_strings(input, json);
        };
        let ended = match quote {
            Quote::Gemma => in_gemma_string(input, json)?,
            Quote::Escaping(quote) => in_escaping_string(quote, input, json)?,
        };
        if ended {
            self.quote = None;
            json.push('"');
        }
        Ok(Flow::Going)
    }

    fn outside_strings(&mut self, input: &mut Input, json: &mut String) -> Step<Flow> {
        let next = input.peek()?;
        if self.depth == 0 && !next.is_whitespace() && !"{[".contains(next) {
            return Ok(Flow::Broken);
        }
        if next == '<' {
            // Any other tag means that the model left the value unfinished.
            if input.take(&[GEMMA_QUOTE])?.is_none() {
                return Ok(Flow::Broken);
            }
            self.quote = Some(Quote::Gemma);
            json.push('"');
            return Ok(Flow::Going);
        }
        match input.character()? {
            '"' | '\'' if self.word.is_empty() => {
                self.quote = Some(Quote::Escaping(next));
                json.push('"');
            }
            '{' | '[' | '}' | ']' | ',' | ':' => {
                self.finish_word(next == ':', json);
                json.push(next);
                self.depth += usize::from("{[".contains(next));
                self.depth -= usize::from("}]".contains(next));
                if self.depth == 0 {
                    return Ok(Flow::Done);
                }
            }
            _ if next.is_whitespace() && self.word.is_empty() => {}
            _ => self.word.push(next),
        }
        Ok(Flow::Going)
    }

    fn finish_word(&mut self, is_key: bool, json: &mut String) {
        let word = take(&mut self.word);
        match scalar(word.trim_end()) {
            Some(scalar) if !is_key => json.push_str(scalar),
            _ if word.is_empty() => {}
            _ => json.push_str(&Value::from(word.trim_end()).to_string()),
        }
    }
}

/// Returns whether the string has ended.
fn in_gemma_string(input: &mut Input, json: &mut String) -> Step<bool> {
    let ended = input.take(&[GEMMA_QUOTE])?.is_some();
    if !ended {
        escape(input.character()?, json);
    }
    Ok(ended)
}

/// Returns whether the string has ended.
fn in_escaping_string(quote: char, input: &mut Input, json: &mut String) -> Step<bool> {
    match input.character()? {
        end if end == quote => return Ok(true),
        '\\' => match input.character()? {
            known @ ('"' | '\\' | '/' | 'b' | 'f' | 'n' | 'r' | 't' | 'u') => {
                json.extend(['\\', known]);
            }
            '\'' => json.push('\''),
            'x' => json.push_str("\\u00"),
            other => {
                json.push_str("\\\\");
                escape(other, json);
            }
        },
        other => escape(other, json),
    }
    Ok(false)
}

/// The JSON of a number, a boolean or null. Templates print the last two as Python does.
pub(super) fn scalar(word: &str) -> Option<&str> {
    match word {
        "true" | "True" => Some("true"),
        "false" | "False" => Some("false"),
        "null" | "None" => Some("null"),
        _ => word.parse::<Number>().is_ok().then_some(word),
    }
}

/// Adds a character to a JSON string.
pub(super) fn escape(character: char, json: &mut String) {
    if character >= ' ' && !"\"\\".contains(character) {
        return json.push(character);
    }
    let quoted = Value::from(character.to_string()).to_string();
    json.push_str(&quoted[1..quoted.len() - 1]);
}

/// Knows whether JSON that passes through unchanged is within a string.
#[derive(Default)]
pub(super) struct Strings {
    pub inside: bool,
    escaped: bool,
}

impl Strings {
    pub(super) fn push(&mut self, character: char) {
        self.inside ^= character == '"' && !self.escaped;
        self.escaped = self.inside && character == '\\' && !self.escaped;
    }
}
