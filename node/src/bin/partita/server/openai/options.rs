//! The parameters that chats and raw prompts share.

use std::collections::BTreeMap;

use partita::{Request, Sampling};
use serde::Deserialize;

use super::{ApiError, Result, fields::Fields};

/// Answers to one request, over all its prompts.
pub(super) const MAX_CHOICES: usize = 128;
pub(super) const MAX_ALTERNATIVES: usize = 20;

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Stop {
    One(String),
    Many(Vec<String>),
}

#[derive(Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

pub(super) struct Options {
    pub choices: usize,
    pub stream: bool,
    pub stream_usage: bool,
    pub max_tokens: Option<usize>,
    pub logprobs: Option<usize>,
    pub ignore_eos: bool,
    sampling: Sampling,
    stop: Vec<String>,
}

impl Options {
    pub(super) fn take(fields: &mut Fields, logprobs: Option<usize>) -> Result<Self> {
        let old_max_tokens = fields.count("max_tokens", 1, usize::MAX)?;
        let stream_options = fields.take::<StreamOptions>("stream_options")?;
        Ok(Self {
            choices: fields.count("n", 1, MAX_CHOICES)?.unwrap_or(1),
            stream: fields.take("stream")?.unwrap_or(false),
            stream_usage: stream_options.and_then(|options| options.include_usage) == Some(true),
            max_tokens: fields
                .count("max_completion_tokens", 1, usize::MAX)?
                .or(old_max_tokens),
            logprobs,
            ignore_eos: fields.take("ignore_eos")?.unwrap_or(false),
            sampling: sampling(fields)?,
            stop: match fields.take("stop")? {
                Some(Stop::One(stop)) => vec![stop],
                Some(Stop::Many(stops)) => stops,
                None => Vec::new(),
            },
        })
    }

    /// The request for one of the choices, each of which has a seed of its own.
    pub(super) fn request(&self, prompt: Vec<u32>, choice: usize) -> Request {
        let mut request = Request::new(prompt).sampling(self.sampling.clone());
        request.sampling.seed = self.sampling.seed.wrapping_add(choice as u64);
        request.max_tokens = self.max_tokens;
        request.stop.clone_from(&self.stop);
        request.logprobs = self.logprobs;
        request.ignore_stop_tokens = self.ignore_eos;
        request
    }
}

fn sampling(fields: &mut Fields) -> Result<Sampling> {
    let mut sampling = Sampling::default();
    for (name, setting) in [
        ("temperature", &mut sampling.temperature),
        ("top_p", &mut sampling.top_p),
        ("min_p", &mut sampling.min_p),
        ("frequency_penalty", &mut sampling.frequency_penalty),
        ("presence_penalty", &mut sampling.presence_penalty),
    ] {
        *setting = fields.take(name)?.unwrap_or(*setting);
    }
    let repetition = fields
        .take("repetition_penalty")?
        .or(fields.take("repeat_penalty")?);
    sampling.repetition_penalty = repetition.unwrap_or(1.0);
    // Other servers take -1 for "off".
    sampling.top_k = fields
        .take::<i64>("top_k")?
        .map_or(0, |k| k.try_into().unwrap_or(0));
    sampling.seed = fields
        .take::<i128>("seed")?
        .map_or_else(rand::random, |seed| seed as u64);
    let biases = fields
        .take::<BTreeMap<u32, f32>>("logit_bias")?
        .unwrap_or_default();
    if biases.values().any(|bias| bias.abs() > 100.0) {
        return Err(ApiError::invalid(
            "logit_bias",
            "a bias must be from -100 to 100",
        ));
    }
    sampling.logit_bias = biases.into_iter().collect();
    Ok(sampling)
}
