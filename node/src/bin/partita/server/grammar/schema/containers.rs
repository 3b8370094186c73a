//! Merging the keywords for objects and arrays.

use serde_json::{Map, Value, json};

use super::{MAX_WIDTH, Result, Rewriter};

/// The keywords that speak of an object's or an array's parts.
const PARTS: [&str; 10] = [
    "properties",
    "required",
    "additionalProperties",
    "patternProperties",
    "minProperties",
    "maxProperties",
    "items",
    "prefixItems",
    "minItems",
    "maxItems",
];

impl<'a> Rewriter<'a> {
    pub(super) fn object_keywords(
        &mut self,
        schemas: &[&'a Value],
        node: &mut Map<String, Value>,
    ) -> Result<()> {
        let required = self.all(schemas, "required", names)?.concat();
        let listed = self.all(schemas, "properties", Value::as_object)?;
        let listed = listed.into_iter().flat_map(Map::keys).map(String::as_str);
        let patterns = self.pattern_properties(schemas)?;
        // Where its patterns are passed over, what a schema says of the other names is too.
        let others = |schema: &'a Value| {
            let applies = patterns.is_some() || schema.get("patternProperties").is_none();
            schema.get("additionalProperties").filter(|_| applies)
        };

        let mut properties = Map::new();
        let unlisted = required.iter().copied().filter(|_| patterns.is_none());
        for name in listed.chain(unlisted) {
            self.budget.spend_on_text(name)?;
            if properties.contains_key(name) {
                continue;
            }
            if properties.len() == MAX_WIDTH {
                return Err(format!("an object has over {MAX_WIDTH} properties"));
            }
            let own = |&schema: &&'a Value| schema["properties"].get(name).or(others(schema));
            self.budget.spend(schemas.len() - 1)?;
            let applying: Vec<_> = schemas.iter().filter_map(own).collect();
            properties.insert(name.into(), self.node(&applying)?);
        }
        if required.len() > MAX_WIDTH {
            return Err(format!("an object requires over {MAX_WIDTH} properties"));
        }
        for name in &required {
            self.budget.spend_on_text(name)?;
        }

        self.count_limits(schemas, "Properties", node)?;
        if node.contains_key("minProperties") || node.contains_key("maxProperties") {
            // llguidance then writes the object out once for each optional property.
            self.budget.spend(properties.len().pow(2))?;
        }
        let others: Vec<_> = schemas.iter().copied().filter_map(others).collect();
        node.insert("properties".into(), properties.into());
        node.insert("required".into(), json!(required));
        node.insert("additionalProperties".into(), self.node(&others)?);
        node.extend(patterns.map(|patterns| ("patternProperties".into(), patterns.into())));
        Ok(())
    }

    /// `None` if there are none, or they are passed over.
    fn pattern_properties(&mut self, schemas: &[&'a Value]) -> Result<Option<Map<String, Value>>> {
        let mut lists = self.all(schemas, "patternProperties", Value::as_object)?;
        let Some(list) = lists.pop() else {
            return Ok(None);
        };
        if schemas.len() > 1 {
            self.pass_over("patternProperties is not supported beside allOf, anyOf or $ref")?;
            return Ok(None);
        }
        let named = schemas[0]["properties"].as_object().map_or(0, Map::len);
        // llguidance compares each pattern with every other, and with every name.
        self.budget.spend(list.len() * (list.len() + named))?;
        let mut patterns = Map::new();
        for (pattern, schema) in list {
            if let Err(problem) = self.budget.admit_pattern(pattern, 1) {
                return self.pass_over(problem).map(|()| None);
            }
            let node = self.node(&[schema])?;
            // It would be intersected with each property whose name matches.
            if named > 0 && !is_small(&node) {
                let problem = "beside properties, patternProperties may give only a simple type";
                return self.pass_over(problem).map(|()| None);
            }
            patterns.insert(pattern.clone(), node);
        }
        Ok(Some(patterns))
    }

    pub(super) fn array_keywords(
        &mut self,
        schemas: &[&'a Value],
        node: &mut Map<String, Value>,
    ) -> Result<()> {
        self.count_limits(schemas, "Items", node)?;
        let arrays: Vec<_> = schemas.iter().map(|schema| Items::of(schema)).collect();
        let length = arrays.iter().map(|items| items.first.len()).max();
        let length = length.unwrap_or(0);
        if length > MAX_WIDTH {
            return Err(format!("a tuple has over {MAX_WIDTH} members"));
        }
        let mut first = Vec::new();
        for index in 0..length {
            let own = |items: &Items<'a>| items.first.get(index).or(items.rest);
            first.push(self.node(&arrays.iter().filter_map(own).collect::<Vec<_>>())?);
        }
        let rest: Vec<_> = arrays.iter().filter_map(|items| items.rest).collect();
        node.insert("prefixItems".into(), first.into());
        node.insert("items".into(), self.node(&rest)?);
        Ok(())
    }

    /// An enum of objects or arrays is not checked against what else is said of them.
    pub(super) fn check_enum(&self, values: &[Value], schemas: &[&'a Value]) -> Result<()> {
        let describes_parts =
            |schema: &&Value| PARTS.iter().any(|keyword| schema.get(keyword).is_some());
        let has_parts = |value: &Value| value.is_array() || value.is_object();
        if values.iter().any(has_parts) && schemas.iter().any(describes_parts) {
            self.pass_over(
                "an enum of objects or arrays cannot have properties or items beside it",
            )?;
        }
        Ok(())
    }
}

/// The schemas of an array's members, in the words of any draft.
struct Items<'a> {
    first: &'a [Value],
    rest: Option<&'a Value>,
}

impl<'a> Items<'a> {
    fn of(schema: &'a Value) -> Self {
        match schema.get("items") {
            Some(Value::Array(first)) => Self {
                first,
                rest: schema.get("additionalItems"),
            },
            rest => Self {
                first: schema["prefixItems"].as_array().map_or(&[], Vec::as_slice),
                rest,
            },
        }
    }
}

fn names(list: &Value) -> Option<Vec<&str>> {
    list.as_array()?.iter().map(Value::as_str).collect()
}

/// Whether a node says no more than a scalar type.
fn is_small(node: &Value) -> bool {
    node.is_boolean()
        || node
            .as_object()
            .is_some_and(|node| node.len() == 1 && node.contains_key("type"))
}
