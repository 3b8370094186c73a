//! Rewrites a client's JSON schema into a normal form of bounded size.
//!
//! llguidance recurses along `$ref`s, and copies a schema each time that it intersects two, so a few
//! kilobytes can exhaust the stack or the memory. In the normal form nothing is left to intersect:
//! a node is a boolean, a lone `$ref`, a lone `anyOf` or `oneOf`, or plain keywords.

mod budget;
mod conjunction;
mod containers;
mod scalars;

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use self::{budget::MAX_WIDTH, conjunction::Conjunction};
pub(super) use self::{
    budget::{Budget, MAX_LEVELS},
    scalars::TYPES,
};

/// A message for the client.
type Result<T, E = String> = std::result::Result<T, E>;

const DEFINITIONS: &str = "#/$defs/";

/// A schema as the client sent it.
pub(crate) struct Schema {
    pub json: Map<String, Value>,
    /// Whether a keyword that cannot be enforced is an error.
    pub strict: bool,
}

impl Schema {
    pub(super) fn any_object() -> Self {
        Self {
            json: Map::from_iter([("type".into(), "object".into())]),
            strict: false,
        }
    }
}

/// A schema in the normal form.
pub(super) struct Normal {
    pub root: Value,
    definitions: Vec<Value>,
    pub strict: bool,
    pub has_one_of: bool,
}

impl Normal {
    pub(super) fn new(schema: &Schema, budget: &mut Budget) -> Result<Self> {
        let document = Value::Object(schema.json.clone());
        let mut rewriter = Rewriter {
            document: &document,
            strict: schema.strict,
            budget,
            shared: Vec::new(),
            numbers: HashMap::new(),
            depth: 0,
            deepest: 0,
            has_one_of: false,
        };
        let root = rewriter.conjunction(&[&document])?;
        let root = rewriter.inline(&root)?;
        let (mut definitions, mut levels) = (Vec::new(), 0);
        // A queue, so that a chain of references takes no stack.
        while let Some(next) = rewriter.shared.get(definitions.len()).cloned() {
            rewriter.deepest = 0;
            definitions.push(rewriter.inline(&next)?);
            levels += rewriter.deepest;
            if levels > MAX_LEVELS {
                return Err(format!(
                    "the definitions have over {MAX_LEVELS} levels of nesting in all"
                ));
            }
        }
        Ok(Self {
            root,
            definitions,
            strict: schema.strict,
            has_one_of: rewriter.has_one_of,
        })
    }

    /// An error if the schema is strict. Otherwise the caller goes on without enforcing `what`.
    pub(super) fn pass_over(&self, what: &str) -> Result<()> {
        match self.strict {
            true => Err(format!(
                "{what} is not supported in this model's style of call"
            )),
            false => Ok(()),
        }
    }

    /// The schema that a node stands for, with the definitions that it needs.
    pub(super) fn document(&self, node: &Value) -> Map<String, Value> {
        let mut needed = Map::new();
        let mut pending = vec![node];
        while let Some(value) = pending.pop() {
            if let Some((number, definition)) = self.definition(value)
                && !needed.contains_key(&number.to_string())
            {
                needed.insert(number.to_string(), definition.clone());
                pending.push(definition);
            }
            pending.extend(value.as_array().into_iter().flatten());
            pending.extend(value.as_object().into_iter().flat_map(Map::values));
        }
        let mut document = Map::new();
        document.insert("allOf".into(), json!([node]));
        document.insert("$defs".into(), needed.into());
        document
    }

    /// The number and the schema that a `$ref` node refers to.
    pub(super) fn definition(&self, node: &Value) -> Option<(usize, &Value)> {
        let number = node["$ref"].as_str()?.strip_prefix(DEFINITIONS)?;
        let number: usize = number.parse().ok()?;
        Some((number, self.definitions.get(number)?))
    }
}

struct Rewriter<'a> {
    document: &'a Value,
    strict: bool,
    budget: &'a mut Budget,
    /// What becomes a definition, by its number.
    shared: Vec<Conjunction<'a>>,
    numbers: HashMap<Vec<usize>, usize>,
    depth: usize,
    /// The most that `depth` has been in this definition.
    deepest: usize,
    has_one_of: bool,
}

