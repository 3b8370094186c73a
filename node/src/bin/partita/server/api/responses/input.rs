//! A request's input items, after those of the response that it continues, as a chat.

use serde_json::{Value, json};

use super::{
    Store, output,
    tools::{CUSTOM_INPUT, Toolbox, full_name},
};
use crate::server::{
    api::{
        conversation::{self, Conversation},
        fields::{self, Fields, string},
        json::{check_length, parse},
    },
    error::{ApiError, Result},
};

/// The JSON of all the items so far, with commas between them. It is held to a request's limits.
#[derive(Default)]
pub(super) struct History(pub String);

impl History {
    pub(super) fn take(fields: &mut Fields, store: &Store) -> Result<Self> {
        let mut history = Self::default();
        if let Some(id) = fields.take::<String>("previous_response_id")? {
            let previous = store.get(&id).map_err(|unknown| ApiError {
                code: "previous_response_not_found",
                ..ApiError::invalid("previous_response_id", unknown)
            })?;
            history.push(&previous.input)?;
            previous
                .output
                .iter()
                .try_for_each(|item| history.push(item))?;
        }
        let items = match fields.take_json("input") {
            Value::String(text) => vec![json!({"role": "user", "content": text})],
            Value::Array(items) => items,
            Value::Null if !history.0.is_empty() => Vec::new(),
            _ => {
                return Err(ApiError::invalid(
                    "input",
                    "must be a string or a list of items",
                ));
            }
        };
        for item in items {
            let is_bare = item["type"].is_null() && item["role"].is_null();
            match item["id"].as_str() {
                Some(id) if is_bare || item["type"] == "item_reference" => {
                    history.push(&stored_item(store, id)?)?;
                }
                _ => history.push(&item.to_string())?,
            }
        }
        Ok(history)
    }

    fn push(&mut self, items: &str) -> Result<()> {
        if !self.0.is_empty() {
            self.0.push(',');
        }
        self.0.push_str(items);
        check_length(self.0.len())
    }

    /// Some items bring tools of their own.
    pub(super) fn read(
        &self,
        conversation: &mut Conversation,
        toolbox: &mut Toolbox,
    ) -> Result<()> {
        let items = match parse(format!("[{}]", self.0).as_bytes())? {
            Value::Array(items) if !items.is_empty() => items,
            _ => {
                return Err(ApiError::invalid(
                    "input",
                    "a chat needs at least one message",
                ));
            }
        };
        fields::each("input", items, |item| match &item["tools"] {
            Value::Array(tools) if item["type"] == "additional_tools" => {
                tools.iter().try_for_each(|tool| toolbox.add(tool))
            }
            _ => add_item(conversation, &item),
        })
    }
}

fn stored_item(store: &Store, id: &str) -> Result<String> {
    let found = output::origin(id)
        .and_then(|(response, index)| store.get(&response).ok()?.output.get(index).cloned());
    found.ok_or_else(|| ApiError::not_found(format!("the item {id:.100} is in no stored response")))
}

fn add_item(conversation: &mut Conversation, item: &Value) -> Result<(), String> {
    let text = |field: &str| conversation::text(&item[field], text_of);
    match item["type"].as_str().unwrap_or("message") {
        "message" => match conversation::role(item)? {
            role @ "assistant" => conversation.add_text(role, &text("content")?),
            role => conversation.begin_turn(role, text("content")?),
        },
        "reasoning" => {
            let texts = [text("content")?, text("summary")?];
            if let Some(text) = texts.iter().find(|text| !text.is_empty()) {
                conversation.add_reasoning(text);
            }
        }
        "function_call" => add_call(conversation, item, string(item, "arguments")?.into())?,
        "custom_tool_call" => {
            add_call(
                conversation,
                item,
                json!({CUSTOM_INPUT: string(item, "input")?}),
            )?;
        }
        "function_call_output" | "custom_tool_call_output" => {
            conversation.add_result(string(item, "call_id")?, text("output")?);
        }
        // What OpenAI's own tools did in an earlier turn.
        "web_search_call"
        | "file_search_call"
        | "code_interpreter_call"
        | "image_generation_call"
        | "mcp_call"
        | "mcp_list_tools" => {}
        kind => return Err(format!("items of the type {kind} are not supported")),
    }
    Ok(())
}

fn add_call(conversation: &mut Conversation, item: &Value, arguments: Value) -> Result<(), String> {
    let name = full_name(item["namespace"].as_str(), string(item, "name")?);
    conversation.add_call(string(item, "call_id")?, &name, arguments);
    Ok(())
}

fn text_of(part: &Value) -> Result<String, String> {
    let field = match part["type"].as_str() {
        Some("input_text" | "output_text" | "reasoning_text" | "summary_text" | "text") => "text",
        Some("refusal") => "refusal",
        _ => return Err(conversation::not_text(part)),
    };
    string(part, field).map(String::from)
}
