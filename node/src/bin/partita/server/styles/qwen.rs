//! Qwen3: `<think>...</think>`, then text, then each call as JSON in `<tool_call>...</tool_call>`.
//! Granite 4 and Hermes call tools alike, and many other models reason alike.

use serde_json::Value;

use super::*;

const THINK: &str = "<think>";
const END_THINK: &str = "</think>";
const CALL: &str = "<tool_call>";
const END_CALL: &str = "</tool_call>";

pub(super) struct Qwen {
    pub calls_tools: bool,
}

impl Style for Qwen {
    fn tags(&self) -> &'static [&'static str] {
        &[THINK, END_THINK, CALL, END_CALL]
    }

    fn calls_tools(&self) -> bool {
        self.calls_tools
    }

    fn parser(&self, Turn { tools, thinking }: Turn) -> Parser {
        let state = match thinking {
            Thinking::Possible => State::Start,
            Thinking::Begun => State::Reasoning,
            Thinking::Over => State::Content,
        };
        Parser::new(Reading { state, tools }, thinking == Thinking::Begun)
    }

    fn grammar(&self, shape: &Shape) -> String {
        let [think, end_think, call, end_call] =
            [THINK, END_THINK, CALL, END_CALL].map(|tag| shape.tag(tag));
        let thought = format!(r#"TEXT? {end_think} "\n\n"?"#);
        // Free text has no end unless a control token ends it.
        let reasoning = match (shape.thinking, (shape.token_id)(END_THINK)) {
            (Thinking::Begun, Some(_)) => thought,
            (Thinking::Begun, None) => end_think,
            (Thinking::Possible, Some(_)) => format!("({think} {thought})?"),
            _ => String::new(),
        };
        let one = format!(r#"{call} "\n" call "\n" {end_call}"#);
        let calls = if shape.parallel {
            format!(r#"{one} ("\n" {one})*"#)
        } else {
            one
        };
        let answer = shape.either("answer", &format!("answer {calls}"));
        format!("start: {reasoning} {}", shape.either(&answer, &calls))
    }
}

enum State {
    Start,
    Reasoning,
    Content,
    Call(String),
}

struct Reading {
    state: State,
    tools: bool,
}

impl Reader for Reading {
    fn expected(&self) -> &'static [&'static str] {
        match (&self.state, self.tools) {
            (State::Start, true) => &[THINK, CALL],
            (State::Start, false) => &[THINK],
            (State::Reasoning, _) => &[END_THINK],
            (State::Content, true) => &[CALL],
            (State::Content, false) => &[],
            (State::Call(_), _) => &[END_CALL],
        }
    }

    fn tag(&mut self, tag: &'static str, parts: &mut Parts) {
        if let State::Call(json) = &mut self.state {
            // The tag may be part of a string among the arguments.
            if serde_json::from_str::<Value>(json).is_err_and(|error| error.is_eof()) {
                return json.push_str(tag);
            }
            finish_call(json, tag, parts);
            self.state = State::Content;
            return;
        }
        parts.boundary();
        self.state = match tag {
            THINK => State::Reasoning,
            CALL => State::Call(String::new()),
            _ => State::Content,
        };
    }

    fn text(&mut self, text: &str, parts: &mut Parts) {
        match &mut self.state {
            State::Reasoning => parts.text(Part::Reasoning, text),
            State::Call(json) => json.push_str(text),
            State::Start if text.trim().is_empty() => parts.text(Part::Content, text),
            State::Start | State::Content => {
                self.state = State::Content;
                parts.text(Part::Content, text);
            }
        }
    }

    fn end(&mut self, parts: &mut Parts) {
        match &self.state {
            State::Reasoning => return parts.flush(Part::Reasoning),
            State::Call(json) => finish_call(json, "", parts),
            State::Start | State::Content => {}
        }
        parts.flush(Part::Content);
    }
}

/// What is no valid call is shown as it was written.
fn finish_call(json: &str, end: &str, parts: &mut Parts) {
    match serde_json::from_str(json)
        .ok()
        .as_ref()
        .and_then(Call::from_json)
    {
        Some(call) => parts.call(call),
        None => parts.text(Part::Content, &format!("{CALL}{json}{end}")),
    }
}
