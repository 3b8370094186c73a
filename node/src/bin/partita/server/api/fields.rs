//! A request's parameters, taken one by one so that none is silently passed over.

use std::{
    collections::HashSet,
    ops::RangeInclusive,
    sync::{Mutex, PoisonError},
};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::server::error::{ApiError, Result};

/// Parameters that cannot change an answer. There is one model, whatever a client calls it.
const HARMLESS: &[&str] = &[
    "model",
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "cache_control",
    "cache_prompt",
    "keep_alive",
    "return_progress",
    "stream_options",
    "timings_per_token",
];

/// So many unknown names are logged, each once, and cut to so many characters.
const MAX_LOGGED: usize = 256;
const MAX_LOGGED_CHARACTERS: usize = 64;

pub(super) struct Fields(Map<String, Value>);

/// The unknown parameters that have been logged.
#[derive(Default)]
pub(super) struct Ignored(Mutex<HashSet<String>>);

impl Fields {
    pub(super) fn new(body: Value) -> Result<Self> {
        let Value::Object(mut fields) = body else {
            return Err(ApiError::bad_request(
                "the request's body must be a JSON object",
            ));
        };
        fields.retain(|_, value| !value.is_null());
        Ok(Self(fields))
    }

    pub(super) fn peek(&self, name: &str) -> Option<&Value> {
        self.0.get(name)
    }

    /// As it was sent, or null.
    pub(super) fn take_json(&mut self, name: &str) -> Value {
        self.0.remove(name).unwrap_or_default()
    }

    pub(super) fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let value = self.0.remove(name).map(whole_as_integer);
        let value = value.map(serde_json::from_value).transpose();
        value.map_err(|problem| ApiError::invalid(name, problem))
    }

    pub(super) fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.take(name)?
            .ok_or_else(|| ApiError::invalid(name, "this parameter is required"))
    }

    /// False if it is absent.
    pub(super) fn flag(&mut self, name: &str) -> Result<bool> {
        Ok(self.take(name)?.unwrap_or(false))
    }

    pub(super) fn count(
        &mut self,
        name: &str,
        range: RangeInclusive<usize>,
    ) -> Result<Option<usize>> {
        let problem = match self.take::<usize>(name)? {
            Some(count) if count < *range.start() => format!("must be at least {}", range.start()),
            Some(count) if count > *range.end() => format!("must be at most {}", range.end()),
            count => return Ok(count),
        };
        Err(ApiError::invalid(name, problem))
    }

    /// Reads each entry of a list, and names the one that is at fault.
    pub(super) fn each(
        &mut self,
        name: &str,
        read: impl FnMut(Value) -> Result<(), String>,
    ) -> Result<()> {
        match self.take_json(name) {
            Value::Null => Ok(()),
            Value::Array(entries) => each(name, entries, read),
            _ => Err(ApiError::invalid(name, "must be a list")),
        }
    }

    /// Refuses what has not been taken and is known to change the answer. Clients add parameters
    /// all the time, so any other is only logged.
    pub(super) fn finish(self, ignored: &Ignored) -> Result<()> {
        for (name, value) in &self.0 {
            match changes_the_answer(name, value) {
                Some(true) => {
                    let problem = "this parameter is not supported";
                    return Err(ApiError::unsupported(name, problem));
                }
                None if !HARMLESS.contains(&name.as_str()) => ignored.log(name),
                _ => {}
            }
        }
        Ok(())
    }
}

pub(super) fn each(
    name: &str,
    entries: Vec<Value>,
    mut read: impl FnMut(Value) -> Result<(), String>,
) -> Result<()> {
    entries
        .into_iter()
        .enumerate()
        .try_for_each(|(index, entry)| {
            read(entry).map_err(|problem| ApiError::invalid(&format!("{name}[{index}]"), problem))
        })
}

/// A field of `object` that has to be a string.
pub(super) fn string<'a>(object: &'a Value, field: &str) -> Result<&'a str, String> {
    (object[field].as_str()).ok_or_else(|| format!("\"{field}\" must be a string"))
}

impl Ignored {
    fn log(&self, name: &str) {
        let mut logged = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let name: String = name.chars().take(MAX_LOGGED_CHARACTERS).collect();
        if logged.len() < MAX_LOGGED && logged.insert(name.clone()) {
            tracing::warn!("ignoring the unknown parameter {name:?}");
        }
    }
}

/// Some clients write 4 as 4.0.
fn whole_as_integer(value: Value) -> Value {
    match value.as_f64() {
        Some(number) if value.is_f64() && number == (number as i64) as f64 => {
            (number as i64).into()
        }
        _ => value,
    }
}

/// `None` if the parameter is unknown. Front ends send many settings that their user has not
/// touched, so a value that switches one off changes nothing.
fn changes_the_answer(name: &str, value: &Value) -> Option<bool> {
    let number = value.as_f64();
    let is_empty = value == "" || value.as_array().is_some_and(Vec::is_empty);
    Some(match name {
        "n" | "best_of" | "typical_p" | "tfs_z" | "length_penalty" => number != Some(1.0),
        "mirostat"
        | "top_a"
        | "min_tokens"
        | "dry_multiplier"
        | "xtc_probability"
        | "dynatemp_range"
        | "no_repeat_ngram_size" => number != Some(0.0),
        "top_n_sigma" | "truncate_prompt_tokens" => number.is_none_or(|number| number > 0.0),
        "echo"
        | "background"
        | "use_beam_search"
        | "include_stop_str_in_output"
        | "continue_final_message" => value != false,
        "add_generation_prompt" | "skip_special_tokens" => value != true,
        "modalities" => value.as_array().is_none_or(|kinds| *kinds != ["text"]),
        "suffix" | "grammar" | "json_schema" | "guided_json" | "guided_regex" | "guided_choice"
        | "guided_grammar" | "structured_outputs" | "response_format" | "allowed_token_ids"
        | "bad_words" | "functions" | "tools" | "documents" | "audio" | "lora"
        | "chat_template" | "prompt_logprobs" | "conversation" | "prompt" | "messages"
        | "system" => !is_empty,
        _ => return None,
    })
}
