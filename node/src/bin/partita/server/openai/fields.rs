//! A request's parameters, taken one by one so that none is silently passed over.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::{ApiError, Result};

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
    "prompt_cache_retention",
    "cache_prompt",
    "keep_alive",
    "return_progress",
    "timings_per_token",
];

pub(super) struct Fields(Map<String, Value>);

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

    pub(super) fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let value = self.0.remove(name).map(serde_json::from_value);
        value
            .transpose()
            .map_err(|problem| ApiError::invalid(name, problem))
    }

    pub(super) fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.take(name)?
            .ok_or_else(|| ApiError::invalid(name, "this parameter is required"))
    }

    pub(super) fn count(&mut self, name: &str, least: usize, most: usize) -> Result<Option<usize>> {
        match self.take(name)? {
            Some(count) if count < least => {
                Err(ApiError::invalid(name, format!("must be at least {least}")))
            }
            Some(count) if count > most => {
                Err(ApiError::invalid(name, format!("must be at most {most}")))
            }
            count => Ok(count),
        }
    }

    /// Refuses whatever has not been taken and might change the answer.
    pub(super) fn finish(self) -> Result<()> {
        let matters = |(name, value): &(&String, &Value)| {
            !HARMLESS.contains(&name.as_str()) && !is_switched_off(name, value)
        };
        match self.0.iter().find(matters) {
            Some((name, _)) => Err(ApiError::unsupported(
                name,
                "this parameter is not supported",
            )),
            None => Ok(()),
        }
    }
}

/// Front ends send many settings whether or not their user has touched them.
fn is_switched_off(name: &str, value: &Value) -> bool {
    match name {
        "best_of" | "typical_p" | "tfs_z" | "length_penalty" => value.as_f64() == Some(1.0),
        "mirostat" | "top_a" | "min_tokens" | "dry_multiplier" | "xtc_probability"
        | "dynatemp_range" => value.as_f64() == Some(0.0),
        "suffix" | "grammar" => value == "",
        "verbosity" => value == "medium",
        "modalities" => value.as_array().is_some_and(|kinds| *kinds == ["text"]),
        _ => false,
    }
}
