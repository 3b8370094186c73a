//! A response, whole or as events.

use std::{collections::HashMap, mem::take, sync::Arc};

use partita::Tokenizer;
use serde_json::{Value, json};

use super::{
    Store,
    input::History,
    output::{Item, Kind, RESPONSE_PREFIX},
    store::Stored,
    tools::Callee,
};
use crate::server::{
    api::{Event, Service, Writer, json::parsed_bytes, now, openai, random_id},
    error::{ApiError, Result},
    generation::{Logprob, Piece, Update, Usage},
};

/// A stream writes them three times, on the network's thread.
const MAX_REPEATED_BYTES: usize = 32 << 20;

pub(super) struct ResponseWriter {
    id: String,
    /// The response object, without its output.
    response: Value,
    response_bytes: usize,
    callees: HashMap<String, Callee>,
    tokenizer: Tokenizer,
    store: Arc<Store>,
    /// `None` if the response is not to be stored.
    history: Option<History>,
    finished: Vec<Value>,
    open: Option<Item>,
    /// Of tokens whose text has not come yet.
    logprobs: Vec<Logprob>,
    /// Those that have not been sent.
    events: Vec<Value>,
    events_sent: usize,
    is_cut_short: bool,
}

impl ResponseWriter {
    /// `response` has the fields that repeat the request.
    pub(super) fn new(
        service: &Service,
        mut response: Value,
        callees: HashMap<String, Callee>,
        history: Option<History>,
    ) -> Result<Self> {
        let response_bytes = parsed_bytes(response.to_string().as_bytes());
        if response_bytes > MAX_REPEATED_BYTES {
            return Err(ApiError::too_large(format!(
                "the tools, metadata and other fields that a response repeats may take up to {} MiB",
                MAX_REPEATED_BYTES >> 20
            )));
        }
        let id = random_id(RESPONSE_PREFIX);
        response["id"] = json!(id);
        response["object"] = "response".into();
        response["model"] = json!(service.name);
        response["created_at"] = now().into();
        response["status"] = "in_progress".into();
        response["output"] = json!([]);
        for later in ["completed_at", "error", "incomplete_details", "usage"] {
            response[later] = Value::Null;
        }
        Ok(Self {
            id,
            response,
            response_bytes,
            callees,
            tokenizer: service.generator.tokenizer.clone(),
            store: service.responses.clone(),
            history,
            finished: Vec::new(),
            open: None,
            logprobs: Vec::new(),
            events: Vec::new(),
            events_sent: 0,
            is_cut_short: false,
        })
    }

    fn take_in(&mut self, update: Update) {
        self.logprobs.extend(update.logprobs);
        update.pieces.into_iter().for_each(|piece| self.push(piece));
        self.is_cut_short = update
            .ending
            .is_some_and(|ending| ending.reason.cuts_short());
    }

    fn push(&mut self, piece: Piece) {
        match (&piece, self.open.as_ref().map(|item| &item.kind)) {
            (Piece::Reasoning(_), Some(Kind::Reasoning))
            | (Piece::Text(_), Some(Kind::Message))
            | (Piece::Arguments(_), _) => {}
            (Piece::Reasoning(_), _) => self.open_item(Kind::Reasoning),
            (Piece::Text(_), _) => self.open_item(Kind::Message),
            (Piece::Call { name }, _) => {
                let unknown = || Callee {
                    name: name.clone(),
                    ..Callee::default()
                };
                self.open_item(Kind::call(
                    self.callees.get(name).cloned().unwrap_or_else(unknown),
                ));
            }
        }
        if let Piece::Reasoning(text) | Piece::Text(text) | Piece::Arguments(text) = piece
            && let Some(item) = &mut self.open
        {
            let logprobs = openai::chat_logprobs(&self.tokenizer, &take(&mut self.logprobs));
            self.events.extend(item.push(&text, logprobs));
        }
    }

    fn open_item(&mut self, kind: Kind) {
        self.close_item("completed");
        let item = Item::new(kind, &self.id, self.finished.len());
        self.events.extend(item.added());
        self.open = Some(item);
    }

    fn close_item(&mut self, status: &str) {
        if let Some(item) = self.open.take() {
            self.events.extend(item.done(status));
            self.finished.push(item.json(status));
        }
    }

    /// Completes the response object and stores it. Gives its status.
    fn complete(&mut self, usage: Usage) -> &'static str {
        let status = if self.is_cut_short {
            "incomplete"
        } else {
            "completed"
        };
        // Agents take a response without a message or a call for a fault, and ask again.
        if self.open.is_none() {
            self.open_item(Kind::Message);
        }
        self.close_item(status);
        match self.is_cut_short {
            true => self.response["incomplete_details"] = json!({"reason": "max_output_tokens"}),
            false => self.response["completed_at"] = now().into(),
        }
        self.response["status"] = status.into();
        self.response["output"] = json!(self.finished);
        self.response["usage"] = usage_json(usage);
        if let Some(History(input)) = self.history.take() {
            let stored = Stored {
                response: self.response.to_string(),
                input,
                output: self.finished.iter().map(Value::to_string).collect(),
            };
            self.store.insert(&self.id, stored);
        }
        status
    }

    fn announce(&mut self, change: &str) {
        let name = format!("response.{change}");
        self.events
            .push(json!({"type": name, "response": self.response}));
    }

    fn send(&mut self) -> Vec<Event> {
        let numbered = |mut event: Value| {
            event["sequence_number"] = self.events_sent.into();
            self.events_sent += 1;
            Event::named_by_type(event)
        };
        take(&mut self.events).into_iter().map(numbered).collect()
    }
}

impl Writer for ResponseWriter {
    fn held_bytes(&self) -> usize {
        self.response_bytes + self.history.as_ref().map_or(0, |history| history.0.len())
    }

    fn begin(&mut self, _prompt_tokens: usize) -> Vec<Event> {
        self.announce("created");
        self.announce("in_progress");
        self.send()
    }

    fn update(&mut self, update: Update) -> Vec<Event> {
        self.take_in(update);
        self.send()
    }

    fn end(&mut self, usage: Usage) -> Vec<Event> {
        let status = self.complete(usage);
        self.announce(status);
        self.send()
    }

    fn fail(&mut self, error: &ApiError) -> Vec<Event> {
        let code = match error.status.is_server_error() {
            true => "server_error",
            false => "invalid_prompt",
        };
        self.response["status"] = "failed".into();
        self.response["error"] = json!({"code": code, "message": error.message});
        self.announce("failed");
        self.send()
    }

    fn whole(&mut self, choices: Vec<Update>, usage: Usage) -> Value {
        choices.into_iter().for_each(|choice| self.take_in(choice));
        self.complete(usage);
        self.response.take()
    }
}

fn usage_json(usage: Usage) -> Value {
    json!({
        "input_tokens": usage.prompt,
        "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
        "output_tokens": usage.generated,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning},
        "total_tokens": usage.prompt + usage.generated,
    })
}
