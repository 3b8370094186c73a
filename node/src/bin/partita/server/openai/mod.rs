//! From a request's JSON to its reply's, whatever carries them.

mod choice;
mod demands;
mod error;
mod fields;
mod logprobs;
mod messages;
mod options;
mod question;
mod reply;

use std::{
    sync::{Arc, OnceLock},
    time::{Instant, SystemTime},
};

use partita::{Coordinator, ModelInfo, Tokenizer};
use serde_json::{Value, json};

use self::{choice::Choice, question::Question};
pub(crate) use self::{
    error::{ApiError, Result},
    reply::Reply,
};
use super::{
    grammar::{Demands, Grammar, Grammars},
    metrics::Metrics,
};
use crate::styles::{Style, Turn};

/// Several times the text of a million tokens.
pub(crate) const MAX_REQUEST_BYTES: usize = 16 << 20;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Endpoint {
    Chat,
    Completions,
}

impl Endpoint {
    pub(crate) fn at(path: &str) -> Option<Self> {
        match path {
            "/v1/chat/completions" => Some(Self::Chat),
            "/v1/completions" => Some(Self::Completions),
            _ => None,
        }
    }
}

/// A coordinator that speaks OpenAI's API.
pub(crate) struct Service {
    pub(super) coordinator: Coordinator,
    pub(super) metrics: Metrics,
    pub(super) model: ModelInfo,
    tokenizer: Tokenizer,
    style: Style,
    /// Takes a moment and some memory, so it waits for the first request that needs it.
    grammars: OnceLock<Result<Grammars, String>>,
    started: u64,
}

impl Service {
    pub(crate) fn new(coordinator: &Coordinator) -> partita::Result<Arc<Self>> {
        let tokenizer = coordinator.tokenizer()?.clone();
        Ok(Arc::new(Self {
            coordinator: coordinator.clone(),
            metrics: Metrics::new(),
            model: coordinator.model()?.clone(),
            style: Style::of(&tokenizer),
            tokenizer,
            grammars: OnceLock::new(),
            started: now(),
        }))
    }

    pub(super) fn model_card(&self) -> Value {
        json!({
            "id": self.model.name,
            "object": "model",
            "created": self.started,
            "owned_by": "partita",
            "max_model_len": self.model.context,
        })
    }

    /// Checks a request and queues its answers. Dropping the reply cancels them.
    pub(crate) async fn ask(self: &Arc<Self>, endpoint: Endpoint, body: Value) -> Result<Reply> {
        let asked = Instant::now();
        let Question {
            prompts,
            options,
            demands,
            echo,
            turn,
        } = Question::read(endpoint, body, &self.style)?;
        let mut tokenised = Vec::new();
        for prompt in prompts {
            tokenised.push(self.coordinator.tokenize(prompt).await?);
        }
        let turn = turn.map(|turn| turn.after(&tokenised[0]));
        let grammar = match demands.need_grammar() {
            true => Some(self.compile(demands, turn.clone()).await?),
            false => None,
        };
        let mut choices = Vec::new();
        for ids in &tokenised {
            for choice in 0..options.choices {
                let mut request = options.request(ids.clone(), choice);
                request.constraint = grammar.as_ref().map(Grammar::for_one_answer);
                request.keep_special_tokens = turn.is_some();
                choices.push(Choice {
                    answer: self.coordinator.generate(request).await?,
                    parser: turn.as_ref().map(Turn::parser),
                    echo: if echo {
                        self.tokenizer.decode(ids)
                    } else {
                        String::new()
                    },
                });
            }
        }
        Ok(Reply::new(self.clone(), endpoint, options, choices, asked))
    }

    async fn compile(self: &Arc<Self>, demands: Demands, turn: Option<Turn>) -> Result<Grammar> {
        let parameter = if demands.format.is_some() {
            "response_format"
        } else {
            "tools"
        };
        let service = self.clone();
        let compiled = tokio::task::spawn_blocking(move || {
            let Self {
                grammars,
                model,
                style,
                ..
            } = &*service;
            let grammars =
                grammars.get_or_init(|| Grammars::new(model.vocabulary, &model.stop_tokens, style));
            grammars
                .as_ref()
                .map_err(String::clone)?
                .compile(&demands, turn.as_ref())
        });
        compiled
            .await
            .unwrap_or_else(|panic| Err(panic.to_string()))
            .map_err(|problem| {
                ApiError::invalid(
                    parameter,
                    format!("the schema cannot be enforced: {problem}"),
                )
            })
    }
}

/// Windows puts a byte order mark before text.
pub(crate) fn without_mark(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)
}

pub(crate) fn parse(json: &[u8]) -> Result<Value> {
    serde_json::from_slice(without_mark(json))
        .map_err(|problem| ApiError::bad_request(format!("this is not valid JSON: {problem}")))
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_secs()
}

fn random_id(prefix: &str) -> String {
    format!("{prefix}{:024x}", rand::random::<u128>() >> 32)
}
