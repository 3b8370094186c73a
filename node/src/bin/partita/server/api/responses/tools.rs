//! This API's tools, as the plain functions that a model knows.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::server::{
    api::{fields::string, schemas},
    generation::Tool,
};

/// The one parameter that a custom tool, which takes any text, is shown with.
pub(super) const CUSTOM_INPUT: &str = "input";

/// A tool as the client knows it.
#[derive(Clone, Default)]
pub(super) struct Callee {
    pub name: String,
    pub namespace: Option<String>,
    pub is_custom: bool,
}

#[derive(Default)]
pub(super) struct Toolbox {
    pub functions: Vec<Tool>,
    /// By the name that the model sees.
    pub callees: HashMap<String, Callee>,
}

/// The name that the model sees.
pub(super) fn full_name(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        Some(namespace) => format!("{}__{name}", namespace.trim_end_matches('_')),
        None => name.into(),
    }
}

impl Toolbox {
    pub(super) fn add(&mut self, tool: &Value) -> Result<(), String> {
        if tool["type"] != "namespace" {
            return self.add_member(None, tool);
        }
        let namespace = string(tool, "name")?;
        let members = tool["tools"]
            .as_array()
            .ok_or("a namespace needs a list of tools")?;
        members
            .iter()
            .try_for_each(|member| self.add_member(Some(namespace), member))
    }

    fn add_member(&mut self, namespace: Option<&str>, tool: &Value) -> Result<(), String> {
        let (is_custom, parameters) = match string(tool, "type")? {
            "function" => (false, &tool["parameters"]),
            "custom" => (true, &custom_parameters(&tool["format"])),
            // Only OpenAI knows the others, or can run them.
            _ => return Ok(()),
        };
        let name = string(tool, "name")?;
        let shown = full_name(namespace, name);
        self.functions
            .push(schemas::function(&shown, tool, parameters)?);
        let callee = Callee {
            name: name.into(),
            namespace: namespace.map(String::from),
            is_custom,
        };
        self.callees.insert(shown, callee);
        Ok(())
    }
}

/// The model is shown the tool's grammar, but not held to it.
fn custom_parameters(format: &Value) -> Value {
    let description = match format["definition"].as_str() {
        Some(grammar) => format!("Text in this grammar:\n{grammar}"),
        None => "Any text".into(),
    };
    json!({
        "type": "object",
        "properties": {CUSTOM_INPUT: {"type": "string", "description": description}},
        "required": [CUSTOM_INPUT],
    })
}
