//! The keys and values of a GGUF file.

use std::{collections::BTreeMap, path::Path};

use serde_json::{Map, Value};

use super::Cursor;
use crate::{
    checkpoint::{Container, Settings, file::DataFile},
    error::Result,
};

/// Ten times the longest published list of merges.
const MAX_LIST: u64 = 1 << 23;
/// A setting that is a list has an entry for each layer.
const MAX_SETTING_LIST: usize = 4096;

const BOOLEAN: u32 = 7;
const STRING: u32 = 8;
const LIST: u32 = 9;
/// The types of control tokens and of user-defined ones.
const ADDED_TOKENS: [i64; 2] = [3, 4];
/// A file has room for three end tokens and seldom uses it, so the rest are known by name.
const END_TOKENS: &[&str] = &[
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|return|>",
    "<|call|>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "<｜end▁of▁sentence｜>",
    "[EOS]",
    "[EOT]",
    "[e~[",
];

/// A GGUF file's metadata. A getter gives `None` for a key that is absent or of another type.
pub(crate) struct Metadata(BTreeMap<String, Entry>);

struct Entry {
    is_list: bool,
    items: Items,
}

enum Items {
    Strings(Vec<String>),
    /// As they lie in the file, so that they take no more memory than there.
    Numbers {
        kind: u32,
        size: usize,
        bytes: Vec<u8>,
    },
}

impl Metadata {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        Self::parse(&mut Cursor::open(&DataFile::open(path)?)?.0)
    }

    pub(super) fn parse(cursor: &mut Cursor) -> Result<Self> {
        let mut entries = BTreeMap::new();
        for _ in 0..cursor.entries("its metadata")? {
            let key = cursor.string()?;
            let what = format!("the value of {:.100}", key.escape_debug().to_string());
            if entries.insert(key, Entry::parse(cursor, &what)?).is_some() {
                return Err(cursor.file.fault(format!("the header has {what} twice")));
            }
        }
        Ok(Self(entries))
    }

    pub(crate) fn string(&self, key: &str) -> Option<&str> {
        self.entry(key, false)?
            .strings()?
            .first()
            .map(String::as_str)
    }

    pub(crate) fn integer(&self, key: &str) -> Option<i64> {
        self.entry(key, false)?.numbers()?.next()?.as_i64()
    }

    pub(crate) fn boolean(&self, key: &str) -> Option<bool> {
        self.entry(key, false)?.numbers()?.next()?.as_bool()
    }

    pub(crate) fn strings(&self, key: &str) -> Option<&[String]> {
        self.entry(key, true)?.strings()
    }

    pub(crate) fn integers(&self, key: &str) -> Option<Vec<i64>> {
        self.entry(key, true)?
            .numbers()?
            .map(|number| number.as_i64())
            .collect()
    }

    pub(crate) fn floats(&self, key: &str) -> Option<Vec<f32>> {
        let float = |number: Value| match number.as_str() {
            Some(not_finite) => not_finite.parse().ok(),
            None => number.as_f64().map(|number| number as f32),
        };
        self.entry(key, true)?.numbers()?.map(float).collect()
    }

    /// The model's settings, without the name of its architecture that most keys start with.
    pub(in crate::checkpoint) fn settings(&self, path: &Path) -> Settings {
        let prefix = format!(
            "{}.",
            self.string("general.architecture").unwrap_or_default()
        );
        let entries = self
            .0
            .iter()
            .filter(|(key, _)| !key.starts_with("tokenizer."));
        let values = entries.map(|(key, entry)| {
            (
                key.strip_prefix(&prefix).unwrap_or(key).into(),
                entry.to_json(),
            )
        });
        Settings::new(path, Container::Gguf, values.collect::<Map<_, _>>())
    }

    pub(in crate::checkpoint) fn stop_tokens(&self) -> Vec<u32> {
        let id = |kind| self.integer(&format!("tokenizer.ggml.{kind}_token_id"));
        let tokens = self.strings("tokenizer.ggml.tokens").unwrap_or_default();
        let kinds = self
            .integers("tokenizer.ggml.token_type")
            .unwrap_or_default();
        let named = (0..)
            .zip(tokens.iter().zip(kinds))
            .filter_map(|(id, (token, kind))| {
                (ADDED_TOKENS.contains(&kind) && END_TOKENS.contains(&token.as_str())).then_some(id)
            });
        let ids = ["eos", "eot", "eom"]
            .into_iter()
            .filter_map(id)
            .chain(named);
        ids.filter_map(|id| id.try_into().ok()).collect()
    }

    fn entry(&self, key: &str, is_list: bool) -> Option<&Entry> {
        self.0.get(key).filter(|entry| entry.is_list == is_list)
    }
}

impl Entry {
    fn parse(cursor: &mut Cursor, what: &str) -> Result<Self> {
        let outer = cursor.u32()?;
        let is_list = outer == LIST;
        let kind = if is_list { cursor.u32()? } else { outer };
        let size = match kind {
            0 | 1 | BOOLEAN => 1,
            2 | 3 => 2,
            4..=6 => 4,
            STRING | 10..=12 => 8,
            _ => {
                return Err(cursor
                    .file
                    .fault(format!("{what} has the unknown type {kind}")));
            }
        };
        let count = if is_list {
            cursor.count(size as u64, MAX_LIST, what)?
        } else {
            1
        };
        let items = match kind {
            STRING => Items::Strings((0..count).map(|_| cursor.string()).collect::<Result<_>>()?),
            _ => Items::Numbers {
                kind,
                size,
                bytes: cursor.bytes(count * size)?,
            },
        };
        Ok(Self { is_list, items })
    }

    fn strings(&self) -> Option<&[String]> {
        if let Items::Strings(strings) = &self.items {
            Some(strings)
        } else {
            None
        }
    }

    /// Floats that are not finite come as strings, since JSON has no others for them.
    fn numbers(&self) -> Option<impl Iterator<Item = Value>> {
        let Items::Numbers { kind, size, bytes } = &self.items else {
            return None;
        };
        let float = |x: f64| {
            if x.is_finite() {
                x.into()
            } else {
                x.to_string().into()
            }
        };
        Some(bytes.chunks(*size).map(move |bytes| {
            let bits = bytes
                .iter()
                .rev()
                .fold(0, |bits, byte| bits << 8 | u64::from(*byte));
            let unused = 64 - 8 * size;
            match *kind {
                1 | 3 | 5 | 11 => ((bits << unused) as i64 >> unused).into(),
                6 => float(f32::from_bits(bits as u32).into()),
                12 => float(f64::from_bits(bits)),
                BOOLEAN => (bits != 0).into(),
                _ => bits.into(),
            }
        }))
    }

    fn to_json(&self) -> Value {
        let strings = self
            .strings()
            .into_iter()
            .flatten()
            .map(|text| text.as_str().into());
        let mut items = strings
            .chain(self.numbers().into_iter().flatten())
            .take(MAX_SETTING_LIST);
        if self.is_list {
            items.collect()
        } else {
            items.next().unwrap_or_default()
        }
    }
}
