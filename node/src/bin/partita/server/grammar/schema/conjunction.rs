//! Gathering all the schemas that apply to one value, through `allOf` and `$ref`.

use std::{collections::HashSet, ptr};

use serde_json::Value;

use super::{Result, Rewriter, budget::MAX_CONJUNCTS};

/// The keywords that constrain a value and are enforced.
const PLAIN: [&str; 23] = [
    "type",
    "enum",
    "const",
    "minLength",
    "maxLength",
    "pattern",
    "format",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
    "items",
    "prefixItems",
    "additionalItems",
    "minItems",
    "maxItems",
    "properties",
    "required",
    "additionalProperties",
    "patternProperties",
    "minProperties",
    "maxProperties",
];

/// Those that are not enforced. Any other keyword is only a comment.
const UNENFORCED: [&str; 12] = [
    "not",
    "if",
    "contains",
    "uniqueItems",
    "propertyNames",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedItems",
    "unevaluatedProperties",
    "$dynamicRef",
    "$recursiveRef",
];

/// Schemas that all apply to one value.
#[derive(Clone, Default)]
pub(super) struct Conjunction<'a> {
    /// Those that have a plain keyword.
    pub plain: Vec<&'a Value>,
    pub unions: Vec<Union<'a>>,
    /// Whether one of them is `false`.
    pub never: bool,
    /// Whether it may be reached again, even from within itself, and so needs a definition.
    pub shared: bool,
}

#[derive(Clone)]
pub(super) struct Union<'a> {
    pub branches: &'a Vec<Value>,
    /// `oneOf`, where exactly one branch may hold.
    pub exclusive: bool,
}

impl Conjunction<'_> {
    /// Equal for the same places in the document.
    pub(super) fn identity(&self) -> Vec<usize> {
        let plain = self.plain.iter().map(|&one| ptr::from_ref(one).addr());
        let unions = self.unions.iter().map(|one| one.branches.as_ptr().addr());
        plain.chain([0]).chain(unions).collect()
    }
}

impl<'a> Rewriter<'a> {
    pub(super) fn conjunction(&mut self, schemas: &[&'a Value]) -> Result<Conjunction<'a>> {
        let mut all = Conjunction::default();
        for schema in schemas {
            self.add(&mut all, schema)?;
        }
        Ok(all)
    }

    pub(super) fn add(&mut self, all: &mut Conjunction<'a>, schema: &'a Value) -> Result<()> {
        let (mut pending, mut seen) = (vec![schema], HashSet::new());
        while let Some(schema) = pending.pop() {
            self.budget.spend(1)?;
            match schema {
                Value::Bool(any) => all.never |= !any,
                Value::Object(_) if !seen.insert(ptr::from_ref(schema)) => {}
                Value::Object(_) => {
                    self.add_own_keywords(all, schema)?;
                    for members in self.all(&[schema], "allOf", Value::as_array)? {
                        self.budget.spend(members.len())?;
                        pending.extend(members.iter().rev());
                    }
                    for reference in self.all(&[schema], "$ref", Value::as_str)? {
                        all.shared = true;
                        pending.extend(self.resolve(reference)?);
                    }
                }
                _ => self.pass_over("a schema must be an object or a boolean")?,
            }
        }
        Ok(())
    }

    fn add_own_keywords(&self, all: &mut Conjunction<'a>, schema: &'a Value) -> Result<()> {
        for keyword in UNENFORCED {
            match (keyword, schema.get(keyword)) {
                (_, None) | ("uniqueItems", Some(Value::Bool(false))) => {}
                // zod writes these two, for `undefined` and for a record.
                ("not", Some(Value::Object(any))) if any.is_empty() => all.never = true,
                ("propertyNames", Some(Value::Object(names)))
                    if names.len() == 1 && names.get("type").is_some_and(|of| of == "string") => {}
                _ => self.pass_over(format!("the keyword {keyword} is not supported"))?,
            }
        }
        let is_new = !all.plain.iter().any(|&known| ptr::eq(known, schema));
        if is_new && PLAIN.iter().any(|keyword| schema.get(keyword).is_some()) {
            all.plain.push(schema);
        }
        for keyword in ["anyOf", "oneOf"] {
            for branches in self.all(&[schema], keyword, Value::as_array)? {
                let exclusive = keyword == "oneOf" && self.strict;
                all.shared |= exclusive;
                all.never |= branches.is_empty();
                if !(all.unions.iter()).any(|known| ptr::eq(known.branches, branches)) {
                    all.unions.push(Union {
                        branches,
                        exclusive,
                    });
                }
            }
        }
        match all.plain.len() + all.unions.len() <= MAX_CONJUNCTS {
            true => Ok(()),
            false => Err(format!("over {MAX_CONJUNCTS} schemas apply to one value")),
        }
    }

    fn resolve(&mut self, reference: &str) -> Result<Option<&'a Value>> {
        self.budget.spend_on_text(reference)?;
        let target = reference.strip_prefix('#').and_then(|pointer| {
            let decoded = percent_encoding::percent_decode_str(pointer).decode_utf8_lossy();
            let pointer = if decoded == "/" { "" } else { &decoded };
            self.document.pointer(pointer)
        });
        if target.is_none() {
            self.pass_over(format!("the $ref {reference:.200} is not in this schema"))?;
        }
        Ok(target)
    }
}