impl<'a> Rewriter<'a> {
    /// The node for a value that must meet all of these schemas.
    fn node(&mut self, schemas: &[&'a Value]) -> Result<Value> {
        let all = self.conjunction(schemas)?;
        self.inline_or_refer(all)
    }

    fn inline_or_refer(&mut self, all: Conjunction<'a>) -> Result<Value> {
        if !all.shared || all.never {
            return self.inline(&all);
        }
        let number = *self.numbers.entry(all.identity()).or_insert_with(|| {
            self.shared.push(all);
            self.shared.len() - 1
        });
        Ok(json!({"$ref": format!("{DEFINITIONS}{number}")}))
    }

    fn inline(&mut self, all: &Conjunction<'a>) -> Result<Value> {
        self.depth += 1;
        self.deepest = self.deepest.max(self.depth);
        budget::check_depth(self.depth)?;
        self.budget.spend(all.plain.len() + all.unions.len())?;
        let node = match (all.never, all.unions.is_empty()) {
            (true, _) => false.into(),
            (false, true) => self.plain(&all.plain)?,
            (false, false) => self.union(all)?,
        };
        self.depth -= 1;
        Ok(node)
    }

    /// Moves all else into each branch of the first union.
    fn union(&mut self, all: &Conjunction<'a>) -> Result<Value> {
        let mut rest = all.clone();
        let union = rest.unions.remove(0);
        if union.branches.len() > MAX_WIDTH {
            return Err(format!("a union has over {MAX_WIDTH} branches"));
        }
        let mut branches = Vec::new();
        for branch in union.branches {
            let mut all = Conjunction {
                shared: false,
                ..rest.clone()
            };
            self.add(&mut all, branch)?;
            branches.push(match union.exclusive {
                // llguidance cannot see through a `$ref` that two branches are disjoint.
                true => self.inline(&all)?,
                false => self.inline_or_refer(all)?,
            });
        }
        self.has_one_of |= union.exclusive;
        let keyword = if union.exclusive { "oneOf" } else { "anyOf" };
        Ok(json!({keyword: branches}))
    }

    fn plain(&mut self, schemas: &[&'a Value]) -> Result<Value> {
        if schemas.is_empty() {
            return Ok(true.into());
        }
        let mut node = Map::new();
        let Some(types) = self.scalar_keywords(schemas, &mut node)? else {
            return Ok(false.into());
        };
        match node.get("enum").and_then(Value::as_array) {
            Some(values) => self.check_enum(values, schemas)?,
            None => {
                if types.contains(&"object") {
                    self.object_keywords(schemas, &mut node)?;
                }
                if types.contains(&"array") {
                    self.array_keywords(schemas, &mut node)?;
                }
            }
        }
        Ok(node.into())
    }

    /// An error if the schema is strict. Otherwise the caller goes on without that keyword.
    fn pass_over(&self, problem: impl Into<String>) -> Result<()> {
        match self.strict {
            true => Err(problem.into()),
            false => Ok(()),
        }
    }

    /// Each well-formed value that these schemas have for a keyword.
    fn all<T>(
        &self,
        schemas: &[&'a Value],
        keyword: &str,
        read: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Vec<T>> {
        let mut values = Vec::new();
        for value in schemas.iter().filter_map(|schema| schema.get(keyword)) {
            match read(value) {
                Some(value) => values.push(value),
                None => self.pass_over(format!("a value of {keyword} is not valid"))?,
            }
        }
        Ok(values)
    }

    /// Keeps the tightest of the limits on a count, such as `minItems` and `maxItems`.
    fn count_limits(
        &self,
        schemas: &[&'a Value],
        noun: &str,
        node: &mut Map<String, Value>,
    ) -> Result<()> {
        let (least, most) = (format!("min{noun}"), format!("max{noun}"));
        if let Some(&count) = self.all(schemas, &least, Value::as_u64)?.iter().max() {
            match count <= budget::MAX_COUNT {
                true => drop(node.insert(least, count.into())),
                false => self.pass_over(format!("{least} is over {}", budget::MAX_COUNT))?,
            }
        }
        if let Some(&count) = self.all(schemas, &most, Value::as_u64)?.iter().min() {
            node.insert(most, count.min(budget::MAX_COUNT).into());
        }
        Ok(())
    }
}
