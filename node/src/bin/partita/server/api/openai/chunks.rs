//! The two endpoints' replies, whole or in chunks.

use partita::Tokenizer;
use serde_json::{Value, json};

use super::{error_body, logprobs};
use crate::server::{
    api::{Event, Service, Writer, now, random_id},
    error::ApiError,
    generation::{Options, Piece, StopReason, Update, Usage},
};

const CHUNK: &str = "chat.completion.chunk";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Chat,
    Completion,
}

pub(super) struct Chunks {
    kind: Kind,
    id: String,
    created: u64,
    model: String,
    /// `None` unless log-probabilities are wanted.
    tokenizer: Option<Tokenizer>,
    stream_usage: bool,
    /// How many calls each choice of a chat has begun.
    calls: Vec<usize>,
}

impl Chunks {
    pub(super) fn new(
        service: &Service,
        kind: Kind,
        options: &Options,
        stream_usage: bool,
    ) -> Self {
        let (prefix, chat_choices) = match kind {
            Kind::Chat => ("chatcmpl-", options.choices),
            Kind::Completion => ("cmpl-", 0),
        };
        Self {
            kind,
            id: random_id(prefix),
            created: now(),
            model: service.name.clone(),
            tokenizer: options
                .logprobs
                .map(|_| service.generator.tokenizer.clone()),
            stream_usage,
            calls: vec![0; chat_choices],
        }
    }

    fn envelope(&self, chat_object: &str, choices: Vec<Value>, usage: Option<Usage>) -> Value {
        let mut envelope = json!({
            "id": self.id,
            "object": if self.kind == Kind::Chat { chat_object } else { "text_completion" },
            "created": self.created,
            "model": self.model,
            "usage": usage.map(usage_json),
        });
        envelope["choices"] = choices.into();
        envelope
    }

    /// A chat's choice still lacks its `delta` or its `message`.
    fn choice(&self, update: &Update) -> Value {
        let reason = update.ending.as_ref().map(|ending| match &ending.reason {
            StopReason::ToolCalls => "tool_calls",
            reason if reason.cuts_short() => "length",
            _ => "stop",
        });
        let mut choice = json!({"index": update.index, "logprobs": null, "finish_reason": reason});
        if let Some(tokenizer) = &self.tokenizer {
            choice["logprobs"] = match self.kind {
                Kind::Chat => {
                    json!({"content": logprobs::for_chat(tokenizer, &update.logprobs), "refusal": null})
                }
                Kind::Completion => logprobs::for_completion(tokenizer, &update.logprobs),
            };
        }
        if self.kind == Kind::Completion {
            choice["text"] = update.text().into();
        }
        choice
    }

    fn delta(&mut self, update: Update) -> Value {
        let (mut delta, mut calls) = (json!({}), Vec::new());
        let begun = &mut self.calls[update.index];
        for piece in update.pieces {
            match piece {
                Piece::Reasoning(text) => append(&mut delta["reasoning_content"], text),
                Piece::Text(text) => append(&mut delta["content"], text),
                Piece::Call { name } => {
                    calls.push(json!({
                        "index": *begun,
                        "id": random_id("call_"),
                        "type": "function",
                        "function": {"name": name, "arguments": ""},
                    }));
                    *begun += 1;
                }
                Piece::Arguments(text) => match calls.last_mut() {
                    Some(call) => append(&mut call["function"]["arguments"], text),
                    None => {
                        calls.push(json!({"index": *begun - 1, "function": {"arguments": text}}))
                    }
                },
            }
        }
        if !calls.is_empty() {
            delta["tool_calls"] = calls.into();
        }
        delta
    }

    fn message(&mut self, whole: Update) -> Value {
        let mut message = self.delta(whole);
        match message.get_mut("tool_calls").and_then(Value::as_array_mut) {
            Some(calls) => {
                for call in calls.iter_mut().filter_map(Value::as_object_mut) {
                    call.shift_remove("index");
                }
            }
            None => append(&mut message["content"], String::new()),
        }
        // Beside calls, it is null if there is no text.
        message["content"] = message["content"].take();
        message["role"] = "assistant".into();
        message["refusal"] = Value::Null;
        message
    }
}

impl Writer for Chunks {
    fn begin(&mut self, _prompt_tokens: usize) -> Vec<Event> {
        let opening = |index| {
            let delta = json!({"role": "assistant", "content": ""});
            let choice =
                json!({"index": index, "delta": delta, "logprobs": null, "finish_reason": null});
            Event::unnamed(self.envelope(CHUNK, vec![choice], None))
        };
        (0..self.calls.len()).map(opening).collect()
    }

    fn update(&mut self, update: Update) -> Vec<Event> {
        let mut choice = self.choice(&update);
        if self.kind == Kind::Chat {
            choice["delta"] = self.delta(update);
        }
        vec![Event::unnamed(self.envelope(CHUNK, vec![choice], None))]
    }

    fn end(&mut self, usage: Usage) -> Vec<Event> {
        let last = Event::unnamed(self.envelope(CHUNK, Vec::new(), Some(usage)));
        let last = self.stream_usage.then_some(last);
        last.into_iter().chain([Event::unnamed("[DONE]")]).collect()
    }

    fn fail(&mut self, error: &ApiError) -> Vec<Event> {
        vec![Event::unnamed(error_body(error))]
    }

    fn whole(&mut self, updates: Vec<Update>, usage: Usage) -> Value {
        let mut choices = Vec::new();
        for update in updates {
            let mut choice = self.choice(&update);
            if self.kind == Kind::Chat {
                choice["message"] = self.message(update);
            }
            choices.push(choice);
        }
        self.envelope("chat.completion", choices, Some(usage))
    }
}

fn append(field: &mut Value, more: String) {
    match field {
        Value::String(text) => text.push_str(&more),
        _ => *field = more.into(),
    }
}

fn usage_json(usage: Usage) -> Value {
    json!({
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.generated,
        "total_tokens": usage.prompt + usage.generated,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
    })
}
