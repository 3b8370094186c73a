//! A call's objects and arrays, in any [`Notation`] and with their properties in any order.
//!
//! llguidance's own JSON has one spelling and one order. Here it writes only numbers, strings with a
//! pattern, and objects whose rules need that order.

use std::{collections::HashMap, ptr};

use serde_json::{Value, json};

use super::{
    lark::{Lark, Result, any_of},
    notation::Notation,
    schema::Normal,
    strings::{Escapes, Quoting, has_conditions, only_length},
    values::{MAX_TRACKED, Name, any_order, branches, is_regular, json_of_types, members, types},
};
use crate::styles::formats::GEMMA_QUOTE;

const ANYTHING: &Value = &Value::Bool(true);

const GEMMA_QUOTING: Quoting = Quoting {
    open: GEMMA_QUOTE,
    close: GEMMA_QUOTE,
    padded: false,
    no_brackets: false,
    escapes: Escapes::None,
};

const SINGLE_QUOTING: Quoting = Quoting {
    open: "'",
    close: "'",
    escapes: Escapes::Avoided,
    ..GEMMA_QUOTING
};

/// A tool's whole arguments.
pub(super) fn arguments(lark: &mut Lark, normal: &Normal, notation: Notation) -> Result<String> {
    if lark.keeps_order && notation != Notation::Gemma {
        return lark.json(normal, &normal.root);
    }
    let mut literals = Literals::new(normal, notation);
    let root = literals.value(lark, &normal.root)?;
    literals.finish(lark)?;
    Ok(lark.rule(&root.ok_or("no arguments are allowed")?))
}

pub(super) struct Literals<'a> {
    normal: &'a Normal,
    notation: Notation,
    /// Each branch's rule, by the branch's address.
    names: HashMap<usize, String>,
    /// A queue, so that neither a deep schema nor a circular one recurses.
    pending: Vec<(String, &'a Value)>,
}

/// The lexemes around and between the members of an object or an array.
struct Brackets {
    open: String,
    comma: String,
    close: String,
}

