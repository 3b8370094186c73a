//! One table of a TOML file, read key by key with each value's place at hand.

use std::ops::Range;

use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use super::{
    Mistake,
    values::{Parsed, word},
};

#[derive(Clone)]
pub(super) struct Table<'a> {
    entries: &'a DeTable<'a>,
    /// `None` for the top of the file.
    header: Option<Range<usize>>,
}

impl<'a> Table<'a> {
    pub(super) fn top(entries: &'a DeTable<'a>) -> Self {
        Self {
            entries,
            header: None,
        }
    }

    /// Where `key`'s value stands, or else the table.
    pub(super) fn span(&self, key: &str) -> Option<Range<usize>> {
        self.entries
            .get(key)
            .map(Spanned::span)
            .or(self.header.clone())
    }

    /// The first key that is not `known`, and its place.
    pub(super) fn stranger(&self, known: &[&str]) -> Option<(&'a str, Range<usize>)> {
        let keys = self
            .entries
            .keys()
            .map(|key| (&**key.get_ref(), key.span()));
        keys.filter(|(key, _)| !known.contains(key))
            .min_by_key(|(_, span)| span.start)
    }

    /// A number means the same with quotes or without.
    pub(super) fn get<T>(
        &self,
        key: &str,
        parse: impl FnOnce(&str) -> Parsed<T>,
    ) -> Result<Option<T>, Mistake> {
        let value = self.entries.get(key);
        value.map(|value| scalar(key, value, parse)).transpose()
    }

    /// `true` or `false`, with quotes or without.
    pub(super) fn flag(&self, key: &str) -> Result<Option<bool>, Mistake> {
        match self.entries.get(key).map(Spanned::get_ref) {
            Some(DeValue::Boolean(flag)) => Ok(Some(*flag)),
            _ => self.get(key, |text| Ok(word(&["true", "false"])(text)? == "true")),
        }
    }

    /// An array, or one text with commas between its values.
    pub(super) fn list<T>(
        &self,
        key: &str,
        parse: impl Fn(&str) -> Parsed<T>,
    ) -> Result<Option<Vec<T>>, Mistake> {
        match self.entries.get(key).map(Spanned::get_ref) {
            Some(DeValue::Array(all)) => {
                let values = all.iter().map(|value| scalar(key, value, &parse));
                values.collect::<Result<_, _>>().map(Some)
            }
            _ => self.get(key, |text| {
                text.split(',').map(|it| parse(it.trim())).collect()
            }),
        }
    }

    pub(super) fn is_array(&self, key: &str) -> bool {
        matches!(
            self.entries.get(key).map(Spanned::get_ref),
            Some(DeValue::Array(_))
        )
    }

    pub(super) fn require<T>(
        &self,
        key: &str,
        example: &str,
        parse: impl FnOnce(&str) -> Parsed<T>,
    ) -> Result<T, Mistake> {
        self.get(key, parse)?.ok_or_else(|| {
            Mistake::new(self.span(key), format!("`{key}` is missing"))
                .help(format!("add a line such as {key} = \"{example}\""))
        })
    }

    /// The table `[key]`.
    pub(super) fn table(&self, key: &str) -> Result<Option<Self>, Mistake> {
        self.entries
            .get(key)
            .map(|value| Self::of(value, &format!("[{key}]")))
            .transpose()
    }

    /// The tables `[[key]]`.
    pub(super) fn tables(&self, key: &str) -> Result<Vec<Self>, Mistake> {
        let header = format!("[[{key}]]");
        match self
            .entries
            .get(key)
            .map(|value| (value.get_ref(), value.span()))
        {
            None => Ok(Vec::new()),
            Some((DeValue::Array(all), _)) => {
                all.iter().map(|one| Self::of(one, &header)).collect()
            }
            Some((_, span)) => Err(Mistake::new(span, format!("`{key}` is a list of tables"))
                .help(format!("begin each with the line {header}"))),
        }
    }

    fn of(value: &'a Spanned<DeValue<'a>>, header: &str) -> Result<Self, Mistake> {
        match value.get_ref() {
            DeValue::Table(entries) => Ok(Self {
                entries,
                header: Some(value.span()),
            }),
            _ => Err(Mistake::new(value.span(), "a table belongs here")
                .help(format!("begin it with the line {header}"))),
        }
    }
}

fn scalar<T>(
    key: &str,
    value: &Spanned<DeValue>,
    parse: impl FnOnce(&str) -> Parsed<T>,
) -> Result<T, Mistake> {
    let parsed = match value.get_ref() {
        DeValue::String(text) => parse(text.trim()),
        DeValue::Integer(number) => parse(&number.to_string()),
        DeValue::Float(number) => parse(number.as_str()),
        other => Err(format!(
            "`{key}` takes one text or number, not this {}",
            other.type_str()
        )),
    };
    parsed.map_err(|problem| Mistake::new(value.span(), problem))
}
