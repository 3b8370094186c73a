//! Merging the keywords for types, constants, strings and numbers.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use super::{Result, Rewriter};

pub(in crate::server::grammar) const TYPES: [&str; 7] = [
    "null", "boolean", "integer", "number", "string", "array", "object",
];

/// Safely within an i64. llguidance reads bounds as the one and computes in the other.
const LARGEST_BOUND: f64 = 9.223_372e18;

/// What the pattern of a `format` costs, in parts.
const FORMAT_PARTS: usize = 16;

impl<'a> Rewriter<'a> {
    /// Returns the types that a value may have, or `None` if there is no such value.
    pub(super) fn scalar_keywords(
        &mut self,
        schemas: &[&'a Value],
        node: &mut Map<String, Value>,
    ) -> Result<Option<Vec<&'static str>>> {
        let types = self.types(schemas)?;
        if types.is_empty() {
            return Ok(None);
        }
        if types != TYPES {
            node.insert("type".into(), json!(types));
        }
        // llguidance gives each value of an enum its own copy of the other keywords.
        let mut copies = 1;
        if let Some(mut values) = self.constants(schemas)? {
            values.retain(|value| types.contains(&type_of(value)));
            if !values.is_empty() {
                copies = values.len();
                node.insert("enum".into(), json!(values));
            } else if self.strict {
                return Ok(None);
            }
        }
        if types.contains(&"string") {
            self.string_keywords(schemas, copies, node)?;
        }
        if types.contains(&"integer") {
            self.number_keywords(schemas, node)?;
        }
        Ok(Some(types))
    }

    /// Where `number` is among them, so is `integer`.
    fn types(&mut self, schemas: &[&'a Value]) -> Result<Vec<&'static str>> {
        let mut types = TYPES.to_vec();
        for &schema in schemas {
            for mut named in self.all(&[schema], "type", type_names)? {
                self.budget.spend(named.len() / TYPES.len())?;
                named.extend(named.contains(&"number").then_some("integer"));
                // OpenAPI's way to say so.
                named.extend((!self.strict && schema["nullable"] == true).then_some("null"));
                types.retain(|name| named.contains(name));
            }
        }
        Ok(types)
    }

    /// The values that every `enum` and `const` allows.
    fn constants(&mut self, schemas: &[&'a Value]) -> Result<Option<Vec<&'a Value>>> {
        let mut lists = self.all(schemas, "enum", |list| Some(&list.as_array()?[..]))?;
        lists.extend(self.all(schemas, "const", |value| Some(std::slice::from_ref(value)))?);
        let mut common: Option<Vec<&Value>> = None;
        for list in lists {
            let mut texts = HashSet::new();
            for value in list {
                let text = value.to_string();
                self.budget.spend_on_text(&text)?;
                if value.is_array() || value.is_object() {
                    self.budget.spend(text.matches([',', '[', '{']).count())?;
                }
                texts.insert(text);
            }
            common
                .get_or_insert_with(|| list.iter().collect())
                .retain(|value| texts.contains(&value.to_string()));
        }
        Ok(common)
    }

    fn string_keywords(
        &mut self,
        schemas: &[&'a Value],
        copies: usize,
        node: &mut Map<String, Value>,
    ) -> Result<()> {
        self.count_limits(schemas, "Length", node)?;
        for pattern in self.all(schemas, "pattern", Value::as_str)? {
            match self.budget.admit_pattern(pattern, copies) {
                Ok(()) => insert_another(node, "pattern", pattern.into()),
                Err(problem) => self.pass_over(problem)?,
            }
        }
        for format in self.all(schemas, "format", Value::as_str)? {
            self.budget.spend(FORMAT_PARTS * copies)?;
            self.budget.spend_on_text(format)?;
            insert_another(node, "format", format.into());
        }
        Ok(())
    }

    fn number_keywords(&self, schemas: &[&'a Value], node: &mut Map<String, Value>) -> Result<()> {
        for (closed, open, sign) in [
            ("minimum", "exclusiveMinimum", -1.0),
            ("maximum", "exclusiveMaximum", 1.0),
        ] {
            for &schema in schemas {
                // Draft 4 has a boolean beside the bound.
                let keyword = if schema[open] == true { open } else { closed };
                for bound in self.all(&[schema], closed, Value::as_f64)? {
                    self.tighten(node, keyword, sign, bound)?;
                }
                if !schema[open].is_boolean() {
                    for bound in self.all(&[schema], open, Value::as_f64)? {
                        self.tighten(node, open, sign, bound)?;
                    }
                }
            }
        }
        // llguidance keeps the digits in a u32.
        let usable = |step: &Value| step.as_f64().filter(|step| (1e-9..=1e9).contains(step));
        for step in self.all(schemas, "multipleOf", usable)? {
            insert_another(node, "multipleOf", step.into());
        }
        Ok(())
    }

    /// `sign` is 1 for an upper bound and -1 for a lower one.
    fn tighten(
        &self,
        node: &mut Map<String, Value>,
        keyword: &str,
        sign: f64,
        bound: f64,
    ) -> Result<()> {
        let reach = bound * sign;
        if reach < -LARGEST_BOUND {
            return self.pass_over(format!("a {keyword} of {bound:e} is out of range"));
        }
        let known = node.get(keyword).and_then(Value::as_f64);
        let is_tighter = known.is_none_or(|known| reach < known * sign);
        if is_tighter && (self.strict || reach <= LARGEST_BOUND) {
            node.insert(keyword.into(), (reach.min(LARGEST_BOUND) * sign).into());
        }
        Ok(())
    }
}

fn type_names(value: &Value) -> Option<Vec<&str>> {
    let names = value
        .as_array()
        .map_or(std::slice::from_ref(value), Vec::as_slice);
    let known = |name| Value::as_str(name).filter(|name| TYPES.contains(name));
    names.iter().map(known).collect()
}

fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.as_f64().is_some_and(|real| real.fract() == 0.0) => {
            "integer"
        }
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

/// A keyword's second value goes into `allOf`, where it costs little since it has no subschemas.
fn insert_another(node: &mut Map<String, Value>, keyword: &str, value: Value) {
    match node.get(keyword) {
        None => drop(node.insert(keyword.into(), value)),
        Some(first) if *first == value => {}
        Some(_) => {
            if let Value::Array(others) = node.entry("allOf").or_insert(json!([])) {
                others.push(json!({keyword: value}));
            }
        }
    }
}
