//! One answer, as a stream of what it adds to the reply.

use std::{mem::take, sync::Arc, time::Instant};

use futures::{Stream, StreamExt};
use partita::{Answer, Delta, Finish, FinishReason, Token};
use serde_json::{Value, json};

use super::{Result, Service, random_id};
use crate::server::styles::{Call, Parser, Part};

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
        self.calls.extend(next.calls);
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
            let Delta {
                token,
                text,
                finish,
                ..
            } = delta?;
            if let Some(asked) = asked.take() {
                service.metrics.began(asked.elapsed());
            }
            let parts = match &mut parser {
                Some(parser) => parser.push(&service.visible(text, &token), finish.is_some()),
                None => vec![Part::Content(take(&mut echo) + &text)],
            };
            let mut update = Update {
                index,
                ..Update::default()
            };
            for part in parts {
                match part {
                    Part::Reasoning(text) => update.reasoning += &text,
                    Part::Content(text) => update.content += &text,
                    Part::Call(call) => {
                        update.calls.push(call_json(calls, call));
                        calls += 1;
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
    /// A token's text, unless it is a control token that the style has no use for.
    fn visible(&self, text: String, token: &Token) -> String {
        let name = self.spelling(token.id);
        match self.tokenizer.is_special(token.id) && !self.style.tags().contains(&&*name) {
            true => text.replace(&*name, ""),
            false => text,
        }
    }

    pub(super) fn spelling(&self, id: u32) -> std::borrow::Cow<'_, str> {
        String::from_utf8_lossy(self.tokenizer.token_bytes(id))
    }
}

fn call_json(index: usize, Call { name, arguments }: Call) -> Value {
    let function = json!({"name": name, "arguments": arguments});
    json!({"index": index, "id": random_id("call_"), "type": "function", "function": function})
}
