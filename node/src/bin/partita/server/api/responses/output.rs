//! One item of a response's output, and the events that stream it.

use serde_json::{Value, json};

use super::tools::{CUSTOM_INPUT, Callee};
use crate::server::api::random_id;

pub(super) const RESPONSE_PREFIX: &str = "resp_";

pub(super) enum Kind {
    Reasoning,
    Message,
    Call { callee: Callee, call_id: String },
}

pub(super) struct Item {
    pub kind: Kind,
    id: String,
    index: usize,
    /// A call's is its arguments.
    text: String,
    logprobs: Vec<Value>,
}

impl Kind {
    pub(super) fn call(callee: Callee) -> Self {
        let call_id = random_id("call_");
        Self::Call { callee, call_id }
    }
}

/// The id of the response that an item's id comes from, and the item's index there.
pub(super) fn origin(item_id: &str) -> Option<(String, usize)> {
    let (response, index) = item_id.split_once('_')?.1.split_once('_')?;
    Some((format!("{RESPONSE_PREFIX}{response}"), index.parse().ok()?))
}

impl Item {
    pub(super) fn new(kind: Kind, response_id: &str, index: usize) -> Self {
        let prefix = match &kind {
            Kind::Reasoning => "rs",
            Kind::Message => "msg",
            Kind::Call { callee, .. } if callee.is_custom => "ctc",
            Kind::Call { .. } => "fc",
        };
        let response = response_id.trim_start_matches(RESPONSE_PREFIX);
        Self {
            kind,
            id: format!("{prefix}_{response}_{index}"),
            index,
            text: String::new(),
            logprobs: Vec::new(),
        }
    }

    /// The events that announce it.
    pub(super) fn added(&self) -> Vec<Value> {
        let mut item = self.json("in_progress");
        if let Some(content) = item.get_mut("content") {
            *content = json!([]);
        }
        let mut events = vec![self.item_event("added", item)];
        let part = self.part().map(|part| json!({"part": part}));
        events.extend(part.map(|part| self.event("content_part.added", part)));
        events
    }

    pub(super) fn push(&mut self, text: &str, logprobs: Vec<Value>) -> Option<Value> {
        self.text.push_str(text);
        Some(match &self.kind {
            Kind::Reasoning => self.event("reasoning_text.delta", json!({"delta": text})),
            Kind::Message => {
                let delta = json!({"delta": text, "logprobs": logprobs});
                self.logprobs.extend(logprobs);
                self.event("output_text.delta", delta)
            }
            // Its input can be taken out of the JSON only when that is whole.
            Kind::Call { callee, .. } if callee.is_custom => return None,
            Kind::Call { .. } => {
                self.event("function_call_arguments.delta", json!({"delta": text}))
            }
        })
    }

    /// The events that end it.
    pub(super) fn done(&self, status: &str) -> Vec<Value> {
        let text = &self.text;
        let mut events = match &self.kind {
            Kind::Reasoning => vec![self.event("reasoning_text.done", json!({"text": text}))],
            Kind::Message => {
                vec![self.event(
                    "output_text.done",
                    json!({"text": text, "logprobs": self.logprobs}),
                )]
            }
            Kind::Call { callee, .. } if callee.is_custom => vec![
                self.event(
                    "custom_tool_call_input.delta",
                    json!({"delta": self.custom_input()}),
                ),
                self.event(
                    "custom_tool_call_input.done",
                    json!({"input": self.custom_input()}),
                ),
            ],
            Kind::Call { callee, .. } => {
                let whole = json!({"name": callee.name, "arguments": text});
                vec![self.event("function_call_arguments.done", whole)]
            }
        };
        let part = self.part().map(|part| json!({"part": part}));
        events.extend(part.map(|part| self.event("content_part.done", part)));
        events.push(self.item_event("done", self.json(status)));
        events
    }

    pub(super) fn json(&self, status: &str) -> Value {
        let mut item = match &self.kind {
            Kind::Reasoning => {
                json!({"type": "reasoning", "summary": [], "content": [self.part()]})
            }
            Kind::Message => {
                json!({"type": "message", "role": "assistant", "content": [self.part()]})
            }
            Kind::Call { callee, .. } if callee.is_custom => {
                json!({"type": "custom_tool_call", "input": self.custom_input()})
            }
            Kind::Call { .. } => json!({"type": "function_call", "arguments": self.text}),
        };
        if let Kind::Call { callee, call_id } = &self.kind {
            item["call_id"] = json!(call_id);
            item["name"] = json!(callee.name);
            if let Some(namespace) = &callee.namespace {
                item["namespace"] = json!(namespace);
            }
        }
        item["id"] = json!(self.id);
        item["status"] = status.into();
        item
    }

    /// The one part of its content. A call has none.
    fn part(&self) -> Option<Value> {
        match self.kind {
            Kind::Reasoning => Some(json!({"type": "reasoning_text", "text": self.text})),
            Kind::Message => Some(json!({
                "type": "output_text",
                "text": self.text,
                "annotations": [],
                "logprobs": self.logprobs,
            })),
            Kind::Call { .. } => None,
        }
    }

    /// All of the arguments, if the model did not write them as it was shown.
    fn custom_input(&self) -> String {
        let arguments: Value = serde_json::from_str(&self.text).unwrap_or_default();
        arguments[CUSTOM_INPUT]
            .as_str()
            .unwrap_or(&self.text)
            .into()
    }

    fn item_event(&self, change: &str, item: Value) -> Value {
        let name = format!("response.output_item.{change}");
        json!({"type": name, "output_index": self.index, "item": item})
    }

    fn event(&self, name: &str, mut fields: Value) -> Value {
        fields["type"] = format!("response.{name}").into();
        fields["item_id"] = json!(self.id);
        fields["output_index"] = self.index.into();
        if !matches!(self.kind, Kind::Call { .. }) {
            fields["content_index"] = 0.into();
        }
        fields
    }
}
