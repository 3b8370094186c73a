//! A chat, put together from the blocks or items in which two of the APIs send it.

use partita::{Chat, Message};
use serde_json::{Value, json};

const ASSISTANT: &str = "assistant";
const REASONING: &str = "reasoning_content";
const CALLS: &str = "tool_calls";

#[derive(Default)]
pub(super) struct Conversation(Vec<Message>);

/// Templates write the role between control tokens, so it cannot be just any text.
pub(super) fn role(message: &Value) -> Result<&str, String> {
    match message["role"].as_str() {
        Some("developer") => Ok("system"),
        Some(known @ ("system" | "user" | "assistant" | "tool")) => Ok(known),
        _ => Err("the role must be system, developer, user, assistant or tool".into()),
    }
}

/// Content that is a string, or a list of parts whose texts `text_of` gives.
pub(super) fn text(
    content: &Value,
    text_of: impl Fn(&Value) -> Result<String, String>,
) -> Result<String, String> {
    match content {
        Value::Null => Ok(String::new()),
        Value::String(text) => Ok(text.clone()),
        Value::Array(parts) => {
            let texts: Result<Vec<_>, _> = parts.iter().map(text_of).collect();
            Ok(texts?.join("\n"))
        }
        _ => Err("the content must be a string or a list of parts".into()),
    }
}

pub(super) fn not_text(part: &Value) -> String {
    let kind = &part["type"];
    format!("only text is supported, and a part has the type {kind}")
}

impl Conversation {
    pub(super) fn begin_turn(&mut self, role: &str, text: String) {
        self.0.push(Message::new(role, text));
    }

    /// Goes on with the latest turn, if that is `role`'s.
    pub(super) fn add_text(&mut self, role: &str, text: &str) {
        let content = &mut self.turn(role).content;
        if !content.is_empty() && !text.is_empty() {
            content.push('\n');
        }
        content.push_str(text);
    }

    pub(super) fn add_reasoning(&mut self, text: &str) {
        let turn = self.turn(ASSISTANT);
        match turn.extra.get_mut(REASONING) {
            Some(Value::String(earlier)) => earlier.extend(["\n", text]),
            _ => drop(turn.extra.insert(REASONING.into(), text.into())),
        }
    }

    /// `arguments` is an object, or a string of JSON.
    pub(super) fn add_call(&mut self, id: &str, name: &str, arguments: Value) {
        let function = json!({"name": name, "arguments": arguments});
        let call = json!({"id": id, "type": "function", "function": function});
        let turn = self.turn(ASSISTANT);
        match turn.extra.get_mut(CALLS) {
            Some(Value::Array(calls)) => calls.push(call),
            _ => drop(turn.extra.insert(CALLS.into(), json!([call]))),
        }
    }

    pub(super) fn add_result(&mut self, call_id: &str, text: String) {
        let mut result = Message::new("tool", text);
        result.extra.insert("tool_call_id".into(), call_id.into());
        self.0.push(result);
    }

    pub(super) fn into_chat(self) -> Chat {
        Chat::new(self.0)
    }

    fn turn(&mut self, role: &str) -> &mut Message {
        let latest = self.0.pop_if(|turn| turn.role == role);
        (self.0).push_mut(latest.unwrap_or_else(|| Message::new(role, "")))
    }
}
