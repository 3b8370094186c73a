//! Arguments as one pair of tags for each parameter.

use serde_json::Value;

use super::{
    Schema,
    lark::{Lark, Result, any_of, literal, marker},
    literals::Literals,
    notation::Notation,
    schema::Normal,
    strings::{Escapes, Quoting, has_conditions},
    values::{Name, branches, members, types},
};
use crate::styles::{formats::Tags, may_be_string};

/// The name of a parameter that the schema does not list.
const OTHER_NAME: &str = r#"/[^<>"\x00-\x1F]{1,128}/"#;

struct Writer<'a> {
    tags: &'a Tags,
    normal: &'a Normal,
    /// The schema as the parser sees it.
    parameters: Value,
    /// For a parameter that may be a string. The parser takes it for one unless it is JSON.
    json: Literals<'a>,
    python: Literals<'a>,
}

pub(super) fn arguments(
    lark: &mut Lark,
    tags: &Tags,
    schema: &Schema,
    normal: &Normal,
) -> Result<String> {
    let mut writer = Writer {
        tags,
        normal,
        parameters: schema.json.clone().into(),
        json: Literals::new(normal, Notation::Json),
        python: Literals::new(normal, Notation::Python),
    };
    let mut objects = Vec::new();
    for object in branches(lark, normal, &normal.root)? {
        if object.get("enum").is_some() {
            normal.pass_over("an enum of whole arguments")?;
        }
        let one = |lark: &mut Lark, name: Name, node| writer.parameter(lark, name, node);
        objects.push(members(lark, normal, object, "", one)?);
    }
    writer.json.finish(lark)?;
    writer.python.finish(lark)?;
    any_of(objects).ok_or("no arguments are allowed".into())
}

impl<'a> Writer<'a> {
    fn parameter(
        &mut self,
        lark: &mut Lark,
        name: Name,
        node: &'a Value,
    ) -> Result<Option<String>> {
        let (tags, normal) = (self.tags, self.normal);
        let branches = branches(lark, normal, node)?;
        // Where the tags do not say, the parser takes text in brackets for JSON if that is allowed.
        let has_parts = |branch: &&Value| {
            branch.is_object() && (types(branch).iter()).any(|of| ["array", "object"].contains(of))
        };
        let is_untyped = tags.string == tags.other;
        let quoting = Quoting {
            open: "",
            close: tags.end,
            padded: tags.padded,
            no_brackets: is_untyped && normal.strict && branches.iter().any(has_parts),
            escapes: Escapes::None,
        };
        let needs_json = is_untyped && may_be_string(&self.parameters, name.listed());
        let (mut strings, mut others) = (Vec::new(), Vec::new());
        for branch in branches {
            if types(branch).contains(&"string") {
                strings.extend(self.string(lark, &quoting, branch)?);
            }
            others.extend(self.other(lark, branch, needs_json)?);
        }
        let name = match name {
            Name::Listed(name) => literal(name),
            Name::Other(listed) => match any_of(listed.iter().map(|name| literal(name))) {
                Some(listed) => format!("({OTHER_NAME} & ~{listed})"),
                None => OTHER_NAME.into(),
            },
        };
        let mut alternatives = Vec::new();
        for (after_name, values) in [(tags.string, strings), (tags.other, others)] {
            if let Some(value) = any_of(values) {
                let key = format!("{} {name} {}", marker(tags.key), marker(after_name));
                alternatives.push(format!("{} {value}", lark.spaced(&key)));
            }
        }
        Ok(any_of(alternatives).map(|body| lark.rule(&body)))
    }

    /// Free text goes on after its closing tag unless another tag follows.
    fn string(&self, lark: &mut Lark, quoting: &Quoting, branch: &Value) -> Result<Option<String>> {
        let string = quoting.string(lark, self.normal, branch)?;
        if has_conditions(branch) || branch.get("enum").is_some() {
            return Ok(string);
        }
        let more = lark.lazy(&format!(r"GAP? /[^<\s]/ ANY {}", literal(self.tags.end)));
        Ok(string.map(|string| format!("{string} {more}*")))
    }

    /// Any value but a string, and the tag that ends it.
    fn other(
        &mut self,
        lark: &mut Lark,
        branch: &'a Value,
        needs_json: bool,
    ) -> Result<Vec<String>> {
        let end = marker(self.tags.end);
        let keywords = Notation::Python.keywords(branch);
        let keywords = keywords.map(|words| lark.spaced(&format!("{words} GAP? {end}")));
        let literals = match needs_json {
            true => &mut self.json,
            false => &mut self.python,
        };
        let value = any_of(literals.numbers_and_collections(lark, branch)?);
        let value = value.map(|value| format!("GAP? {value} {}", lark.spaced(&end)));
        Ok(keywords.into_iter().chain(value).collect())
    }
}
