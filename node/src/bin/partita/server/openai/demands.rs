//! `tools`, `tool_choice` and `response_format`.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{ApiError, Result, fields::Fields};
use crate::server::grammar::{Demands, Schema};

const MAX_TOOLS: usize = 512;
const MAX_NAME_BYTES: usize = 128;

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Tool {
    Function { function: Function },
}

#[derive(Deserialize)]
struct Function {
    name: String,
    parameters: Option<Map<String, Value>>,
    strict: Option<bool>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Format {
    Text,
    JsonObject { schema: Option<Map<String, Value>> },
    JsonSchema { json_schema: NamedSchema },
}

#[derive(Deserialize)]
struct NamedSchema {
    schema: Map<String, Value>,
}

/// What a raw prompt's answer must be.
pub(super) fn take_format(fields: &mut Fields) -> Result<Demands> {
    let schema = match fields.take("response_format")? {
        None | Some(Format::Text) => None,
        Some(Format::JsonObject { schema }) => Some(an_object(schema.unwrap_or_default())),
        Some(Format::JsonSchema { json_schema }) => Some(json_schema.schema),
    };
    let format = schema.map(|json| Schema { json, strict: true });
    Ok(Demands {
        format,
        tools: Vec::new(),
        must_call: false,
        parallel: true,
    })
}

/// What a chat's answer must be, and the tools that its template is to show.
pub(super) fn take_with_tools(fields: &mut Fields) -> Result<(Demands, Vec<Value>)> {
    let mut shown: Vec<Value> = fields.take("tools")?.unwrap_or_default();
    if shown.len() > MAX_TOOLS {
        return Err(ApiError::invalid(
            "tools",
            format!("there may be up to {MAX_TOOLS}"),
        ));
    }
    let tools = shown.iter().enumerate().map(|(index, sent)| {
        tool(sent).map_err(|problem| ApiError::invalid(&format!("tools[{index}]"), problem))
    });
    let mut tools = tools.collect::<Result<Vec<_>>>()?;
    let mut parallel = fields.take("parallel_tool_calls")?.unwrap_or(true);
    let choice = fields.take("tool_choice")?.unwrap_or(json!("auto"));
    let must_call = match (choice.as_str(), choice["function"]["name"].as_str()) {
        (Some("auto"), _) => false,
        (Some("required"), _) => true,
        (Some("none"), _) => {
            (tools, shown) = Default::default();
            false
        }
        (_, Some(chosen)) => {
            tools.retain(|(name, _)| name == chosen);
            parallel = false;
            true
        }
        _ => {
            let problem = "must be none, auto, required or a function by its name";
            return Err(ApiError::invalid("tool_choice", problem));
        }
    };
    if must_call && tools.is_empty() {
        return Err(ApiError::invalid(
            "tool_choice",
            "it asks for a tool that is not in tools",
        ));
    }
    for tool in &mut shown {
        // It is optional, but gpt-oss's template fails without it.
        if tool["function"]["description"].is_null() {
            tool["function"]["description"] = "".into();
        }
    }
    Ok((
        Demands {
            tools,
            must_call,
            parallel,
            ..take_format(fields)?
        },
        shown,
    ))
}

fn tool(sent: &Value) -> Result<(String, Schema), String> {
    if !sent.get("function").is_some_and(Value::is_object) {
        return Err("only tools of the type function are supported".into());
    }
    let Tool::Function { function } = Tool::deserialize(sent).map_err(|cause| cause.to_string())?;
    let Function {
        name,
        parameters,
        strict,
    } = function;
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.:/".contains(&byte);
    if !(1..=MAX_NAME_BYTES).contains(&name.len()) || !name.bytes().all(plain) {
        return Err(format!(
            "a name has 1 to {MAX_NAME_BYTES} letters, digits and any of _-.:/"
        ));
    }
    let mut json = an_object(parameters.unwrap_or_default());
    // A function takes the parameters that it lists, though JSON Schema would allow any other.
    if json.contains_key("properties") || json.len() == 1 {
        json.entry("additionalProperties").or_insert(false.into());
    }
    Ok((
        name,
        Schema {
            json,
            strict: strict == Some(true),
        },
    ))
}

fn an_object(mut schema: Map<String, Value>) -> Map<String, Value> {
    schema.entry("type").or_insert("object".into());
    schema
}
