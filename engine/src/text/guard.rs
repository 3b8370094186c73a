//! Keeps control tokens that are typed into a chat as text.
//!
//! Before the template runs, each one gets a [`BREAK`] after its first character, so the search for
//! control tokens passes over it. The breaks are taken out again before the text between control
//! tokens is tokenised. A chat that holds no control token is therefore not changed at all.

use std::collections::HashMap;

use serde_json::Value;

use crate::{Error, Result};

/// A noncharacter, which Unicode reserves for such uses. One that is typed is doubled.
pub(super) const BREAK: char = '\u{FDD0}';

/// Levels of JSON in a message, a tool or a variable, which bounds the stack that they take.
pub(super) const MAX_NESTING: usize = 128;

/// What some text is to the tokenizer, from the least powerful to the most.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(super) enum Power {
    /// The beginning of a control token.
    Prefix,
    /// A tag that the model writes inside its turn, such as `</think>` or `<tool_call>`.
    Tag,
    /// A token that begins or ends turns, such as `<|im_end|>`.
    Frame,
}

impl Power {
    /// Publishers do not mark every control token as special, so its look counts too.
    fn of(token: &str, special: bool) -> Option<Self> {
        let within = |open, close| token.starts_with(open) && token.ends_with(close);
        let for_calls = ["<|tool_call", "<｜tool▁call", "<｜tool▁sep"];
        if matches!(token, "<think>" | "</think>" | "[THINK]" | "[/THINK]")
            || for_calls.iter().any(|start| token.starts_with(start))
        {
            Some(Self::Tag)
        } else if special || within("<|", "|>") || within("<｜", "｜>") {
            Some(Self::Frame)
        } else {
            (within("<", ">") || within("[", "]")).then_some(Self::Tag)
        }
    }
}

pub(super) struct Guard {
    /// Every control token, and every beginning of one.
    prefixes: HashMap<String, Power>,
    /// Whether a control token starts with this byte. Most text is passed over by this alone.
    starts: [bool; 256],
}

impl Guard {
    /// Takes the tokenizer's added tokens, each with whether it is special.
    pub(super) fn new<'a>(added: impl Iterator<Item = (&'a str, bool)>) -> Self {
        let (mut prefixes, mut starts) = (HashMap::new(), [false; 256]);
        for (token, special) in added {
            if let (Some(power), Some(first)) = (Power::of(token, special), token.bytes().next()) {
                starts[usize::from(first)] = true;
                for (end, _) in token.char_indices().skip(1) {
                    prefixes
                        .entry(token[..end].to_owned())
                        .or_insert(Power::Prefix);
                }
                prefixes.insert(token.to_owned(), power);
            }
        }
        Self { prefixes, starts }
    }

    /// Breaks the tokens of at least this `power` in every string and key of `value`.
    pub(super) fn protect(&self, value: &Value, power: Power) -> Result<Value> {
        self.protect_nested(value, power, MAX_NESTING)
    }

    fn protect_nested(&self, value: &Value, power: Power, levels: usize) -> Result<Value> {
        let Some(levels) = levels.checked_sub(1) else {
            return Err(Error::Input(format!(
                "the chat nests JSON over {MAX_NESTING} deep"
            )));
        };
        let inner = |value| self.protect_nested(value, power, levels);
        match value {
            Value::String(text) => Ok(self.protect_text(text, power).into()),
            Value::Array(items) => items.iter().map(inner).collect(),
            Value::Object(fields) => fields
                .iter()
                .map(|(key, value)| Ok((self.protect_key(key, power), inner(value)?)))
                .collect(),
            scalar => Ok(scalar.clone()),
        }
    }

    fn protect_text(&self, text: &str, power: Power) -> String {
        // Templates trim, and whatever they put next could finish a token that is begun here.
        let end = text.trim_end().len();
        let mut protected = String::with_capacity(text.len());
        for (at, character) in text.char_indices() {
            protected.push(character);
            if character == BREAK || (at < end && self.begins_token(&text[at..end], power)) {
                protected.push(BREAK);
            }
        }
        protected
    }

    /// Some templates write the keys of a schema as tags, which would make a token of `|im_end|`.
    fn protect_key(&self, key: &str, power: Power) -> String {
        let mut protected = self.protect_text(key, power);
        if self.begins_token(&format!("<{key}>"), Power::Frame) {
            protected.insert(0, BREAK);
        }
        protected
    }

    /// Whether `text` starts with a token of at least this `power`, or ends part way through one.
    fn begins_token(&self, text: &str, power: Power) -> bool {
        if !self.starts[usize::from(text.as_bytes()[0])] {
            return false;
        }
        let mut found = Power::Prefix;
        for (at, character) in text.char_indices() {
            match self.prefixes.get(&text[..at + character.len_utf8()]) {
                Some(&known) if known >= power => return true,
                Some(&known) => found = known,
                None => return false,
            }
        }
        found == Power::Prefix
    }
}

/// A filter for the characters of protected text that keeps those which were typed.
pub(super) fn typed() -> impl Fn(char) -> bool {
    let after_break = std::cell::Cell::new(false);
    move |character| {
        after_break.set(character == BREAK && !after_break.get());
        !after_break.get()
    }
}
