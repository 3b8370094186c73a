//! The answers to one request, as one JSON object or as a stream of chunks.

use std::{collections::VecDeque, sync::Arc, time::Instant};

use futures::{
    StreamExt, TryStreamExt,
    stream::{BoxStream, select_all},
};
use serde_json::{Value, json};

use super::{
    Endpoint, Result, Service,
    choice::{Choice, Update},
    logprobs, now,
    options::Options,
    random_id,
};

pub(crate) struct Reply {
    service: Arc<Service>,
    endpoint: Endpoint,
    options: Options,
    id: String,
    created: u64,
    updates: BoxStream<'static, Result<Update>>,
    /// The choices that a stream has not announced yet.
    unopened: VecDeque<usize>,
    /// `None` once it has been sent.
    usage: Option<Usage>,
}

#[derive(Default)]
struct Usage {
    prompt: usize,
    cached: usize,
    generated: usize,
}

impl Reply {
    pub(super) fn new(
        service: Arc<Service>,
        endpoint: Endpoint,
        options: Options,
        choices: Vec<Choice>,
        asked: Instant,
    ) -> Self {
        let unopened = (0..choices.len()).collect();
        let choices = choices.into_iter().enumerate();
        let updates = choices.map(|(index, choice)| choice.updates(index, service.clone(), asked));
        Self {
            id: random_id(if endpoint == Endpoint::Chat {
                "chatcmpl-"
            } else {
                "cmpl-"
            }),
            created: now(),
            updates: select_all(updates).boxed(),
            unopened,
            usage: Some(Usage::default()),
            service,
            endpoint,
            options,
        }
    }

    pub(crate) fn is_streamed(&self) -> bool {
        self.options.stream
    }

    pub(crate) async fn whole(mut self) -> Result<Value> {
        let mut choices: Vec<_> = self
            .unopened
            .drain(..)
            .map(|index| Update {
                index,
                ..Update::default()
            })
            .collect();
        while let Some(update) = self.next_update().await? {
            choices[update.index].append(update);
        }
        let choices = choices
            .into_iter()
            .map(|choice| self.choice(choice, false))
            .collect();
        let usage = self.take_usage();
        Ok(self.envelope("chat.completion", choices, usage))
    }

    /// Nothing is lost if the future is dropped, as it is to send a keep-alive.
    pub(crate) async fn next_chunk(&mut self) -> Result<Option<Value>> {
        let (choices, usage) = if self.endpoint == Endpoint::Chat
            && let Some(index) = self.unopened.pop_front()
        {
            let delta = json!({"role": "assistant", "content": ""});
            (
                vec![
                    json!({"index": index, "delta": delta, "logprobs": null, "finish_reason": null}),
                ],
                None,
            )
        } else if let Some(update) = self.next_update().await? {
            (vec![self.choice(update, true)], None)
        } else if self.options.stream_usage && self.usage.is_some() {
            (Vec::new(), self.take_usage())
        } else {
            return Ok(None);
        };
        Ok(Some(self.envelope("chat.completion.chunk", choices, usage)))
    }

    async fn next_update(&mut self) -> Result<Option<Update>> {
        while let Some(update) = self.updates.try_next().await? {
            if let (Some((finish, _)), Some(usage)) = (&update.finish, &mut self.usage) {
                usage.generated += finish.generated_tokens;
                // A prompt counts once, however many answers it gets.
                if update.index % self.options.choices == 0 {
                    usage.prompt += finish.prompt_tokens;
                    usage.cached += finish.cached_tokens;
                }
            }
            if !update.is_empty() {
                return Ok(Some(update));
            }
        }
        Ok(None)
    }

    fn take_usage(&mut self) -> Option<Value> {
        let Usage {
            prompt,
            cached,
            generated,
        } = self.usage.take()?;
        Some(json!({
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
        }))
    }

    fn envelope(&self, chat_object: &str, choices: Vec<Value>, usage: Option<Value>) -> Value {
        json!({
            "id": self.id,
            "object": if self.endpoint == Endpoint::Chat { chat_object } else { "text_completion" },
            "created": self.created,
            "model": self.service.model.name,
            "choices": choices,
            "usage": usage,
        })
    }

    fn choice(&self, update: Update, streamed: bool) -> Value {
        let spell = match self.endpoint {
            Endpoint::Chat => logprobs::for_chat,
            Endpoint::Completions => logprobs::for_completion,
        };
        let mut choice = json!({
            "index": update.index,
            "logprobs": self.options.logprobs.map(|_| spell(&self.service, &update.tokens)),
            "finish_reason": update.finish.map(|(_, reason)| reason),
        });
        match (self.endpoint, streamed) {
            (Endpoint::Completions, _) => choice["text"] = update.content.into(),
            (Endpoint::Chat, true) => choice["delta"] = delta(update),
            (Endpoint::Chat, false) => choice["message"] = message(update),
        }
        choice
    }
}

fn delta(
    Update {
        reasoning,
        content,
        calls,
        ..
    }: Update,
) -> Value {
    let fields = [
        (!reasoning.is_empty()).then(|| ("reasoning_content", Value::from(reasoning))),
        (!content.is_empty()).then(|| ("content", content.into())),
        (!calls.is_empty()).then(|| ("tool_calls", calls.into())),
    ];
    fields.into_iter().flatten().collect()
}

fn message(mut update: Update) -> Value {
    for call in update.calls.iter_mut().filter_map(Value::as_object_mut) {
        call.shift_remove("index");
    }
    let only_calls = update.content.is_empty() && !update.calls.is_empty();
    let content = (!only_calls).then(|| update.content.clone());
    let mut message = delta(update);
    message["role"] = "assistant".into();
    message["content"] = content.into();
    message["refusal"] = Value::Null;
    message
}
