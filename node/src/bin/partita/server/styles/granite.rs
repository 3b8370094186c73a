//! Granite 3: `<|tool_call|>` and a JSON list of calls, to the end of the turn. From 3.3 on it may
//! reason, as `<think>...</think><response>...</response>`.

use serde_json::{Value, json};

use super::*;

const CALLS: &str = "<|tool_call|>";
/// Granite 3.1 often spells its tag so.
const SPELT_CALLS: &str = "<tool_call>";
const THINK: &str = "<think>";
const END_THINK: &str = "</think>";
const RESPONSE: &str = "<response>";
const END_RESPONSE: &str = "</response>";

pub(super) struct Granite;

impl Style for Granite {
    fn tags(&self) -> &'static [&'static str] {
        &[CALLS, THINK, END_THINK, RESPONSE, END_RESPONSE]
    }

    /// The template shows only a message's content, so earlier calls have to be written into it.
    fn prepare(&self, chat: &mut Chat) {
        for message in &mut chat.messages {
            let Some(Value::Array(calls)) = message.extra.remove("tool_calls") else {
                continue;
            };
            let calls = calls
                .iter()
                .filter_map(|call| Call::from_json(&call["function"]));
            let written = calls.map(|Call { name, arguments }| {
                let arguments = if arguments.is_empty() {
                    "{}"
                } else {
                    &arguments
                };
                format!(r#"{{"name": {}, "arguments": {arguments}}}"#, json!(name))
            });
            message.content += &format!("{CALLS}[{}]", written.collect::<Vec<_>>().join(", "));
        }
    }

    fn parser(&self, turn: Turn) -> Parser {
        Parser::new(
            Reading {
                state: State::Start,
                tools: turn.tools,
            },
            false,
        )
    }

    fn grammar(&self, shape: &Shape) -> String {
        let more = if shape.parallel {
            r#"(", " call)*"#
        } else {
            ""
        };
        let calls = format!(r#"{} "[" call {more} "]""#, shape.tag(CALLS));
        format!("start: {}", shape.either("answer", &calls))
    }
}

enum State {
    Start,
    Reasoning,
    Response,
    Content,
    Calls { tag: &'static str, json: String },
}

struct Reading {
    state: State,
    tools: bool,
}

impl Reader for Reading {
    fn expected(&self) -> &'static [&'static str] {
        match (&self.state, self.tools) {
            (State::Start, true) => &[THINK, CALLS, SPELT_CALLS],
            (State::Start, false) => &[THINK],
            (State::Reasoning, _) => &[END_THINK],
            (State::Response, true) => &[RESPONSE, END_RESPONSE, CALLS, SPELT_CALLS],
            (State::Response, false) => &[RESPONSE, END_RESPONSE],
            (State::Content, true) => &[CALLS, SPELT_CALLS],
            (State::Content, false) | (State::Calls { .. }, _) => &[],
        }
    }

    fn tag(&mut self, tag: &'static str, parts: &mut Parts) {
        parts.boundary();
        self.state = match tag {
            THINK => State::Reasoning,
            CALLS | SPELT_CALLS => State::Calls {
                tag,
                json: String::new(),
            },
            _ => State::Response,
        };
    }

    fn text(&mut self, text: &str, parts: &mut Parts) {
        match &mut self.state {
            State::Reasoning => parts.text(Part::Reasoning, text),
            State::Calls { json, .. } => json.push_str(text),
            State::Start if !text.trim().is_empty() => {
                self.state = State::Content;
                parts.text(Part::Content, text);
            }
            _ => parts.text(Part::Content, text),
        }
    }

    fn end(&mut self, parts: &mut Parts) {
        match &self.state {
            State::Reasoning => return parts.flush(Part::Reasoning),
            State::Calls { tag, json } => match read_calls(json) {
                Some((calls, rest)) => {
                    calls.into_iter().for_each(|call| parts.call(call));
                    parts.text(Part::Content, rest);
                }
                None => parts.text(Part::Content, &format!("{tag}{json}")),
            },
            _ => {}
        }
        parts.flush(Part::Content);
    }
}

/// A list of calls or a single one, and the text after it.
fn read_calls(json: &str) -> Option<(Vec<Call>, &str)> {
    let mut values = serde_json::Deserializer::from_str(json).into_iter();
    let calls = match values.next()?.ok()? {
        Value::Array(calls) => calls.iter().map(Call::from_json).collect::<Option<_>>()?,
        call => vec![Call::from_json(&call)?],
    };
    Some((calls, &json[values.byte_offset()..]))
}
