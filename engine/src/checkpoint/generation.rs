//! How a model's makers say that it should be sampled.

use std::ops::RangeInclusive;

use super::{Name, Settings};
use crate::Sampling;

/// The sampling settings that a checkpoint recommends, in `generation_config.json` or under GGUF's
/// `general.sampling`. Each means what it means in `Sampling`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct SamplingDefaults {
    /// It is 0 where the checkpoint switches sampling off.
    pub temperature: Option<f32>,
    /// How many of the likeliest tokens to keep.
    pub top_k: Option<usize>,
    /// The probability that the kept tokens add up to.
    pub top_p: Option<f32>,
    /// How likely a kept token is at least, as a fraction of the likeliest.
    pub min_p: Option<f32>,
    /// The penalty on tokens that have occurred.
    pub repetition_penalty: Option<f32>,
}

impl SamplingDefaults {
    /// `fallback`, with what the checkpoint recommends in its place.
    pub fn or(self, fallback: Sampling) -> Sampling {
        Sampling {
            temperature: self.temperature.unwrap_or(fallback.temperature),
            top_k: self.top_k.unwrap_or(fallback.top_k),
            top_p: self.top_p.unwrap_or(fallback.top_p),
            min_p: self.min_p.unwrap_or(fallback.min_p),
            repetition_penalty: self
                .repetition_penalty
                .unwrap_or(fallback.repetition_penalty),
            ..fallback
        }
    }

    /// A value that is out of range is left out: it is only advice, and would fail every request.
    pub(super) fn read(settings: &Settings) -> Self {
        let number = |name: Name, range: RangeInclusive<f32>| {
            let value = settings.get::<f32>(name).ok().flatten();
            value.filter(|value| range.contains(value))
        };
        let temperature = match settings.get(["do_sample", ""]) {
            Ok(Some(false)) => Some(0.0),
            _ => number(["temperature", "general.sampling.temp"], 0.0..=f32::MAX),
        };
        let top_k = number(["top_k", "general.sampling.top_k"], 0.0..=f32::MAX);
        let penalty = ["repetition_penalty", "general.sampling.penalty_repeat"];
        Self {
            temperature,
            top_k: top_k.map(|tokens| tokens as usize),
            top_p: number(["top_p", "general.sampling.top_p"], 0.0..=1.0),
            min_p: number(["min_p", "general.sampling.min_p"], 0.0..=1.0),
            repetition_penalty: number(penalty, 0.01..=100.0),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::checkpoint::Container;

    fn read(container: Container, values: Value) -> SamplingDefaults {
        let values = serde_json::from_value(values).unwrap();
        SamplingDefaults::read(&Settings::new("model".as_ref(), container, values))
    }

    #[test]
    fn both_containers_give_sampling_defaults_and_bad_ones_are_left_out() {
        let folder = json!({"temperature": 0.5, "top_k": 20, "top_p": 7, "min_p": "low"});
        let gguf = json!({"general.sampling.temp": 0.5, "general.sampling.top_k": 20});
        let expected = SamplingDefaults {
            temperature: Some(0.5),
            top_k: Some(20),
            ..SamplingDefaults::default()
        };
        assert_eq!(read(Container::Safetensors, folder), expected);
        assert_eq!(read(Container::Gguf, gguf), expected);
        let greedy = json!({"do_sample": false, "temperature": 0.5});
        assert_eq!(read(Container::Safetensors, greedy).temperature, Some(0.0));
    }
}
