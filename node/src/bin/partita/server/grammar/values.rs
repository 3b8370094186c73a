//! What tagged parameters and literals share: a schema's branches, and properties in any order.

use std::collections::HashSet;

use serde_json::{Map, Value};

use super::{
    lark::{Lark, Result, any_of},
    schema::{Normal, TYPES},
};

/// The bits of a rule's parameter, which records the properties that have been written.
pub(super) const MAX_TRACKED: usize = 64;

/// The keywords that cannot be enforced on properties in any order.
const IRREGULAR: [&str; 3] = ["minProperties", "maxProperties", "patternProperties"];

/// A property's name.
#[derive(Clone, Copy)]
pub(super) enum Name<'a> {
    Listed(&'a str),
    /// Any but these.
    Other(&'a [&'a str]),
}

impl<'a> Name<'a> {
    pub(super) fn listed(self) -> Option<&'a str> {
        match self {
            Self::Listed(name) => Some(name),
            Self::Other(_) => None,
        }
    }
}

/// The schemas that are neither unions nor references, of which a value must meet one.
pub(super) fn branches<'a>(
    lark: &mut Lark,
    normal: &'a Normal,
    node: &'a Value,
) -> Result<Vec<&'a Value>> {
    let (mut pending, mut seen, mut found) = (vec![node], HashSet::new(), Vec::new());
    while let Some(node) = pending.pop() {
        lark.budget.spend(1)?;
        if let Some((number, definition)) = normal.definition(node) {
            pending.extend(seen.insert(number).then_some(definition));
        } else if let Some(Value::Array(union)) = node.get("anyOf").or(node.get("oneOf")) {
            pending.extend(union);
        } else if *node != false {
            found.push(node);
        }
    }
    Ok(found)
}

/// The types that a branch allows, where `number` comes with `integer`.
pub(super) fn types(branch: &Value) -> Vec<&str> {
    match branch["type"].as_array() {
        Some(named) => named.iter().filter_map(Value::as_str).collect(),
        None => TYPES.to_vec(),
    }
}

/// The JSON of those values of a branch that have one of these types.
pub(super) fn json_of_types(
    lark: &mut Lark,
    normal: &Normal,
    branch: &Value,
    wanted: &[&str],
) -> Result<Option<String>> {
    let mut kept = types(branch);
    kept.retain(|name| wanted.contains(name));
    if kept.is_empty() {
        return Ok(None);
    }
    let mut narrowed = branch.as_object().cloned().unwrap_or_default();
    narrowed.insert("type".into(), kept.into());
    lark.json(normal, &narrowed.into()).map(Some)
}

/// Whether [`members`] enforces all that a branch says of an object.
pub(super) fn is_regular(object: &Value) -> bool {
    let listed = object["properties"].as_object().map_or(0, Map::len);
    listed <= MAX_TRACKED && IRREGULAR.iter().all(|key| object.get(key).is_none())
}

/// An object's properties, each once and in any order.
///
/// `member` gets a name and its schema, and gives `None` if no value meets it.
pub(super) fn members<'a>(
    lark: &mut Lark,
    normal: &Normal,
    object: &'a Value,
    separator: &str,
    mut member: impl FnMut(&mut Lark, Name, &'a Value) -> Result<Option<String>>,
) -> Result<String> {
    let mut others = object
        .get("additionalProperties")
        .unwrap_or(&Value::Bool(true));
    for keyword in IRREGULAR {
        if object.get(keyword).is_some() {
            normal.pass_over(keyword)?;
        }
    }
    if object.get("patternProperties").is_some() {
        others = &Value::Bool(true);
    }
    let properties = object["properties"].as_object();
    let names = object["required"].as_array().into_iter().flatten();
    let names: HashSet<_> = names.filter_map(Value::as_str).collect();
    let (mut required, mut optional) = (Vec::new(), Vec::new());
    for (name, schema) in properties.into_iter().flatten() {
        match (
            member(lark, Name::Listed(name), schema)?,
            names.contains(name.as_str()),
        ) {
            (Some(rule), true) => required.push(rule),
            (None, true) => return Err(format!("no value is allowed for {name:.100}")),
            (rule, false) => optional.extend(rule),
        }
    }
    let listed = properties.into_iter().flat_map(Map::keys);
    let listed: Vec<_> = listed.map(String::as_str).collect();
    let mut repeatable = Vec::from_iter(member(lark, Name::Other(&listed), others)?);
    if required.len() + optional.len() > MAX_TRACKED {
        normal.pass_over(&format!("an object of over {MAX_TRACKED} properties"))?;
        repeatable.extend(required.drain(required.len().min(MAX_TRACKED)..));
        repeatable.append(&mut optional);
    }
    Ok(any_order(
        lark,
        &required,
        &optional,
        &repeatable,
        separator,
    ))
}

pub(super) fn any_order(
    lark: &mut Lark,
    required: &[String],
    optional: &[String],
    repeatable: &[String],
    separator: &str,
) -> String {
    let or_none = if required.is_empty() { "?" } else { "" };
    if required.is_empty() && optional.is_empty() {
        return match any_of(repeatable.to_vec()) {
            Some(any) => format!("({any} ({separator} {any})*)?"),
            None => r#""""#.into(),
        };
    }
    let (one, rest) = (lark.reserve(), lark.reserve());
    let once = (required.iter().chain(optional).enumerate())
        .map(|(bit, member)| format!("{member} {rest}::set_bit({bit}) %if bit_clear({bit})"));
    let again = repeatable
        .iter()
        .map(|member| format!("{member} {rest}::_"));
    let alternatives: Vec<_> = once.chain(again).collect();
    lark.define(&format!("{one}::_"), &alternatives.join(" | "));
    let complete = match required.len() {
        0 => String::new(),
        count => format!("%if is_ones([0:{count}])"),
    };
    let more = match repeatable.is_empty() {
        true => format!("%if not(is_ones([0:{}]))", required.len() + optional.len()),
        false => String::new(),
    };
    let body = format!(r#""" {complete} | {separator} {one}::_ {more}"#);
    lark.define(&format!("{rest}::_"), &body);
    lark.rule(&format!("{one}::0x0")) + or_none
}
