//! A model's settings, from `config.json` or GGUF's metadata, with messages that name the key.

use std::{
    collections::BTreeMap,
    fmt::Display,
    ops::RangeInclusive,
    path::{Path, PathBuf},
};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::{Container, Name, faulty};
use crate::error::{Error, Result};

/// The longest axis of a tensor: four times the largest published vocabulary.
const MAX_SIZE: usize = 1 << 20;

/// Keys and values. A null counts as absent.
pub(crate) struct Settings {
    path: PathBuf,
    pub container: Container,
    /// What the file has before each key, for messages.
    prefix: String,
    values: Map<String, Value>,
    /// The file's own spelling of keys that it spells otherwise, for messages.
    spellings: BTreeMap<String, String>,
}

impl Settings {
    pub(super) fn new(path: &Path, container: Container, values: Map<String, Value>) -> Self {
        Self {
            path: path.into(),
            container,
            prefix: String::new(),
            values,
            spellings: BTreeMap::new(),
        }
    }

    /// Fills absent keys from the members of a JSON object, one list for each container.
    pub(crate) fn add_defaults(&mut self, members: [&str; 2]) {
        let object = format!("{{{}}}", self.container.pick(members));
        let defaults: Map<_, _> = serde_json::from_str(&object).expect("defaults are JSON");
        for (key, value) in defaults {
            // For a number, a null can mean something else than its absence.
            if self
                .values
                .get(&key)
                .is_none_or(|given| given.is_null() && value.is_object())
            {
                self.values.insert(key, value);
            }
        }
    }

    /// Lets `other`, where it is given, stand for `key`.
    pub(crate) fn alias(&mut self, other: &str, key: &str) {
        if let Some(value) = self.values.get(other).filter(|value| !value.is_null()) {
            self.values.insert(key.into(), value.clone());
            self.spellings.insert(key.into(), other.into());
        }
    }

    /// Lets the members of the object at `key` stand for the keys around it.
    pub(crate) fn lift(&mut self, key: &str) {
        let Some(Value::Object(members)) = self.values.get(key).cloned() else {
            return;
        };
        for (member, value) in members {
            if !value.is_null() || !self.values.contains_key(&member) {
                self.spellings
                    .insert(member.clone(), format!("{key}.{member}"));
                self.values.insert(member, value);
            }
        }
    }

    pub(crate) fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.values.insert(key.into(), value.into());
    }

    /// The settings inside an object of `config.json`, or under a prefix of GGUF's keys.
    pub(crate) fn section(&self, name: Name) -> Result<Self> {
        let prefix = format!("{}.", self.container.pick(name));
        let values = match self.container {
            Container::Safetensors => self.get(name)?.unwrap_or_default(),
            Container::Gguf => (self.values.iter())
                .filter_map(|(key, value)| Some((key.strip_prefix(&prefix)?.into(), value.clone())))
                .collect(),
        };
        let prefix = self.prefix.clone() + &prefix;
        Ok(Self {
            prefix,
            ..Self::new(&self.path, self.container, values)
        })
    }

    pub(crate) fn is_gguf(&self) -> bool {
        self.container == Container::Gguf
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    pub(crate) fn has(&self, name: Name) -> bool {
        self.value(name).is_some()
    }

    fn value(&self, name: Name) -> Option<&Value> {
        let key = Some(self.container.pick(name)).filter(|key| !key.is_empty())?;
        self.values.get(key).filter(|value| !value.is_null())
    }

    pub(crate) fn get<T: DeserializeOwned>(&self, name: Name) -> Result<Option<T>> {
        let value = self.value(name).map(T::deserialize).transpose();
        value.map_err(|error| self.invalid(name, format!("that is the wrong type ({error})")))
    }

    pub(crate) fn require<T: DeserializeOwned>(&self, name: Name) -> Result<T> {
        self.get(name)?
            .ok_or_else(|| self.invalid(name, "it is needed"))
    }

    /// A list, which may be absent or written as its only member.
    pub(crate) fn one_or_many<T: DeserializeOwned>(&self, name: Name) -> Result<Vec<T>> {
        match self.value(name) {
            Some(Value::Array(_)) => self.require(name),
            _ => Ok(self.get(name)?.into_iter().collect()),
        }
    }

    /// A switch that is off unless it is given.
    pub(crate) fn flag(&self, name: Name) -> Result<bool> {
        Ok(self.get(name)?.unwrap_or(false))
    }

    pub(crate) fn within(&self, name: Name, range: RangeInclusive<usize>) -> Result<usize> {
        let value = self
            .value(name)
            .and_then(Value::as_u64)
            .and_then(|x| x.try_into().ok());
        value.filter(|value| range.contains(value)).ok_or_else(|| {
            let (low, high) = range.into_inner();
            self.invalid(
                name,
                format!("it must be a whole number from {low} to {high}"),
            )
        })
    }

    /// The length of an axis.
    pub(crate) fn size(&self, name: Name) -> Result<usize> {
        self.within(name, 1..=MAX_SIZE)
    }

    pub(crate) fn size_or(&self, name: Name, default: usize) -> Result<usize> {
        if self.has(name) {
            self.size(name)
        } else {
            Ok(default)
        }
    }

    /// A number above zero that an f32 can hold.
    pub(crate) fn positive(&self, name: Name) -> Result<f64> {
        let value = self.value(name).and_then(Value::as_f64);
        let value = value.filter(|value| *value > 0.0 && (*value as f32).is_normal());
        value.ok_or_else(|| self.invalid(name, "it must be a finite number above zero"))
    }

    pub(crate) fn positive_or(&self, name: Name, default: f64) -> Result<f64> {
        if self.has(name) {
            self.positive(name)
        } else {
            Ok(default)
        }
    }

    /// Refuses a setting unless it is absent or has the value that changes nothing.
    pub(crate) fn expect_neutral(&self, name: Name, neutral: impl Into<Value>) -> Result<()> {
        let neutral = neutral.into();
        let is_neutral = |value: &Value| match neutral.as_f64() {
            Some(number) => value.as_f64() == Some(number),
            None => *value == neutral,
        };
        if self.value(name).is_none_or(is_neutral) {
            return Ok(());
        }
        match neutral {
            Value::Null => Err(self.unsupported(name, "models without it")),
            _ => Err(self.unsupported(name, neutral)),
        }
    }

    /// The error for a value that cannot be right.
    pub(crate) fn invalid(&self, name: Name, objection: impl Display) -> Error {
        faulty(
            &self.path,
            format!("{}, but {objection}", self.describe(name)),
        )
    }

    /// The error for a value that asks for something that is not implemented.
    pub(crate) fn unsupported(&self, name: Name, supported: impl Display) -> Error {
        let (path, setting) = (self.path.display(), self.describe(name));
        Error::Unsupported(format!(
            "{path}: {setting}, but Partita supports only {supported}"
        ))
    }

    fn describe(&self, name: Name) -> String {
        let value = self.value(name).map_or("missing".into(), Value::to_string);
        let key = self.container.pick(name);
        let key = self.spellings.get(key).map_or(key, String::as_str);
        format!("{}{key} is {value:.100}", self.prefix)
    }
}
