//! A whole request, checked.

use partita::Prompt;
use serde::Deserialize;
use serde_json::Value;

use super::{
    ApiError, Endpoint, Result, demands,
    fields::Fields,
    messages,
    options::{MAX_ALTERNATIVES, MAX_CHOICES, Options},
};
use crate::{
    server::grammar::Demands,
    styles::{Style, Turn},
};

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "expected a string, a list of token ids, or a list of either"
)]
enum Prompts {
    Text(String),
    Texts(Vec<String>),
    Tokens(Vec<u32>),
    TokenLists(Vec<Vec<u32>>),
}

pub(super) struct Question {
    /// At least one.
    pub prompts: Vec<Prompt>,
    pub options: Options,
    pub demands: Demands,
    pub echo: bool,
    /// `None` for a raw prompt.
    pub turn: Option<Turn>,
}

impl Question {
    pub(super) fn read(endpoint: Endpoint, body: Value, style: &Style) -> Result<Self> {
        let mut fields = Fields::new(body)?;
        let question = match endpoint {
            Endpoint::Chat => Self::chat(&mut fields, style)?,
            Endpoint::Completions => Self::completion(&mut fields)?,
        };
        if question.options.ignore_eos && question.demands.need_grammar() {
            return Err(ApiError::unsupported(
                "ignore_eos",
                "an answer to a schema has to end",
            ));
        }
        fields.finish().map(|()| question)
    }

    fn chat(fields: &mut Fields, style: &Style) -> Result<Self> {
        let mut chat = messages::take_chat(fields)?;
        let (demands, tools) = demands::take_with_tools(fields)?;
        chat.tools = tools;
        let prepared = style.prepare(&mut chat);
        let mut turn = prepared.map_err(|problem| ApiError::unsupported("tools", &problem))?;
        turn.json_answer = demands.format.is_some();
        let alternatives = fields
            .count("top_logprobs", 0, MAX_ALTERNATIVES)?
            .unwrap_or(0);
        let logprobs = fields.take("logprobs")?.unwrap_or(false);
        if alternatives > 0 && !logprobs {
            return Err(ApiError::invalid(
                "top_logprobs",
                "logprobs must be true as well",
            ));
        }
        let options = Options::take(fields, logprobs.then_some(alternatives))?;
        turn.whole_calls = !options.stream;
        Ok(Self {
            prompts: vec![chat.into()],
            options,
            demands,
            echo: false,
            turn: Some(turn),
        })
    }

    fn completion(fields: &mut Fields) -> Result<Self> {
        let prompts: Vec<Prompt> = match fields.require("prompt")? {
            Prompts::Text(text) => vec![text.into()],
            Prompts::Tokens(ids) => vec![ids.into()],
            Prompts::Texts(texts) => texts.into_iter().map(Into::into).collect(),
            Prompts::TokenLists(lists) => lists.into_iter().map(Into::into).collect(),
        };
        let logprobs = fields.count("logprobs", 0, MAX_ALTERNATIVES)?;
        let mut options = Options::take(fields, logprobs)?;
        // OpenAI's default for this endpoint alone.
        options.max_tokens.get_or_insert(16);
        if !(1..=MAX_CHOICES).contains(&(prompts.len() * options.choices)) {
            let problem = format!("the number of prompts times n must be from 1 to {MAX_CHOICES}");
            return Err(ApiError::invalid("prompt", problem));
        }
        let echo = fields.take("echo")?.unwrap_or(false);
        if echo && logprobs.is_some() {
            let problem = "a prompt's log-probabilities are not served; use `partita score`";
            return Err(ApiError::unsupported("echo", problem));
        }
        Ok(Self {
            prompts,
            options,
            demands: demands::take_format(fields)?,
            echo,
            turn: None,
        })
    }
}
