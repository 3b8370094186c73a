//! Strings that are not escaped, but run up to a closing marker.

use llguidance::regex_to_lark;
use serde_json::Value;

use super::{
    lark::{Lark, Result, any_of, literal},
    schema::Normal,
};

/// While characters are counted, each mask is computed afresh. Beside a pattern, llguidance runs out
/// of fuel on a long count.
const MAX_CHEAP_LENGTH: u64 = 1024;

/// How a notation writes a string.
pub(super) struct Quoting {
    pub open: &'static str,
    pub close: &'static str,
    /// Whether a line break on either side is not part of it.
    pub padded: bool,
    /// Whether text that begins with a bracket would be read as JSON.
    pub no_brackets: bool,
    pub escapes: Escapes,
}

#[derive(PartialEq)]
pub(super) enum Escapes {
    None,
    /// A backslash would begin one. A pattern cannot see through it, so the string has none.
    Avoided,
}

/// Whether a branch says more of a string than an enum does.
pub(super) fn has_conditions(branch: &Value) -> bool {
    let keywords = ["minLength", "maxLength", "pattern", "format"];
    keywords.iter().any(|keyword| branch.get(keyword).is_some())
}

/// How many characters a branch's strings have, as in `{1,5}`, if it says nothing else of them.
pub(super) fn only_length(branch: &Value) -> Result<Option<String>> {
    let others = ["enum", "pattern", "format"];
    let (least, most) = length(branch)?;
    let most = most.map(|most| most.to_string()).unwrap_or_default();
    let is_all = others.iter().all(|keyword| branch.get(keyword).is_none());
    Ok(is_all.then(|| format!("{{{least},{most}}}")))
}

fn length(branch: &Value) -> Result<(u64, Option<u64>)> {
    let least = branch["minLength"].as_u64().unwrap_or(0);
    match branch["maxLength"].as_u64() {
        Some(most) if most < least => Err("a string's minLength is over its maxLength".into()),
        most => Ok((least, most)),
    }
}

impl Quoting {
    /// Whether [`string`](Self::string) would pass over nothing.
    pub(super) fn enforces_all_of(branch: &Value) -> bool {
        let mut names = with_all_of(branch).filter_map(|schema| schema["format"].as_str());
        branch["maxLength"].as_u64() <= Some(MAX_CHEAP_LENGTH)
            && names.all(|name| format(name).is_some())
    }

    /// `None` if the branch's enum has no string.
    pub(super) fn string(
        &self,
        lark: &mut Lark,
        normal: &Normal,
        branch: &Value,
    ) -> Result<Option<String>> {
        let mut conditions = patterns(normal, branch)?;
        if let Some(values) = branch["enum"].as_array() {
            let Some(texts) = any_of(values.iter().filter_map(Value::as_str).map(literal)) else {
                return Ok(None);
            };
            conditions.push(texts);
        }
        if self.escapes == Escapes::Avoided {
            conditions.push(r"/[^\\]*/".into());
        }
        let (least, mut most) = length(branch)?;
        if most > Some(MAX_CHEAP_LENGTH) && !(normal.strict && conditions.is_empty()) {
            normal.pass_over(&format!(
                "a maxLength over {MAX_CHEAP_LENGTH} beside a pattern"
            ))?;
            most = None;
        }
        if conditions.is_empty() {
            return Ok(Some(lark.lazy(&self.any_text(least, most))));
        }
        let [open, close] = [self.open, self.close].map(literal);
        let mut text = lark.lexeme(&format!(
            "{} & {} & ~(ANY {close} ANY)",
            conditions.join(" & "),
            characters(least, most)
        ));
        if self.padded {
            text = format!(r#"("\n" {text} "\n" | "\n"? ({text} & /[^\n]*/) "\n"?)"#);
        }
        Ok(Some(lark.lexeme(&format!("{open} {text} {close}"))))
    }

    /// For a lazy lexeme. Each exclusion is decided within a few characters, and then costs nothing.
    fn any_text(&self, least: u64, most: Option<u64>) -> String {
        let [open, close] = [self.open, self.close].map(literal);
        let pad = if self.padded { r#""\n"?"# } else { "" };
        let whole = |text: String| format!("{open} {pad} {text} {pad} {close}");
        let mut terminals = format!("({})", whole(characters(0, most)));
        if let Some(too_few) = least.checked_sub(1) {
            terminals += &format!(" & ~({} ANY)", whole(characters(0, Some(too_few))));
        }
        if self.no_brackets {
            terminals += &format!(r" & ~({open} /\s*[\[{{]/ ANY)");
        }
        terminals
    }
}

fn characters(least: u64, most: Option<u64>) -> String {
    let most = most.map(|most| most.to_string()).unwrap_or_default();
    format!("/(?s:.{{{least},{most}}})/")
}

/// The normal form keeps a second pattern or format in `allOf`.
fn with_all_of(branch: &Value) -> impl Iterator<Item = &Value> {
    let more = branch["allOf"].as_array().into_iter().flatten();
    more.chain([branch])
}

/// The terminals for a branch's patterns and formats.
fn patterns(normal: &Normal, branch: &Value) -> Result<Vec<String>> {
    let mut patterns = Vec::new();
    for schema in with_all_of(branch) {
        patterns.extend(schema["pattern"].as_str().and_then(search));
        if let Some(name) = schema["format"].as_str() {
            match format(name) {
                Some(pattern) => patterns.push(format!("/{pattern}/")),
                None => normal.pass_over(&format!("the format {name:.100}"))?,
            }
        }
    }
    Ok(patterns)
}

/// A pattern is searched for, so any text may stand at an end that has no anchor.
fn search(pattern: &str) -> Option<String> {
    let free = |anchored| if anchored { "" } else { "ANY" };
    let before = free(pattern.replace("[^", "").contains('^'));
    let after = free(pattern.replace(r"\$", "").contains('$'));
    let regex = regex_to_lark(pattern, "dw");
    (!pattern.is_empty()).then(|| format!("({before} /{regex}/ {after})"))
}

/// Each allows the usual spellings, and none that is invalid but for February 29.
fn format(name: &str) -> Option<String> {
    let day = "(0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31";
    let date = format!("[0-9]{{4}}-({day})");
    let clock = "([01][0-9]|2[0-3]):[0-5][0-9]";
    let time = format!(r"{clock}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{clock})");
    let label = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?";
    let host = format!(r"{label}(\.{label})*");
    let byte = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])";
    let in_uri = r"([A-Za-z0-9._~:\/?@!$&'()*+,;=-]|%[0-9A-Fa-f]{2})*";
    Some(match name {
        "date" => date,
        "time" => time,
        "date-time" => format!("{date}T{time}"),
        "hostname" => host,
        "email" => format!(r"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@{host}"),
        "ipv4" => format!(r"({byte}\.){{3}}{byte}"),
        "uuid" => "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}".into(),
        "uri" => format!("[a-z][a-z0-9+.-]*:{in_uri}(#{in_uri})?"),
        _ => return None,
    })
}
