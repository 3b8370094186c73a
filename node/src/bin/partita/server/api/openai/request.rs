//! The two endpoints' requests, as queries.

use partita::Prompt;
use serde_json::Value;

use super::{
    chunks::{Chunks, Kind},
    take_chat,
};
use crate::server::{
    api::{
        Service, Translated,
        fields::Fields,
        options::{self, MAX_ALTERNATIVES},
        schemas,
    },
    error::{ApiError, Result},
    generation::{Input, Options, Query, Tool, Tools},
};

/// Answers to one request, over all its prompts.
const MAX_CHOICES: usize = 128;

/// OpenAI's default, for raw prompts alone.
const DEFAULT_MAX_TOKENS: usize = 16;

pub(in crate::server::api) fn read_chat(
    service: &Service,
    fields: &mut Fields,
) -> Result<Translated> {
    let input = Input::Chat {
        chat: take_chat(fields)?,
        tools: take_tools(fields)?,
    };
    let alternatives = fields
        .count("top_logprobs", 0..=MAX_ALTERNATIVES)?
        .unwrap_or(0);
    let logprobs = fields.flag("logprobs")?.then_some(alternatives);
    if alternatives > 0 && logprobs.is_none() {
        return Err(ApiError::invalid(
            "top_logprobs",
            "logprobs must be true as well",
        ));
    }
    let options = Options {
        choices: fields.count("n", 1..=MAX_CHOICES)?.unwrap_or(1),
        logprobs,
        ..options::take(fields, &service.generator.model)?
    };
    translated(service, fields, Kind::Chat, input, options)
}

pub(in crate::server::api) fn take_tools(fields: &mut Fields) -> Result<Tools> {
    let mut offered = Vec::new();
    fields.each("tools", |tool| {
        offered.push(Tool::new(tool)?);
        Ok(())
    })?;
    schemas::take_choice(fields, offered)
}

pub(in crate::server::api) fn read_completion(
    service: &Service,
    fields: &mut Fields,
) -> Result<Translated> {
    let problem = "must be a string, a list of token ids, or a list of either";
    let prompts =
        prompts(fields.take_json("prompt")).ok_or(ApiError::invalid("prompt", problem))?;
    let echo = fields.flag("echo")?;
    let suffix = fields
        .take("suffix")?
        .filter(|text: &String| !text.is_empty());
    if echo && suffix.is_some() {
        return Err(ApiError::unsupported("echo", "it cannot go with suffix"));
    }
    let max_tokens = options::max_tokens(fields, usize::from(!echo))?;
    let options = Options {
        choices: fields.count("n", 1..=MAX_CHOICES)?.unwrap_or(1),
        logprobs: fields.count("logprobs", 0..=MAX_ALTERNATIVES)?,
        max_tokens: max_tokens.or(Some(DEFAULT_MAX_TOKENS)),
        ..options::take(fields, &service.generator.model)?
    };
    if !(1..=MAX_CHOICES).contains(&(prompts.len() * options.choices)) {
        let problem = format!("the number of prompts times n must be from 1 to {MAX_CHOICES}");
        return Err(ApiError::invalid("prompt", problem));
    }
    let input = Input::Raw {
        prompts,
        echo,
        suffix,
    };
    translated(service, fields, Kind::Completion, input, options)
}

fn prompts(sent: Value) -> Option<Vec<Prompt>> {
    let one = |sent| match sent {
        Value::String(text) => Some(Prompt::Text(text)),
        ids => serde_json::from_value(ids).ok().map(Prompt::Tokens),
    };
    match sent {
        Value::Array(many) if !many.first().is_some_and(Value::is_number) => {
            many.into_iter().map(one).collect()
        }
        sent => Some(vec![one(sent)?]),
    }
}

fn translated(
    service: &Service,
    fields: &mut Fields,
    kind: Kind,
    input: Input,
    options: Options,
) -> Result<Translated> {
    let stream_usage = fields.take_json("stream_options")["include_usage"] == true;
    let format = schemas::format("response_format", &fields.take_json("response_format"))?;
    Ok(Translated {
        writer: Box::new(Chunks::new(service, kind, &options, stream_usage)),
        query: Query {
            input,
            options,
            format,
        },
    })
}
