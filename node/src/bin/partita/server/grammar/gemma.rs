//! Arguments in Gemma's notation, as in `{city:<|"|>Oslo<|"|>,days:[1,2]}`.

use std::{collections::HashMap, ptr};

use serde_json::Value;

use super::{
    lark::{Lark, Result, any_of, literal},
    schema::Normal,
    strings::Quoting,
    values::{branches, json_of_types, keywords, members, types},
};
use crate::styles::formats::GEMMA_QUOTE;

const ANYTHING: &Value = &Value::Bool(true);

const QUOTING: Quoting = Quoting {
    open: GEMMA_QUOTE,
    close: GEMMA_QUOTE,
    padded: false,
    no_brackets: false,
};

pub(super) fn arguments(lark: &mut Lark, normal: &Normal) -> Result<String> {
    let mut writer = Writer {
        normal,
        names: HashMap::new(),
        pending: Vec::new(),
    };
    let root = writer.value(lark, &normal.root)?;
    while let Some((name, branch)) = writer.pending.pop() {
        let body = writer.branch(lark, branch)?;
        lark.define(&name, &body);
    }
    let root = root.ok_or("no arguments are allowed")?;
    Ok(format!("GAP? {root}"))
}

struct Writer<'a> {
    normal: &'a Normal,
    /// Each branch's rule, by the branch's address.
    names: HashMap<usize, String>,
    /// A queue, so that neither a deep schema nor a circular one recurses.
    pending: Vec<(String, &'a Value)>,
}

impl<'a> Writer<'a> {
    fn value(&mut self, lark: &mut Lark, node: &'a Value) -> Result<Option<String>> {
        let mut names = Vec::new();
        for branch in branches(lark, self.normal, node)? {
            let address = branch.is_object().then(|| ptr::from_ref(branch).addr());
            let name = self.names.entry(address.unwrap_or(0)).or_insert_with(|| {
                let name = lark.reserve();
                self.pending.push((name.clone(), branch));
                name
            });
            names.push(name.clone());
        }
        Ok(any_of(names))
    }

    fn branch(&mut self, lark: &mut Lark, branch: &'a Value) -> Result<String> {
        let mut alternatives = Vec::from_iter(keywords(branch).map(|words| lark.lexeme(&words)));
        if let Some(values) = branch["enum"].as_array() {
            let listed = any_of(values.iter().map(|value| literal(&written(value))));
            alternatives.extend(listed.map(|listed| lark.lexeme(&listed)));
            return Ok(alternatives.join(" | "));
        }
        let numbers = json_of_types(lark, self.normal, branch, &["integer", "number"])?;
        alternatives.extend(numbers);
        for name in types(branch) {
            alternatives.push(match name {
                "string" => QUOTING
                    .string(lark, self.normal, branch)?
                    .unwrap_or_default(),
                "array" => self.array(lark, branch)?,
                "object" => self.object(lark, branch)?,
                _ => continue,
            });
        }
        Ok(alternatives.join(" | "))
    }

    /// A tuple is always written whole.
    fn array(&mut self, lark: &mut Lark, array: &'a Value) -> Result<String> {
        let (comma, close) = (lark.spaced(r#""," GAP?"#), lark.spaced(r#""]""#));
        let open = lark.lexeme(r#""[" GAP?"#);
        let least = array["minItems"].as_u64().unwrap_or(0);
        let most = array["maxItems"].as_u64().unwrap_or(u64::MAX);
        let mut items = Vec::new();
        let tuple = array["prefixItems"].as_array().into_iter().flatten();
        for (node, _) in tuple.zip(0..most) {
            items.push(
                self.value(lark, node)?
                    .ok_or("no value is allowed in a tuple")?,
            );
        }
        let rest = self.value(lark, array.get("items").unwrap_or(ANYTHING))?;
        let optional = if items.is_empty() && least == 0 {
            "?"
        } else {
            ""
        };
        items.extend(rest.clone().filter(|_| items.is_empty() && most > 0));
        let (fixed, mut list) = (items.len() as u64, items.join(&format!(" {comma} ")));
        match rest {
            _ if least > most => return Err("an array's minItems is over its maxItems".into()),
            Some(rest) if most > fixed => {
                let most = array.get("maxItems").map(|_| (most - fixed).to_string());
                let least = least.saturating_sub(fixed);
                list += &format!(" ({comma} {rest}){{{least},{}}}", most.unwrap_or_default());
            }
            _ if least > fixed => return Err("an array cannot have its minItems".into()),
            _ => {}
        }
        Ok(match list.is_empty() {
            true => format!("{open} {close}"),
            false => format!("{open} ({list}){optional} {close}"),
        })
    }

    fn object(&mut self, lark: &mut Lark, object: &'a Value) -> Result<String> {
        let (comma, close) = (lark.spaced(r#""," GAP?"#), lark.spaced(r#""}""#));
        let (normal, quote) = (self.normal, literal(GEMMA_QUOTE));
        let member = |lark: &mut Lark, name: &str, node| {
            let bare = format!(r#"({name} & /[^\s"'<,:\[\]{{}}][^<,:\[\]{{}}]*/)"#);
            let key = format!(r#"({bare} | {quote} {name} {quote}) ":" GAP?"#);
            let value = self.value(lark, node)?;
            Ok(value.map(|value| format!("{} {value}", lark.lexeme(&key))))
        };
        let members = members(lark, normal, object, &comma, member)?;
        Ok(format!("{} {members} {close}", lark.lexeme(r#""{" GAP?"#)))
    }
}

fn written(value: &Value) -> String {
    let joined = |parts: Vec<String>| parts.join(",");
    match value {
        Value::String(text) => format!("{GEMMA_QUOTE}{text}{GEMMA_QUOTE}"),
        Value::Array(items) => format!("[{}]", joined(items.iter().map(written).collect())),
        Value::Object(fields) => {
            let field = |(key, value)| format!("{key}:{}", written(value));
            format!("{{{}}}", joined(fields.iter().map(field).collect()))
        }
        scalar => scalar.to_string(),
    }
}
