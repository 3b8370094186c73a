//! Splitting an answer into its parts as it streams, wherever its tokens cut it.

use std::mem::take;

use serde_json::Value;

#[derive(Clone, Debug, PartialEq)]
pub(in crate::server) enum Part {
    Reasoning(String),
    Content(String),
    /// Only ever whole, so that a client never runs half a call.
    Call(Call),
}

#[derive(Clone, Debug, PartialEq)]
pub(in crate::server) struct Call {
    pub name: String,
    /// JSON.
    pub arguments: String,
}

impl Call {
    /// Reads `{"name": ..., "arguments": ...}`.
    pub(super) fn from_json(call: &Value) -> Option<Self> {
        let arguments = match call.get("arguments").or(call.get("parameters")) {
            Some(Value::String(json)) => json.clone(),
            Some(Value::Null) | None => "{}".into(),
            Some(arguments) => arguments.to_string(),
        };
        Some(Self {
            name: call["name"].as_str()?.into(),
            arguments,
        })
    }
}

/// A style's state machine.
pub(super) trait Reader: Send {
    /// The tags that mean something at this point. Any other is text.
    fn expected(&self) -> &'static [&'static str];
    fn tag(&mut self, tag: &'static str, parts: &mut Parts);
    fn text(&mut self, text: &str, parts: &mut Parts);
    fn end(&mut self, parts: &mut Parts);
}

/// Collects parts, without the white space that only sets a tag apart.
#[derive(Default)]
pub(super) struct Parts {
    ready: Vec<Part>,
    /// White space that a tag may yet follow.
    space: String,
    after_tag: bool,
}

impl Parts {
    pub(super) fn text(&mut self, kind: fn(String) -> Part, text: &str) {
        let text = if self.after_tag {
            text.trim_start()
        } else {
            text
        };
        let (words, space) = text.split_at(text.trim_end().len());
        if !words.is_empty() {
            self.after_tag = false;
            self.ready.push(kind(take(&mut self.space) + words));
        }
        self.space.push_str(space);
    }

    pub(super) fn call(&mut self, call: Call) {
        self.boundary();
        self.ready.push(Part::Call(call));
    }

    pub(super) fn boundary(&mut self) {
        self.space.clear();
        self.after_tag = true;
    }

    /// Ends the answer with the white space that it ended with.
    pub(super) fn flush(&mut self, kind: fn(String) -> Part) {
        self.ready.extend(
            Some(take(&mut self.space))
                .filter(|space| !space.is_empty())
                .map(kind),
        );
    }
}

pub(in crate::server) struct Parser {
    reader: Box<dyn Reader>,
    /// Text that may turn out to begin a tag.
    held: String,
    parts: Parts,
}

impl Parser {
    pub(super) fn new(reader: impl Reader + 'static, after_tag: bool) -> Self {
        let parts = Parts {
            after_tag,
            ..Parts::default()
        };
        Self {
            reader: Box::new(reader),
            held: String::new(),
            parts,
        }
    }

    /// The parts that are now certain. `last` holds nothing back.
    pub(in crate::server) fn push(&mut self, text: &str, last: bool) -> Vec<Part> {
        let text = take(&mut self.held) + text;
        let mut rest = text.as_str();
        // A character at a time, since each may change which tags are expected.
        while let Some(character) = rest.chars().next() {
            let expected = self.reader.expected();
            if let Some(tag) = expected.iter().find(|&tag| rest.starts_with(tag)) {
                self.reader.tag(tag, &mut self.parts);
                rest = &rest[tag.len()..];
            } else if !last && expected.iter().any(|tag| tag.starts_with(rest)) {
                break;
            } else {
                let (text, after) = rest.split_at(character.len_utf8());
                self.reader.text(text, &mut self.parts);
                rest = after;
            }
        }
        self.held = rest.into();
        if last {
            self.reader.end(&mut self.parts);
        }
        joined(take(&mut self.parts.ready))
    }
}

/// Joins neighbouring texts of one kind.
pub(super) fn joined(mut parts: Vec<Part>) -> Vec<Part> {
    parts.dedup_by(|next, kept| match (kept, next) {
        (Part::Content(kept), Part::Content(next))
        | (Part::Reasoning(kept), Part::Reasoning(next)) => {
            kept.push_str(next);
            true
        }
        _ => false,
    });
    parts
}
