//! A value between tags, which is plain text until the tool's schema gives it a type.

use serde::de::IgnoredAny;
use serde_json::Value;

use super::{
    formats::Tags,
    literal::{Flow, Literal, escape, scalar},
    marker::{Input, Step},
};

/// The subschemas that are looked at for one value. A `$ref` may lead in a circle.
const MAX_SCHEMAS: usize = 256;
/// No number or keyword is longer, with the white space around it.
const MAX_SCALAR_BYTES: usize = 128;

/// The JSON types that a value may have, where `number` includes `integer`.
pub(super) struct Types(Vec<&'static str>);

const TYPES: [&str; 6] = ["string", "null", "boolean", "number", "array", "object"];

impl Types {
    pub(super) fn string() -> Self {
        Self(TYPES[..1].to_vec())
    }

    pub(super) fn not_string() -> Self {
        Self(TYPES[1..].to_vec())
    }

    /// Those that a tool's schema names for a parameter, or all if it names none.
    pub(super) fn of(parameters: &Value, key: &str) -> Self {
        let objects = reachable(parameters, vec![parameters]).into_iter();
        let own = objects.filter_map(|object| {
            (object["properties"].get(key)).or(object.get("additionalProperties"))
        });
        let mut named = Vec::new();
        for schema in reachable(parameters, own.collect()) {
            let types = &schema["type"];
            let listed = types.as_array().into_iter().flatten().take(MAX_SCHEMAS);
            named.extend(listed.chain([types]).filter_map(Value::as_str));
            named.extend((schema["nullable"] == true).then_some("null"));
            if types.is_null() {
                let values = schema["enum"].as_array().into_iter().flatten();
                let values = values.take(MAX_SCHEMAS).chain(schema.get("const"));
                values.for_each(|value| named.push(type_of(value)));
            }
        }
        named.extend(named.contains(&"integer").then_some("number"));
        let known: Vec<_> = TYPES
            .into_iter()
            .filter(|name| named.iter().any(|one| one == name))
            .collect();
        Self(if known.is_empty() {
            TYPES.to_vec()
        } else {
            known
        })
    }

    fn allow(&self, name: &str) -> bool {
        self.0.contains(&name)
    }

    /// Whether a text that begins so may yet be of one of these types other than `string`.
    fn may_be_typed(&self, start: &str) -> bool {
        let trimmed = start.trim();
        let short = start.len() <= MAX_SCALAR_BYTES;
        let begins = |words: &[&str]| short && words.iter().any(|word| word.starts_with(trimmed));
        self.0.iter().any(|&name| match name {
            "null" => begins(&["null", "None"]),
            "boolean" => begins(&["true", "True", "false", "False"]),
            "number" => short && trimmed.chars().all(|c| "0123456789+-.eE".contains(c)),
            "array" => begins(&["["]) || trimmed.starts_with('['),
            "object" => begins(&["{"]) || trimmed.starts_with('{'),
            _ => false,
        })
    }

    /// A text that fits none of the types stays a string, for the tool to refuse.
    fn json(&self, text: &str) -> String {
        let json = scalar(text.trim()).unwrap_or(text.trim());
        let name = match json.as_bytes().first() {
            Some(b'n') => "null",
            Some(b't' | b'f') => "boolean",
            Some(b'[') => "array",
            Some(b'{') => "object",
            _ => "number",
        };
        let fits = self.allow(name) || !self.allow("string");
        match fits && serde_json::from_str::<IgnoredAny>(json).is_ok() {
            true => json.into(),
            false => Value::from(text).to_string(),
        }
    }
}

/// Whether a parameter's text is a string unless it is plain JSON. `None` is any unlisted one.
pub(crate) fn may_be_string(parameters: &Value, key: Option<&str>) -> bool {
    key.is_none_or(|key| Types::of(parameters, key).allow("string"))
}

/// These schemas, and those that they name through `$ref`, `anyOf`, `oneOf` and `allOf`.
fn reachable<'a>(document: &'a Value, mut schemas: Vec<&'a Value>) -> Vec<&'a Value> {
    let mut next = 0;
    while let Some(&schema) = schemas.get(next) {
        let pointer = schema["$ref"].as_str().and_then(|to| to.strip_prefix('#'));
        let lists = ["anyOf", "oneOf", "allOf"].map(|keyword| schema[keyword].as_array());
        let members = lists.into_iter().flatten().flatten();
        let named = members.chain(pointer.and_then(|pointer| document.pointer(pointer)));
        schemas.extend(named.take(MAX_SCHEMAS.saturating_sub(schemas.len())));
        next += 1;
    }
    schemas
}

fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

/// Reads one value and the tag that ends it.
pub(super) enum Parameter {
    /// The text so far, which is held back until its type is known.
    Undecided(Types, String),
    String,
    Collection(Literal),
    /// Only the tag is still to come.
    Read,
}

impl Parameter {
    /// `call_end` is what follows the last parameter.
    pub(super) fn step(
        &mut self,
        tags: &Tags,
        call_end: &'static str,
        input: &mut Input,
        json: &mut String,
    ) -> Step<Flow> {
        match self {
            Self::Undecided(types, text) => {
                if take_end(tags, call_end, input)? {
                    json.push_str(&types.json(text));
                    return Ok(Flow::Done);
                }
                let opens = "{[".contains(input.peek()?);
                if opens && !types.allow("string") && text.trim_end().is_empty() {
                    *self = Self::Collection(Literal::default());
                    return Ok(Flow::Going);
                }
                text.push(input.character()?);
                if types.allow("string") && !types.may_be_typed(text) {
                    json.push('"');
                    text.chars().for_each(|character| escape(character, json));
                    *self = Self::String;
                }
            }
            Self::String if take_end(tags, call_end, input)? => {
                json.push('"');
                return Ok(Flow::Done);
            }
            Self::String => escape(input.character()?, json),
            Self::Collection(literal) => match literal.step(input, json)? {
                Flow::Done => *self = Self::Read,
                flow => return Ok(flow),
            },
            Self::Read => {
                let end = input.take_after_gap(&[tags.end])?;
                return Ok(end.map_or(Flow::Broken, |_| Flow::Done));
            }
        }
        Ok(Flow::Going)
    }
}

/// The closing tag ends a value only if the call goes on properly after it. Otherwise it is text,
/// as in a file that speaks of the tag.
fn take_end(tags: &Tags, call_end: &'static str, input: &mut Input) -> Step<bool> {
    let mut ahead = *input;
    if tags.padded {
        ahead.skip_line_break();
    }
    let ends = ahead.take(&[tags.end])?.is_some() && ahead.sees(&[tags.key, call_end])?;
    if ends {
        *input = ahead;
    }
    Ok(ends)
}
