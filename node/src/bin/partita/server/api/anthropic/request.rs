//! A request for a message, as a query.

use partita::Chat;
use serde_json::{Value, json};

use super::{blocks, reply::MessageWriter};
use crate::server::{
    api::{
        Service, Translated,
        fields::{Fields, string},
        options, schemas,
    },
    error::{ApiError, Result},
    generation::{Input, Query, ToolChoice, Tools},
};

pub(in crate::server::api) fn read(service: &Service, fields: &mut Fields) -> Result<Translated> {
    let input = Input::Chat {
        chat: take_chat(fields)?,
        tools: take_tools(fields)?,
    };
    // The second is its name from the beta.
    let format = [
        &fields.take_json("output_config")["format"],
        &fields.take_json("output_format"),
    ];
    let format = format.into_iter().find(|format| !format.is_null());
    let query = Query {
        input,
        options: options::take(fields, &service.generator.model)?,
        format: schemas::format("output_config.format", format.unwrap_or(&Value::Null))?,
    };
    let writer = Box::new(MessageWriter::new(&service.name));
    Ok(Translated { query, writer })
}

pub(in crate::server::api) fn count_tokens(
    service: &Service,
    fields: &mut Fields,
) -> Result<Value> {
    let (chat, tools) = (take_chat(fields)?, take_tools(fields)?);
    Ok(json!({"input_tokens": service.generator.tokenize_chat(chat, &tools)?.len()}))
}

fn take_chat(fields: &mut Fields) -> Result<Chat> {
    let mut chat = blocks::take_chat(fields)?;
    let effort = fields
        .peek("output_config")
        .map(|config| config["effort"].clone());
    options::set_effort(
        &mut chat,
        "output_config.effort",
        effort.unwrap_or_default(),
    )?;
    // In this API, a model thinks only if it is asked to.
    chat.variables
        .insert("enable_thinking".into(), false.into());
    options::take_template_variables(fields, &mut chat)?;
    // A last turn of the assistant's is the beginning of the answer.
    let is_open = |turn: &partita::Message| {
        turn.role == "assistant" && !turn.extra.contains_key("tool_calls")
    };
    chat.continue_final_message = chat.messages.last().is_some_and(is_open);
    Ok(chat)
}

fn take_tools(fields: &mut Fields) -> Result<Tools> {
    let mut offered = Vec::new();
    fields.each("tools", |tool| {
        // Any other type is a tool that only Anthropic knows.
        if tool["type"].is_null() || tool["type"] == "custom" {
            offered.push(schemas::function(
                string(&tool, "name")?,
                &tool,
                &tool["input_schema"],
            )?);
        }
        Ok(())
    })?;
    let sent = fields.take_json("tool_choice");
    let choice = match (sent["type"].as_str(), sent["name"].as_str()) {
        _ if sent.is_null() => ToolChoice::Auto,
        (Some("auto"), _) => ToolChoice::Auto,
        (Some("any"), _) => ToolChoice::Required,
        (Some("none"), _) => ToolChoice::None,
        (Some("tool"), Some(name)) => ToolChoice::Named(name.into()),
        _ => {
            let problem = "its type must be auto, any, none, or tool with a name";
            return Err(ApiError::invalid("tool_choice", problem));
        }
    };
    Ok(Tools {
        offered,
        choice,
        parallel: sent["disable_parallel_tool_use"] != true,
    })
}
