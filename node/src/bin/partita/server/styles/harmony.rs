//! gpt-oss: a series of messages, each a header, `<|message|>` and a body. The header names a
//! channel, `analysis` for reasoning, and a recipient if the body is a call's arguments.

use std::mem::replace;

use serde::de::IgnoredAny;

use super::*;

const START: &str = "<|start|>";
const CHANNEL: &str = "<|channel|>";
const CONSTRAIN: &str = "<|constrain|>";
const MESSAGE: &str = "<|message|>";
const END: &str = "<|end|>";
const CALL: &str = "<|call|>";
const RETURN: &str = "<|return|>";

pub(super) struct Harmony;

impl Style for Harmony {
    fn tags(&self) -> &'static [&'static str] {
        &[START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN]
    }

    fn prepare(&self, chat: &mut Chat) {
        for message in &mut chat.messages {
            // The template refuses a call that comes with both.
            if let Some(reasoning) = message.extra.remove("reasoning_content")
                && message.content.is_empty()
            {
                message.extra.insert("thinking".into(), reasoning);
            }
        }
        if let Some(effort) = chat.variables.get_mut("reasoning_effort") {
            match effort.as_str() {
                Some("none" | "minimal") => *effort = "low".into(),
                Some("xhigh" | "max") => *effort = "high".into(),
                _ => {}
            }
        }
    }

    fn parser(&self, turn: Turn) -> Parser {
        Parser::new(
            Reading {
                state: State::Header(String::new()),
                tools: turn.tools,
            },
            false,
        )
    }

    fn grammar(&self, shape: &Shape) -> String {
        let [start, channel, constrain, message, end] =
            [START, CHANNEL, CONSTRAIN, MESSAGE, END].map(|tag| shape.tag(tag));
        let calls = shape.tools.iter().enumerate().map(|(index, name)| {
            format!(r#""commentary to=functions.{name} " {constrain} "json" {message} arguments_{index}"#)
        });
        let calls = calls.collect::<Vec<_>>().join(" | ");
        let last = shape.either(&format!(r#""final" {message} answer"#), &calls);
        let reasoning =
            format!(r#""analysis" {message} TEXT? {end} {start} "assistant" {channel}"#);
        format!("start: {channel} ({reasoning})? {last}")
    }
}

enum State {
    Header(String),
    Text(fn(String) -> Part),
    Call(Call),
}

struct Reading {
    state: State,
    tools: bool,
}

impl Reading {
    fn body_after(&self, header: &str) -> State {
        let mut words = header.split_whitespace();
        match words.clone().find_map(|word| word.strip_prefix("to=")) {
            Some(recipient) if self.tools => {
                let name = recipient
                    .strip_prefix("functions.")
                    .unwrap_or(recipient)
                    .into();
                State::Call(Call {
                    name,
                    arguments: String::new(),
                })
            }
            _ if words.any(|word| word == "analysis") => State::Text(Part::Reasoning),
            _ => State::Text(Part::Content),
        }
    }
}

impl Reader for Reading {
    fn expected(&self) -> &'static [&'static str] {
        match self.state {
            State::Header(_) => &[START, CHANNEL, CONSTRAIN, MESSAGE],
            _ => &[END, CALL, RETURN],
        }
    }

    fn tag(&mut self, tag: &'static str, parts: &mut Parts) {
        match &mut self.state {
            State::Header(header) if tag == MESSAGE => {
                let header = header.clone();
                self.state = self.body_after(&header);
            }
            State::Header(header) => header.push(' '),
            _ => self.end(parts),
        }
    }

    fn text(&mut self, text: &str, parts: &mut Parts) {
        match &mut self.state {
            State::Header(header) => header.push_str(text),
            State::Text(kind) => parts.text(*kind, text),
            State::Call(call) => call.arguments.push_str(text),
        }
    }

    fn end(&mut self, parts: &mut Parts) {
        match replace(&mut self.state, State::Header(String::new())) {
            State::Header(_) => {}
            State::Text(kind) => parts.flush(kind),
            State::Call(call) if serde_json::from_str::<IgnoredAny>(&call.arguments).is_ok() => {
                parts.call(call);
            }
            State::Call(broken) => parts.text(Part::Content, &broken.arguments),
        }
    }
}
