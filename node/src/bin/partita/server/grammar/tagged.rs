//! Arguments as one pair of tags for each parameter.

use serde_json::{Value, json};

use super::{
    lark::{Lark, Result, any_of, literal, marker},
    schema::Normal,
    values::{branches, json_of_types, keywords, members, string_conditions, text_without, types},
};
use crate::styles::formats::Tags;

pub(super) fn arguments(lark: &mut Lark, tags: &Tags, normal: &Normal) -> Result<String> {
    let mut objects = Vec::new();
    for object in branches(lark, normal, &normal.root)? {
        if object.get("enum").is_some() {
            normal.pass_over("an enum of whole arguments")?;
        }
        let one = |lark: &mut Lark, name: &str, node| parameter(lark, tags, normal, name, node);
        objects.push(members(lark, normal, object, "", one)?);
    }
    any_of(objects).ok_or("no arguments are allowed".into())
}

fn parameter(
    lark: &mut Lark,
    tags: &Tags,
    normal: &Normal,
    name: &str,
    node: &Value,
) -> Result<Option<String>> {
    let branches = branches(lark, normal, node)?;
    // Where the tags do not say, the parser takes text in brackets for JSON if that is allowed.
    let has_parts = |branch: &&Value| {
        branch.is_object()
            && types(branch)
                .iter()
                .any(|of| ["array", "object"].contains(of))
    };
    let ambiguous = tags.string == tags.other && normal.strict && branches.iter().any(has_parts);
    let (mut strings, mut others) = (Vec::new(), Vec::new());
    for branch in branches {
        strings.extend(string(lark, tags, normal, branch, ambiguous)?);
        others.extend(other(lark, tags, normal, branch)?);
    }
    let mut alternatives = Vec::new();
    for (after_name, values) in [(tags.string, strings), (tags.other, others)] {
        if let Some(value) = any_of(values) {
            let key = lark.spaced(&format!(
                "{} {name} {}",
                marker(tags.key),
                marker(after_name)
            ));
            alternatives.push(format!("{key} {value}"));
        }
    }
    Ok(any_of(alternatives).map(|body| lark.rule(&body)))
}

/// A string and the tag that ends it.
fn string(
    lark: &mut Lark,
    tags: &Tags,
    normal: &Normal,
    branch: &Value,
    ambiguous: bool,
) -> Result<Option<String>> {
    if !types(branch).contains(&"string") {
        return Ok(None);
    }
    let mut conditions = string_conditions(normal, branch)?;
    if let Some(values) = branch["enum"].as_array() {
        let Some(texts) = any_of(values.iter().filter_map(Value::as_str).map(literal)) else {
            return Ok(None);
        };
        conditions.push(texts);
    } else if ambiguous {
        conditions.push(r"~/\s*[\[{](?s:.*)/".into());
    }
    if conditions.is_empty() {
        return Ok(Some(lark.text_until(&[tags.end])));
    }
    let pad = if tags.padded { r#""\n""# } else { "" };
    let text = text_without(tags.end, conditions);
    Ok(Some(lark.lexeme(&format!(
        "{pad} {text} {pad} {}",
        marker(tags.end)
    ))))
}

/// Any value but a string, and the tag that ends it.
fn other(lark: &mut Lark, tags: &Tags, normal: &Normal, branch: &Value) -> Result<Vec<String>> {
    let end = marker(tags.end);
    let keywords = keywords(branch).map(|words| lark.spaced(&format!("{words} GAP? {end}")));
    let json = match branch["enum"].as_array() {
        None => json_of_types(
            lark,
            normal,
            branch,
            &["integer", "number", "array", "object"],
        )?,
        Some(values) => {
            let is_json =
                |value: &&Value| value.is_number() || value.is_array() || value.is_object();
            let values: Vec<_> = values.iter().filter(is_json).collect();
            let listed = (!values.is_empty()).then(|| lark.json(normal, &json!({"enum": values})));
            listed.transpose()?
        }
    };
    let json = json.map(|json| format!("GAP? {json} {}", lark.spaced(&end)));
    Ok(keywords.into_iter().chain(json).collect())
}
