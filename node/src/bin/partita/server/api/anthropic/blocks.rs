//! Anthropic's messages and their content blocks, as a chat.

use partita::Chat;
use serde_json::{Value, json};

use crate::server::{
    api::{
        conversation::{self, Conversation},
        fields::{Fields, string},
    },
    error::{ApiError, Result},
};

/// Claude Code begins its system prompt with such a block. It is meant for Anthropic's billing
/// and differs between requests, so no two of them would share their KV cache.
const BILLING_BLOCK: &str = "x-anthropic-billing-header:";

pub(super) fn take_chat(fields: &mut Fields) -> Result<Chat> {
    let mut conversation = Conversation::default();
    let system = system_text(fields.take_json("system"));
    let system = system.map_err(|problem| ApiError::invalid("system", problem))?;
    if !system.is_empty() {
        conversation.begin_turn("system", system);
    }
    let mut messages = 0;
    fields.each("messages", |message| {
        messages += 1;
        add_message(&mut conversation, &message)
    })?;
    if messages == 0 {
        return Err(ApiError::invalid(
            "messages",
            "a chat needs at least one message",
        ));
    }
    Ok(conversation.into_chat())
}

fn system_text(mut system: Value) -> Result<String, String> {
    if let Some(blocks) = system.as_array_mut() {
        let is_billing =
            |text: &str| text.starts_with(BILLING_BLOCK) && !text.trim_end().contains('\n');
        blocks.retain(|block| !block["text"].as_str().is_some_and(is_billing));
    }
    conversation::text(&system, text_of)
}

fn add_message(conversation: &mut Conversation, message: &Value) -> Result<(), String> {
    let role = match message["role"].as_str() {
        Some(role @ ("user" | "assistant" | "system")) => role,
        _ => return Err("the role must be user, assistant or system".into()),
    };
    match &message["content"] {
        Value::String(text) => conversation.add_text(role, text),
        Value::Array(blocks) => {
            for block in blocks {
                add_block(conversation, role, block)?;
            }
        }
        _ => return Err("the content must be a string or a list of blocks".into()),
    }
    Ok(())
}

fn add_block(conversation: &mut Conversation, role: &str, block: &Value) -> Result<(), String> {
    match (role, string(block, "type")?) {
        ("assistant", "thinking") => conversation.add_reasoning(string(block, "thinking")?),
        ("assistant", "tool_use") => {
            let input = block.get("input").cloned().unwrap_or(json!({}));
            conversation.add_call(string(block, "id")?, string(block, "name")?, input);
        }
        ("user", "tool_result") => {
            let mut text = conversation::text(&block["content"], text_of)?;
            if block["is_error"] == true {
                text.insert_str(0, "Error: ");
            }
            conversation.add_result(string(block, "tool_use_id")?, text);
        }
        // Only Anthropic can read these, or run their tools.
        ("assistant", "redacted_thinking" | "server_tool_use" | "mcp_tool_use") => {}
        ("assistant", kind) if kind.ends_with("_tool_result") => {}
        _ => conversation.add_text(role, &text_of(block)?),
    }
    Ok(())
}

fn text_of(block: &Value) -> Result<String, String> {
    let source = &block["source"];
    let text = match (block["type"].as_str(), source["type"].as_str()) {
        (Some("text"), _) => return string(block, "text").map(String::from),
        (Some("tool_reference"), _) => return string(block, "tool_name").map(String::from),
        (Some("document"), Some("text")) => string(source, "data")?.into(),
        (Some("document"), Some("content")) => conversation::text(&source["content"], text_of)?,
        (Some("search_result"), _) => conversation::text(&block["content"], text_of)?,
        _ => return Err(conversation::not_text(block)),
    };
    let headings = [&block["title"], &block["context"], source];
    let lines = headings
        .into_iter()
        .filter_map(Value::as_str)
        .chain([text.as_str()]);
    Ok(lines.collect::<Vec<_>>().join("\n"))
}
