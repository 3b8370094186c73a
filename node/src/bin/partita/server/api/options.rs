//! The parameters that all APIs share, their own and those that other servers have made usual.

use std::collections::BTreeMap;

use partita::{Chat, ModelInfo, Sampling};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::fields::Fields;
use crate::server::{
    error::{ApiError, Result},
    generation::Options,
};
use crate::styles::EFFORTS;

pub(super) const MAX_ALTERNATIVES: usize = 20;
const MAX_STOP_TOKENS: usize = 1024;
const MAX_BIASES: usize = 16_384;

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Stop {
    One(String),
    Many(Vec<String>),
}

/// For one choice without log-probabilities. Where the request is silent, the model's own
/// sampling applies.
pub(super) fn take(fields: &mut Fields, model: &ModelInfo) -> Result<Options> {
    let stop_tokens: Vec<u32> = fields.take("stop_token_ids")?.unwrap_or_default();
    let is_known = |&id: &u32| (id as usize) < model.vocabulary;
    if stop_tokens.len() > MAX_STOP_TOKENS || !stop_tokens.iter().all(is_known) {
        let problem = format!(
            "takes up to {MAX_STOP_TOKENS} ids, each below {}",
            model.vocabulary
        );
        return Err(ApiError::invalid("stop_token_ids", problem));
    }
    Ok(Options {
        choices: 1,
        max_tokens: max_tokens(fields, 1)?,
        logprobs: None,
        ignore_eos: fields.flag("ignore_eos")?,
        sampling: sampling(fields, model.sampling.or(Sampling::default()))?,
        stop: match fields.take("stop")?.or(fields.take("stop_sequences")?) {
            Some(Stop::One(stop)) => vec![stop],
            Some(Stop::Many(stops)) => stops,
            None => Vec::new(),
        },
        stop_tokens,
    })
}

/// The limit under any of its names, of which a later one wins. -1 gives the highest there is.
pub(super) fn max_tokens(fields: &mut Fields, least: usize) -> Result<Option<usize>> {
    let mut limit = None;
    for name in [
        "n_predict",
        "max_tokens",
        "max_completion_tokens",
        "max_output_tokens",
    ] {
        limit = match fields.take::<i128>(name)? {
            None => limit,
            Some(-1) => Some(usize::MAX),
            Some(tokens) if tokens >= least as i128 => {
                Some(tokens.try_into().unwrap_or(usize::MAX))
            }
            Some(_) => {
                let problem = format!("must be at least {least}, or -1 for no limit");
                return Err(ApiError::invalid(name, problem));
            }
        };
    }
    Ok(limit)
}

fn sampling(fields: &mut Fields, mut sampling: Sampling) -> Result<Sampling> {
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
    sampling.repetition_penalty = repetition.unwrap_or(sampling.repetition_penalty);
    if let Some(top_k) = fields.take::<i64>("top_k")? {
        // Other servers take -1 for "off".
        sampling.top_k = top_k.try_into().unwrap_or(0);
    }
    let seed = fields.take::<i128>("seed")?;
    sampling.seed = seed.map_or_else(rand::random, |seed| seed as u64);
    let biases: BTreeMap<u32, f32> = fields.take("logit_bias")?.unwrap_or_default();
    if biases.len() > MAX_BIASES || biases.values().any(|bias| bias.abs() > 100.0) {
        let problem = format!("takes up to {MAX_BIASES} biases, each from -100 to 100");
        return Err(ApiError::invalid("logit_bias", problem));
    }
    sampling.logit_bias = biases.into_iter().collect();
    Ok(sampling)
}

/// Gives the chat's template what the request says of reasoning, in any API's words, and its own
/// variables.
pub(super) fn take_template_variables(fields: &mut Fields, chat: &mut Chat) -> Result<()> {
    let nested = fields.take_json("reasoning")["effort"].clone();
    set_effort(chat, "reasoning.effort", nested)?;
    set_effort(
        chat,
        "reasoning_effort",
        fields.take_json("reasoning_effort"),
    )?;
    let thinking = fields.take_json("thinking");
    let switched_on =
        (thinking.as_bool()).or(thinking["type"].as_str().map(|kind| kind != "disabled"));
    if let Some(switched_on) = fields.take("enable_thinking")?.or(switched_on) {
        chat.variables
            .insert("enable_thinking".into(), switched_on.into());
    }
    let variables = fields.take::<Map<_, _>>("chat_template_kwargs")?;
    chat.variables.extend(variables.unwrap_or_default());
    Ok(())
}

pub(super) fn set_effort(chat: &mut Chat, parameter: &str, effort: Value) -> Result<()> {
    if effort.is_null() {
        return Ok(());
    }
    if !EFFORTS.iter().any(|&known| effort == known) {
        let problem = format!("must be one of {}", EFFORTS.join(", "));
        return Err(ApiError::invalid(parameter, problem));
    }
    chat.variables
        .insert("enable_thinking".into(), (effort != "none").into());
    chat.variables.insert("reasoning_effort".into(), effort);
    Ok(())
}
