//! OpenAI's messages, as a chat for the model's template.

use partita::{Chat, Message};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{ApiError, Result, fields::Fields};

const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

#[derive(Deserialize)]
struct Sent {
    role: String,
    #[serde(default)]
    content: Value,
    #[serde(flatten)]
    extra: Map<String, Value>,
}

pub(super) fn take_chat(fields: &mut Fields) -> Result<Chat> {
    let sent: Vec<Value> = fields.require("messages")?;
    let messages = sent.into_iter().enumerate().map(|(index, sent)| {
        message(sent).map_err(|problem| ApiError::invalid(&format!("messages[{index}]"), problem))
    });
    let mut chat = Chat::new(messages.collect::<Result<Vec<_>>>()?);
    if let Some(effort) = fields.take::<String>("reasoning_effort")? {
        if !EFFORTS.contains(&effort.as_str()) {
            let problem = format!("must be one of {}", EFFORTS.join(", "));
            return Err(ApiError::invalid("reasoning_effort", problem));
        }
        chat.variables
            .insert("enable_thinking".into(), (effort != "none").into());
        chat.variables
            .insert("reasoning_effort".into(), effort.into());
    }
    chat.variables.extend(
        fields
            .take::<Map<_, _>>("chat_template_kwargs")?
            .unwrap_or_default(),
    );
    Ok(chat)
}

fn message(sent: Value) -> Result<Message, String> {
    let Sent {
        role,
        content,
        mut extra,
    } = serde_json::from_value(sent).map_err(|problem| problem.to_string())?;
    // Templates write the role between control tokens, so it cannot be just any text.
    let role = match role.as_str() {
        "developer" => "system",
        known @ ("system" | "user" | "assistant" | "tool") => known,
        _ => return Err("the role must be system, developer, user, assistant or tool".into()),
    };
    let content = match content {
        Value::String(text) => text,
        Value::Array(parts) => parts
            .iter()
            .map(text_of)
            .collect::<Result<Vec<_>, _>>()?
            .join("\n"),
        Value::Null if role == "assistant" => String::new(),
        _ => return Err("the content must be a string or a list of parts".into()),
    };
    // Templates ask whether a field is there, not whether it is empty.
    extra.retain(|_, value| !value.is_null() && value.as_array().is_none_or(|all| !all.is_empty()));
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
    let mut message = Message::new(role, content);
    message.extra = extra;
    Ok(message)
}

fn text_of(part: &Value) -> Result<&str, String> {
    match part["type"].as_str() {
        Some(kind @ ("text" | "refusal")) => part[kind]
            .as_str()
            .ok_or_else(|| format!("a {kind} part needs a string \"{kind}\"")),
        _ => Err(format!(
            "only text parts are supported, and one has the type {}",
            part["type"]
        )),
    }
}
