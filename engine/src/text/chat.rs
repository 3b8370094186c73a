//! A conversation, as a chat template sees it.

use serde_json::{Map, Value};

use crate::{Error, Result};

/// Some templates take quadratic time in the number of turns.
const MAX_MESSAGES: usize = 16_384;

/// Each takes a few hundred bytes on its way through a template, and at least a token if it is shown.
const MAX_JSON_VALUES: usize = 1 << 19;

/// A conversation for the model to continue.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Chat {
    /// The turns so far.
    pub messages: Vec<Message>,
    /// The tools that the model may call, each in OpenAI's form.
    pub tools: Vec<Value>,
    /// More variables for the template, such as `enable_thinking` or `reasoning_effort`.
    pub variables: Map<String, Value>,
    /// Whether the model goes on with the last message, instead of beginning a turn after it.
    pub continue_final_message: bool,
}

impl Chat {
    /// A conversation with no tools.
    pub fn new(messages: impl IntoIterator<Item = Message>) -> Self {
        Self {
            messages: messages.into_iter().collect(),
            ..Self::default()
        }
    }

    /// Refuses a chat that would take too much time or memory to render.
    pub(super) fn check_size(&self) -> Result<()> {
        if self.messages.is_empty() {
            return Err(Error::Input("a chat needs at least one message".into()));
        }
        if self.messages.len() > MAX_MESSAGES {
            return Err(Error::Input(format!(
                "a chat may have up to {MAX_MESSAGES} messages"
            )));
        }
        let fields = self.messages.iter().flat_map(|turn| turn.extra.values());
        let mut pending: Vec<_> = fields
            .chain(&self.tools)
            .chain(self.variables.values())
            .collect();
        let mut values = 0;
        while let Some(value) = pending.pop() {
            // These are parsed before the template sees them.
            let arguments = value["arguments"].as_str().unwrap_or_default();
            values += 1 + arguments.matches([',', '[', '{']).count();
            if values > MAX_JSON_VALUES {
                return Err(Error::Input(format!(
                    "the chat's tools and calls have over {MAX_JSON_VALUES} JSON values"
                )));
            }
            pending.extend(value.as_array().into_iter().flatten());
            pending.extend(value.as_object().into_iter().flat_map(Map::values));
        }
        Ok(())
    }
}

/// One turn of a conversation.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks: `system`, `user`, `assistant` or `tool`.
    pub role: String,
    /// What is said.
    pub content: String,
    /// Other fields that the template may read, such as `tool_calls`, `tool_call_id` and
    /// `reasoning_content`. A tool call's `arguments` may be an object or a string of JSON.
    pub extra: Map<String, Value>,
}

impl Message {
    /// A turn with any role.
    pub fn new(role: impl Into<String>, text: impl Into<String>) -> Self {
        Self {
            role: role.into(),
            content: text.into(),
            extra: Map::new(),
        }
    }

    /// Instructions for the model.
    pub fn system(text: impl Into<String>) -> Self {
        Self::new("system", text)
    }

    /// Something that the user said.
    pub fn user(text: impl Into<String>) -> Self {
        Self::new("user", text)
    }

    /// Something that the model said.
    pub fn assistant(text: impl Into<String>) -> Self {
        Self::new("assistant", text)
    }

    /// The message as templates expect it: no null fields, and tool arguments as objects.
    pub(super) fn to_json(&self) -> Value {
        let mut fields = Map::new();
        fields.insert("role".into(), self.role.as_str().into());
        fields.insert("content".into(), self.content.as_str().into());
        for (name, value) in self.extra.iter().filter(|(_, value)| !value.is_null()) {
            fields.entry(name).or_insert_with(|| value.clone());
        }
        let calls = fields.get_mut("tool_calls").and_then(Value::as_array_mut);
        for call in calls.into_iter().flatten() {
            if let Some(arguments) = call.pointer_mut("/function/arguments")
                && let Some(text) = arguments.as_str()
                && let Ok(object) = serde_json::from_str(if text.is_empty() { "{}" } else { text })
            {
                *arguments = Value::Object(object);
            }
        }
        fields.into()
    }
}
