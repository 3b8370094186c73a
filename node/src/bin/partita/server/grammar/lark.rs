//! Writing a grammar in llguidance's dialect of Lark.
//!
//! Its lexer is greedy and never goes back. So white space is part of the lexeme that follows it,
//! and a marker that competes with free text is *lazy*: it wins as soon as it is complete.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::schema::{Budget, Normal};
use crate::styles::marker::MAX_GAP;

/// A message for the client.
pub(super) type Result<T, E = String> = std::result::Result<T, E>;

/// Methods take and return pieces of a rule's body. Equal bodies share one rule.
#[derive(Default)]
pub(super) struct Lark {
    rules: Vec<String>,
    names: HashMap<String, String>,
    count: usize,
    pub budget: Budget,
    /// Whether arguments in JSON keep to the schema's order, which makes a smaller grammar.
    pub keeps_order: bool,
}

impl Lark {
    /// A name for a rule that is defined later.
    pub(super) fn reserve(&mut self) -> String {
        self.count += 1;
        format!("r{}", self.count)
    }

    pub(super) fn define(&mut self, head: &str, body: &str) {
        self.rules.push(format!("{head}: {body}"));
    }

    fn shared(&mut self, prefix: &str, options: &str, body: &str) -> String {
        let key = format!("{prefix}{options}: {body}");
        if let Some(name) = self.names.get(&key) {
            return name.clone();
        }
        let name = format!("{prefix}{}", self.names.len());
        self.define(&format!("{name}{options}"), body);
        self.names.insert(key, name.clone());
        name
    }

    pub(super) fn rule(&mut self, body: &str) -> String {
        self.shared("s", "", body)
    }

    /// One lexeme, after any white space.
    pub(super) fn spaced(&mut self, terminals: &str) -> String {
        self.lexeme(&format!("GAP? {terminals}"))
    }

    pub(super) fn lexeme(&mut self, terminals: &str) -> String {
        self.shared("T", "", terminals)
    }

    pub(super) fn lazy(&mut self, terminals: &str) -> String {
        self.shared("s", "[lazy]", terminals)
    }

    /// Any of these markers after any white space, or nothing if one is empty.
    pub(super) fn markers(&mut self, markers: &[&str]) -> String {
        let Some(any) = any_marker(markers) else {
            return r#""""#.into();
        };
        let optional = if markers.contains(&"") { "?" } else { "" };
        self.lazy(&format!("GAP? {any}")) + optional
    }

    /// Any text, up to and with the first of these markers.
    pub(super) fn text_until(&mut self, markers: &[&str]) -> String {
        self.lazy(&format!("ANY {}", any_marker(markers).unwrap_or_default()))
    }

    pub(super) fn json(&mut self, normal: &Normal, node: &Value) -> Result<String> {
        let mut document = normal.document(node);
        let options = json!({
            "whitespace_pattern": gap(),
            "lenient": !normal.strict,
            "json_allow_general_unicode_escapes": true,
        });
        document.insert("x-guidance".into(), options);
        let body = format!("%json {}", Value::Object(document));
        self.budget.spend_on_text(&body)?;
        Ok(self.rule(&body))
    }

    pub(super) fn finish(mut self, start: &str) -> String {
        self.define("start", start);
        self.define("GAP", &format!("/{}/", gap()));
        self.define("ID", &format!("/[0-9A-Za-z_-]{{1,{MAX_GAP}}}/"));
        self.define("ANY", "/(?s:.*)/");
        self.define("TEXT", "/(?s:.+)/");
        self.rules.join("\n")
    }
}

fn gap() -> String {
    format!(r"[\x20\x0A\x0D\x09]{{1,{MAX_GAP}}}")
}

pub(super) fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', r"\u007f")
}

/// The terminals for what the parser reads as this marker.
pub(super) fn marker(marker: &str) -> String {
    let word = |word: &str| {
        word.split('*')
            .map(literal)
            .collect::<Vec<_>>()
            .join(" ID ")
    };
    let words: Vec<_> = marker.split_whitespace().map(word).collect();
    words.join(" GAP? ")
}

/// `None` if all are empty.
pub(super) fn any_marker(markers: &[&str]) -> Option<String> {
    let spelt = markers.iter().filter(|one| !one.is_empty());
    any_of(spelt.map(|one| marker(one)))
}

/// `None` if there are no alternatives.
pub(super) fn any_of(alternatives: impl IntoIterator<Item = String>) -> Option<String> {
    let alternatives: Vec<_> = alternatives.into_iter().collect();
    (!alternatives.is_empty()).then(|| format!("({})", alternatives.join(" | ")))
}
