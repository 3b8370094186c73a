//! Arguments as one pair of tags for each parameter.

use serde_json::{Value, json};

use super::{
    lark::{Lark, Result, any_of, marker},
    schema::Normal,
    strings::Quoting,
    values::{branches, json_of_types, keywords, members, types},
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
    let quoting = Quoting {
        open: "",
        close: tags.end,
        padded: tags.padded,
        no_brackets: tags.string == tags.other && normal.strict && branches.iter().any(has_parts),
    };
    let (mut strings, mut others) = (Vec::new(), Vec::new());
    for branch in branches {
        if types(branch).contains(&"string") {
            strings.extend(quoting.string(lark, normal, branch)?);
        }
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
