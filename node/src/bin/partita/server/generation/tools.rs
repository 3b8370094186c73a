//! The tools of a request, and which of them the model may call.

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::server::{
    error::{ApiError, Result},
    grammar::{Demands, Schema},
};

const MAX_TOOLS: usize = 512;
const MAX_NAME_BYTES: usize = 128;

pub(in crate::server) struct Tools {
    pub offered: Vec<Tool>,
    pub choice: ToolChoice,
    /// Whether one answer may make several calls.
    pub parallel: bool,
}

pub(in crate::server) enum ToolChoice {
    None,
    Auto,
    Required,
    /// One call, of this tool.
    Named(String),
    Among {
        names: Vec<String>,
        required: bool,
    },
}

pub(in crate::server) struct Tool {
    name: String,
    parameters: Schema,
    /// What the chat template is given.
    shown: Value,
}

#[derive(Deserialize)]
struct Function {
    name: String,
    parameters: Option<Map<String, Value>>,
    strict: Option<bool>,
}

impl Tool {
    /// Checks `{"type": "function", "function": {...}}`, which is the form that templates expect.
    pub(in crate::server) fn new(mut shown: Value) -> Result<Self, String> {
        if shown["type"] != "function" || !shown["function"].is_object() {
            return Err("only tools of the type function are supported".into());
        }
        let function = Function::deserialize(&shown["function"]);
        let function = function.map_err(|cause| cause.to_string())?;
        let name = function.name;
        let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.:/".contains(&byte);
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) || !name.bytes().all(plain) {
            return Err(format!(
                "a name has 1 to {MAX_NAME_BYTES} letters, digits and any of _-.:/"
            ));
        }
        let mut json = function.parameters.unwrap_or_default();
        json.entry("type").or_insert("object".into());
        // A function takes the parameters that it lists, though JSON Schema would allow any other.
        if json.contains_key("properties") || json.len() == 1 {
            json.entry("additionalProperties").or_insert(false.into());
        }
        // It is optional, but gpt-oss's template fails without it.
        if shown["function"]["description"].is_null() {
            shown["function"]["description"] = "".into();
        }
        let strict = function.strict == Some(true);
        Ok(Self {
            name,
            parameters: Schema { json, strict },
            shown,
        })
    }
}

impl Tools {
    pub(super) const NONE: Self = Self {
        offered: Vec::new(),
        choice: ToolChoice::None,
        parallel: true,
    };

    /// The tools for the chat template.
    pub(super) fn shown(&self) -> Result<Vec<Value>> {
        if self.offered.len() > MAX_TOOLS {
            let problem = format!("there may be up to {MAX_TOOLS}");
            return Err(ApiError::invalid("tools", problem));
        }
        Ok(match self.choice {
            ToolChoice::None => Vec::new(),
            _ => self.offered.iter().map(|tool| tool.shown.clone()).collect(),
        })
    }

    pub(super) fn demands(self, format: Option<Schema>) -> Result<Demands> {
        let callable = self
            .offered
            .into_iter()
            .filter(|tool| self.choice.allows(&tool.name));
        let tools: Vec<_> = callable.map(|tool| (tool.name, tool.parameters)).collect();
        let must_call = self.choice.requires_a_call();
        if must_call && tools.is_empty() {
            let problem = "it asks for a tool that is not in tools";
            return Err(ApiError::invalid("tool_choice", problem));
        }
        let is_named = matches!(self.choice, ToolChoice::Named(_));
        Ok(Demands {
            format,
            tools,
            must_call,
            preamble: !is_named,
            parallel: self.parallel && !is_named,
        })
    }
}

impl ToolChoice {
    fn allows(&self, tool: &String) -> bool {
        match self {
            Self::None => false,
            Self::Auto | Self::Required => true,
            Self::Named(name) => name == tool,
            Self::Among { names, .. } => names.contains(tool),
        }
    }

    fn requires_a_call(&self) -> bool {
        match self {
            Self::None | Self::Auto => false,
            Self::Required | Self::Named(_) => true,
            Self::Among { required, .. } => *required,
        }
    }
}
