//! One answer, as a stream of what it adds to the reply.

use std::{mem::take, sync::Arc, time::Instant};

use futures::{Stream, StreamExt};
use partita::{Answer, Delta, Finish, FinishReason, Token};
use serde_json::{Value, json};

use super::{Result, Service, random_id};
use crate::styles::{Event, Parser};

pub(super) struct Choice {
    pub answer: Answer,
    /// `None` for a raw prompt.
    pub parser: Option<Parser>,
    /// Goes before the answer.
    pub echo: String,
}

/// What a token adds to a choice, or many tokens.
#[derive(Default)]
pub(super) struct Update {
    pub index: usize,
    pub reasoning: String,
    pub content: String,
    /// In the form of a stream's `tool_calls`.
    pub calls: Vec<Value>,
    /// Each with its place in the text, in characters, if log-probabilities were asked for.
    pub tokens: Vec<(Token, usize)>,
    /// With OpenAI's name for the reason.
    pub finish: Option<(Finish, &'static str)>,
}

impl Update {
    pub(super) fn append(&mut self, next: Self) {
        self.reasoning += &next.reasoning;
        self.content += &next.content;
        for call in next.calls {
            let begun = self.calls.last_mut().filter(|_| call["id"].is_null());
            match begun.map(|begun| &mut begun["function"]["arguments"]) {
                Some(Value::String(json)) => {
                    json.push_str(call["function"]["arguments"].as_str().unwrap_or_default());
                }
                _ => self.calls.push(call),
            }
        }
        self.tokens.extend(next.tokens);
        self.finish = next.finish;
    }

    pub(super) fn is_empty(&self) -> bool {
        let no_text = self.reasoning.is_empty() && self.content.is_empty();
        no_text && self.calls.is_empty() && self.tokens.is_empty() && self.finish.is_none()
    }
}

impl Choice {
    pub(super) fn updates(
        self,
        index: usize,
        service: Arc<Service>,
        asked: Instant,
    ) -> impl Stream<Item = Result<Update>> + Send + Unpin {
        let Self {
            answer,
            mut parser,
            mut echo,
        } = self;
        let (mut asked, mut calls, mut offset) = (Some(asked), 0, 0);
        answer.map(move |delta| {
            let delta = delta?;
            if let Some(asked) = asked.take() {
                service.metrics.began(asked.elapsed());
            }
            let events = match &mut parser {
                Some(parser) => parser.push(&delta),
                None => vec![Event::Text(take(&mut echo) + &delta.text)],
            };
            let Delta { token, finish, .. } = delta;
            let mut update = Update {
                index,
                ..Update::default()
            };
            for event in events {
                match event {
                    Event::Reasoning(text) => update.reasoning += &text,
                    Event::Text(text) => update.content += &text,
                    Event::Call { name } => {
                        update.calls.push(call_json(calls, &name));
                        calls += 1;
                    }
                    Event::Arguments(json) => {
                        let function = json!({"arguments": json});
                        update
                            .calls
                            .push(json!({"index": calls - 1, "function": function}));
                    }
                }
            }
            let ends_answer = finish.is_some() && service.model.stop_tokens.contains(&token.id);
            if token.logprob.is_some() && !ends_answer {
                let length = service.spelling(token.id).chars().count();
                update.tokens.push((token, offset));
                offset += length;
            }
            update.finish = finish
                .inspect(|finish| service.metrics.finished(finish))
                .map(|finish| match finish.reason {
                    FinishReason::Length => (finish, "length"),
                    _ if calls > 0 => (finish, "tool_calls"),
                    _ => (finish, "stop"),
                });
            Ok(update)
        })
    }
}

impl Service {
    pub(super) fn spelling(&self, id: u32) -> std::borrow::Cow<'_, str> {
        String::from_utf8_lossy(self.tokenizer.token_bytes(id))
    }
}

fn call_json(index: usize, name: &str) -> Value {
    let function = json!({"name": name, "arguments": ""});
    json!({"index": index, "id": random_id("call_"), "type": "function", "function": function})
}
