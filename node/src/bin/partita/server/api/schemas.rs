//! Tools and answer formats, which the APIs spell almost alike.

use serde_json::{Map, Value, json};

use super::fields::{Fields, string};
use crate::server::{
    error::{ApiError, Result},
    generation::{Tool, ToolChoice, Tools},
    grammar::Schema,
};

/// A tool from its parts, of which those that are null are left out.
pub(super) fn function(name: &str, tool: &Value, parameters: &Value) -> Result<Tool, String> {
    let fields = [
        ("name", &json!(name)),
        ("description", &tool["description"]),
        ("parameters", parameters),
    ];
    let given = fields.into_iter().filter(|(_, value)| !value.is_null());
    let mut function: Value = given.map(|(name, value)| (name, value.clone())).collect();
    if tool["strict"] == true {
        function["strict"] = true.into();
    }
    Tool::new(json!({"type": "function", "function": function}))
}

/// `offered`, under OpenAI's `tool_choice` and `parallel_tool_calls`.
pub(super) fn take_choice(fields: &mut Fields, offered: Vec<Tool>) -> Result<Tools> {
    let choice = tool_choice(&fields.take_json("tool_choice"));
    let problem = "must be none, auto, required, allowed_tools or a function by its name";
    Ok(Tools {
        offered,
        choice: choice.ok_or_else(|| ApiError::invalid("tool_choice", problem))?,
        parallel: fields.take("parallel_tool_calls")?.unwrap_or(true),
    })
}

fn tool_choice(choice: &Value) -> Option<ToolChoice> {
    // Chat completions wrap what responses spell flat.
    let name = |tool: &Value| {
        Some(
            tool.get("function").unwrap_or(tool)["name"]
                .as_str()?
                .into(),
        )
    };
    Some(match choice.as_str() {
        Some("none") => ToolChoice::None,
        Some("auto") => ToolChoice::Auto,
        Some("required") => ToolChoice::Required,
        _ if choice.is_null() => ToolChoice::Auto,
        _ if choice["type"] == "allowed_tools" => {
            let allowed = choice.get("allowed_tools").unwrap_or(choice);
            ToolChoice::Among {
                names: allowed["tools"]
                    .as_array()?
                    .iter()
                    .filter_map(name)
                    .collect(),
                required: allowed["mode"] == "required",
            }
        }
        _ => ToolChoice::Named(name(choice)?),
    })
}

/// The schema in `response_format`, `text.format` or `output_config.format`.
pub(super) fn format(parameter: &str, format: &Value) -> Result<Option<Schema>> {
    let invalid = |problem: &str| ApiError::invalid(parameter, problem);
    if format.is_null() {
        return Ok(None);
    }
    let named = format.get("json_schema").unwrap_or(format);
    let (schema, strict) = (named["schema"].as_object(), named["strict"] != false);
    let json = match string(format, "type").map_err(|problem| invalid(&problem))? {
        "text" => return Ok(None),
        "json_object" => {
            let mut json: Map<_, _> = schema.cloned().unwrap_or_default();
            json.entry("type").or_insert("object".into());
            json
        }
        "json_schema" => {
            (schema.cloned()).ok_or_else(|| invalid("its schema must be an object"))?
        }
        _ => return Err(invalid("its type must be text, json_object or json_schema")),
    };
    Ok(Some(Schema { json, strict }))
}
