//! The spellings that the parser takes for a key, a string or a keyword.

use serde_json::Value;

use super::{
    lark::{Lark, any_of, literal},
    values::{Name, types},
};
use crate::styles::formats::GEMMA_QUOTE;

/// A key with no quotes. The parser would trim any white space at its ends.
const BARE_KEY: &str = r#"/[^\s"'<,:\[\]{}]([^<,:\[\]{}]{0,126}[^\s<,:\[\]{}])?/"#;

/// One character, where a pair of surrogates is one.
const UNICODE_ESCAPE: &str = concat!(
    r"\\u([0-9a-ce-fA-CE-F][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2}",
    r"|[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})"
);

/// Each allows all that the one before does.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Notation {
    Json,
    /// With single quotes, `True`, `False` and `None`, and keys that need no quotes.
    Python,
    /// With strings between two [`GEMMA_QUOTE`]s, which are never escaped.
    Gemma,
}

impl Notation {
    fn quotes(self) -> &'static [char] {
        match self {
            Self::Json => &['"'],
            Self::Python | Self::Gemma => &['"', '\''],
        }
    }

    /// The terminals for this one string.
    pub(super) fn string(self, text: &str) -> String {
        let json = Value::from(text).to_string();
        let mut spellings = vec![literal(&json)];
        if self != Self::Json {
            let inner = json[1..json.len() - 1].replace("\\\"", "\"");
            spellings.push(literal(&format!("'{}'", inner.replace('\'', "\\'"))));
        }
        if self == Self::Gemma && !text.contains(GEMMA_QUOTE) {
            spellings.push(literal(&format!("{GEMMA_QUOTE}{text}{GEMMA_QUOTE}")));
        }
        any_of(spellings).unwrap_or_default()
    }

    /// The terminals for any string with escapes, of `count` characters, such as `{0,5}`.
    pub(super) fn any_string(self, count: &str) -> String {
        let each = self.quotes().iter().map(|quote| {
            let plain = format!(r"[^{quote}\\\x00-\x1F]");
            let mut character = format!(r#"{plain}|\\["\\\/bfnrt]|{UNICODE_ESCAPE}"#);
            if self != Self::Json {
                character += r"|[\n\r\t]|\\'|\\x[0-9a-fA-F]{2}";
            }
            format!("/{quote}({character}){count}{quote}/")
        });
        any_of(each).unwrap_or_default()
    }

    /// The terminals for a key and its colon.
    pub(super) fn key(self, lark: &mut Lark, name: Name) -> String {
        let key = match name {
            Name::Listed(name) => self.listed_key(name),
            Name::Other([]) => self.other_key(lark, self.any_string("*")),
            Name::Other(listed) => {
                // An escape could spell a listed name in another way.
                let plain = |quote| format!(r"/{quote}[^{quote}\\\x00-\x1F]*{quote}/");
                let quoted = any_of(self.quotes().iter().map(plain)).unwrap_or_default();
                let listed = any_of(listed.iter().map(|name| self.listed_key(name)));
                let listed = listed.unwrap_or_default();
                format!("({} & ~{listed})", self.other_key(lark, quoted))
            }
        };
        format!(r#"{key} GAP? ":" GAP?"#)
    }

    fn listed_key(self, name: &str) -> String {
        let needs_quotes = name.is_empty()
            || name.trim() != name
            || name.starts_with(['"', '\''])
            || name.contains(['<', ',', ':', '[', ']', '{', '}']);
        match self == Self::Json || needs_quotes {
            true => self.string(name),
            false => format!("({} | {})", self.string(name), literal(name)),
        }
    }

    fn other_key(self, lark: &mut Lark, quoted: String) -> String {
        let mut spellings = vec![quoted];
        spellings.extend((self != Self::Json).then(|| BARE_KEY.into()));
        let quote = literal(GEMMA_QUOTE);
        spellings.extend((self == Self::Gemma).then(|| format!("{quote} /[^<]*/ {quote}")));
        lark.lexeme(&spellings.join(" | "))
    }

    /// The terminals for a branch's booleans and null.
    pub(super) fn keywords(self, branch: &Value) -> Option<String> {
        let listed = branch["enum"].as_array();
        let all = [
            (Value::Null, "null"),
            (true.into(), "boolean"),
            (false.into(), "boolean"),
        ];
        let allowed = all.into_iter().filter(|(value, name)| {
            types(branch).contains(name) && listed.is_none_or(|listed| listed.contains(value))
        });
        any_of(allowed.map(|(value, _)| self.keyword(&value)))
    }

    pub(super) fn keyword(self, value: &Value) -> String {
        let python = match value.as_bool() {
            Some(true) => "True",
            Some(false) => "False",
            None => "None",
        };
        match self {
            Self::Json => format!(r#""{value}""#),
            Self::Python | Self::Gemma => format!(r#"("{value}" | "{python}")"#),
        }
    }
}
