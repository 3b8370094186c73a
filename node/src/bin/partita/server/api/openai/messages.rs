//! OpenAI's messages, as a chat for the model's template.

use partita::{Chat, Message};
use serde_json::Value;

use crate::server::{
    api::{
        conversation,
        fields::{Fields, string},
        options,
    },
    error::{ApiError, Result},
};

pub(in crate::server::api) fn take_chat(fields: &mut Fields) -> Result<Chat> {
    let mut chat = Chat::default();
    fields.each("messages", |sent| {
        chat.messages.push(message(sent)?);
        Ok(())
    })?;
    if chat.messages.is_empty() {
        return Err(ApiError::invalid(
            "messages",
            "a chat needs at least one message",
        ));
    }
    options::take_template_variables(fields, &mut chat)?;
    if fields.flag("continue_final_message")? {
        chat.continue_final_message = true;
        // vLLM wants it to be false then.
        fields.take_json("add_generation_prompt");
    }
    Ok(chat)
}

fn message(sent: Value) -> Result<Message, String> {
    let role = conversation::role(&sent)?;
    if sent["content"].is_null() && !matches!(role, "assistant" | "tool") {
        return Err("the content must be a string or a list of parts".into());
    }
    let mut message = Message::new(role, conversation::text(&sent["content"], text_of)?);
    let Value::Object(mut extra) = sent else {
        return Ok(message);
    };
    // Templates ask whether a field is there, not whether it is empty.
    let is_filled =
        |value: &Value| !value.is_null() && !value.as_array().is_some_and(Vec::is_empty);
    extra.retain(|name, value| name != "role" && name != "content" && is_filled(value));
    if let Some(calls) = extra.get("tool_calls") {
        let named = |call: &Value| call["function"]["name"].is_string();
        if !calls
            .as_array()
            .is_some_and(|calls| calls.iter().all(named))
        {
            return Err("tool_calls must be a list of calls, each with a function's name".into());
        }
    }
    if let Some(reasoning) = extra.remove("reasoning") {
        extra.entry("reasoning_content").or_insert(reasoning);
    }
    message.extra = extra;
    Ok(message)
}

fn text_of(part: &Value) -> Result<String, String> {
    match part["type"].as_str() {
        Some(kind @ ("text" | "refusal")) => string(part, kind).map(String::from),
        _ => Err(conversation::not_text(part)),
    }
}