impl Brackets {
    fn new(lark: &mut Lark, open: char, close: char) -> Self {
        Self {
            open: lark.lexeme(&format!(r#""{open}" GAP?"#)),
            comma: lark.spaced(r#""," GAP?"#),
            close: lark.spaced(&format!(r#""{close}""#)),
        }
    }

    fn list(&self, members: &[String]) -> String {
        members.join(&format!(" {} ", self.comma))
    }

    fn around(&self, members: &str) -> String {
        format!("{} {members} {}", self.open, self.close)
    }
}

impl<'a> Literals<'a> {
    pub(super) fn new(normal: &'a Normal, notation: Notation) -> Self {
        Self {
            normal,
            notation,
            names: HashMap::new(),
            pending: Vec::new(),
        }
    }

    /// Writes the rules that have only been named so far.
    pub(super) fn finish(mut self, lark: &mut Lark) -> Result<()> {
        while let Some((name, branch)) = self.pending.pop() {
            let mut alternatives = self.strings(lark, branch)?;
            let keywords = self.notation.keywords(branch);
            alternatives.extend(keywords.map(|words| lark.lexeme(&words)));
            alternatives.extend(self.numbers_and_collections(lark, branch)?);
            lark.define(&name, &alternatives.join(" | "));
        }
        Ok(())
    }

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

    fn strings(&self, lark: &mut Lark, branch: &Value) -> Result<Vec<String>> {
        let (normal, notation) = (self.normal, self.notation);
        let listed = branch["enum"].as_array();
        let texts = listed.into_iter().flatten().filter_map(Value::as_str);
        let listed_texts = any_of(texts.map(|text| notation.string(text)));
        if !types(branch).contains(&"string") || (listed.is_some() && listed_texts.is_none()) {
            return Ok(Vec::new());
        }
        if let Some(texts) = listed_texts.filter(|_| !has_conditions(branch)) {
            return Ok(vec![lark.lexeme(&texts)]);
        }
        let mut spellings = Vec::new();
        if let Some(count) = only_length(branch)? {
            spellings.push(lark.lexeme(&notation.any_string(&count)));
        } else {
            spellings.extend(json_of_types(lark, normal, branch, &["string"])?);
            if notation != Notation::Json && Quoting::enforces_all_of(branch) {
                spellings.extend(SINGLE_QUOTING.string(lark, normal, branch)?);
            }
        }
        if notation == Notation::Gemma {
            spellings.extend(GEMMA_QUOTING.string(lark, normal, branch)?);
        }
        Ok(spellings)
    }

    pub(super) fn numbers_and_collections(
        &mut self,
        lark: &mut Lark,
        branch: &'a Value,
    ) -> Result<Vec<String>> {
        let listed = branch["enum"].as_array();
        let mut alternatives = Vec::new();
        if listed.is_none_or(|values| values.iter().any(Value::is_number)) {
            let numbers = ["integer", "number"];
            alternatives.extend(json_of_types(lark, self.normal, branch, &numbers)?);
        }
        if let Some(values) = listed {
            for value in values.iter().filter(|it| it.is_array() || it.is_object()) {
                alternatives.push(self.constant(lark, value)?);
            }
            return Ok(alternatives);
        }
        if types(branch).contains(&"array") {
            alternatives.push(self.array(lark, branch)?);
        }
        if types(branch).contains(&"object") {
            match is_regular(branch) || self.notation == Notation::Gemma {
                true => alternatives.push(self.object(lark, branch)?),
                false => {
                    alternatives.extend(json_of_types(lark, self.normal, branch, &["object"])?)
                }
            }
        }
        Ok(alternatives)
    }

    fn array(&mut self, lark: &mut Lark, array: &'a Value) -> Result<String> {
        let brackets = Brackets::new(lark, '[', ']');
        let least = array["minItems"].as_u64().unwrap_or(0);
        let most = array["maxItems"].as_u64().unwrap_or(u64::MAX);
        if least > most {
            return Err("an array's minItems is over its maxItems".into());
        }
        let tuple = array["prefixItems"].as_array().into_iter().flatten();
        let rest = array.get("items").unwrap_or(ANYTHING);
        let wanted = tuple.clone().count() as u64 + 1;
        // The tuple and the first of the rest, up to one that no value meets.
        let mut items = Vec::new();
        for (node, _) in tuple.chain([rest]).zip(0..most) {
            match self.value(lark, node)? {
                Some(item) => items.push(item),
                None => break,
            }
        }
        let fixed = items.len() as u64;
        let mut lists = Vec::new();
        for length in least..fixed {
            lark.budget.spend(length as usize)?;
            lists.push(brackets.list(&items[..length as usize]));
        }
        let whole = brackets.list(&items);
        match items.last() {
            Some(rest) if fixed == wanted && most > fixed => {
                let most = array.get("maxItems").map(|_| (most - fixed).to_string());
                let (least, most) = (least.saturating_sub(fixed), most.unwrap_or_default());
                let comma = &brackets.comma;
                lists.push(format!("{whole} ({comma} {rest}){{{least},{most}}}"));
            }
            _ if least > fixed => return Err("an array cannot have its minItems".into()),
            _ => lists.push(whole),
        }
        let arrays = any_of(lists.iter().map(|list| brackets.around(list)));
        Ok(arrays.unwrap_or_default())
    }

    fn object(&mut self, lark: &mut Lark, object: &'a Value) -> Result<String> {
        let brackets = Brackets::new(lark, '{', '}');
        let normal = self.normal;
        let member = |lark: &mut Lark, name: Name, node| {
            let value = self.value(lark, node)?;
            Ok(value.map(|value| self.member(lark, name, &value)))
        };
        Ok(brackets.around(&members(lark, normal, object, &brackets.comma, member)?))
    }

    fn member(&self, lark: &mut Lark, name: Name, value: &str) -> String {
        let key = self.notation.key(lark, name);
        format!("{} {value}", lark.lexeme(&key))
    }

    /// A request's JSON nests at most 128 deep, which bounds the recursion.
    fn constant(&self, lark: &mut Lark, value: &Value) -> Result<String> {
        let mut parts = Vec::new();
        let body = match value {
            Value::String(text) => return Ok(lark.lexeme(&self.notation.string(text))),
            Value::Null | Value::Bool(_) => return Ok(lark.lexeme(&self.notation.keyword(value))),
            Value::Number(_) => return lark.json(self.normal, &json!({"const": value})),
            Value::Array(items) => {
                for item in items {
                    parts.push(self.constant(lark, item)?);
                }
                let brackets = Brackets::new(lark, '[', ']');
                brackets.around(&brackets.list(&parts))
            }
            Value::Object(fields) => {
                for (name, field) in fields {
                    let field = self.constant(lark, field)?;
                    parts.push(self.member(lark, Name::Listed(name), &field));
                }
                let brackets = Brackets::new(lark, '{', '}');
                brackets.around(&match parts.len() <= MAX_TRACKED {
                    true => any_order(lark, &parts, &[], &[], &brackets.comma),
                    false => brackets.list(&parts),
                })
            }
        };
        Ok(lark.rule(&body))
    }
}
