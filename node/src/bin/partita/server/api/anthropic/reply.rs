//! The assistant's message, whole or as events.

use serde_json::{Map, Value, json};

use super::error_body;
use crate::server::{
    api::{Event, Writer, random_id},
    error::ApiError,
    generation::{Piece, StopReason, Update, Usage},
};

/// Clients send a thinking block back only if it is signed. Nothing checks it.
const SIGNATURE: &str = "partita";

#[derive(Clone, Copy, PartialEq)]
enum Block {
    Thinking,
    Text,
    ToolUse,
}

pub(super) struct MessageWriter {
    id: String,
    model: String,
    /// The kind of the block that is being streamed, and its index.
    open: Option<Block>,
    index: usize,
    reason: Option<StopReason>,
}

impl MessageWriter {
    pub(super) fn new(model: &str) -> Self {
        Self {
            id: random_id("msg_"),
            model: model.into(),
            open: None,
            index: 0,
            reason: None,
        }
    }

    fn message(&self, content: Vec<Value>, usage: Usage) -> Value {
        json!({
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "stop_reason": self.stop_reason(),
            "stop_sequence": self.stop_sequence(),
            "usage": usage_json(usage),
        })
    }

    fn stop_reason(&self) -> Option<&'static str> {
        self.reason.as_ref().map(|reason| match reason {
            StopReason::EndOfTurn => "end_turn",
            StopReason::ToolCalls => "tool_use",
            StopReason::StopString(_) => "stop_sequence",
            StopReason::MaxTokens => "max_tokens",
            StopReason::ContextFull => "model_context_window_exceeded",
        })
    }

    fn stop_sequence(&self) -> Option<&str> {
        match &self.reason {
            Some(StopReason::StopString(text)) => Some(text),
            _ => None,
        }
    }

    fn push(&mut self, piece: Piece, events: &mut Vec<Event>) {
        let delta = match piece {
            Piece::Call { name } => return self.start(Block::ToolUse, tool_use(&name), events),
            Piece::Arguments(json) => json!({"type": "input_json_delta", "partial_json": json}),
            Piece::Reasoning(text) => {
                if self.open != Some(Block::Thinking) {
                    self.start(Block::Thinking, thinking("", ""), events);
                }
                json!({"type": "thinking_delta", "thinking": text})
            }
            Piece::Text(text) => {
                if self.open != Some(Block::Text) {
                    self.start(Block::Text, json!({"type": "text", "text": ""}), events);
                }
                json!({"type": "text_delta", "text": text})
            }
        };
        events.push(self.delta(delta));
    }

    fn delta(&self, delta: Value) -> Event {
        Event::named_by_type(
            json!({"type": "content_block_delta", "index": self.index, "delta": delta}),
        )
    }

    fn start(&mut self, kind: Block, block: Value, events: &mut Vec<Event>) {
        self.stop(events);
        self.open = Some(kind);
        let start =
            json!({"type": "content_block_start", "index": self.index, "content_block": block});
        events.push(Event::named_by_type(start));
    }

    fn stop(&mut self, events: &mut Vec<Event>) {
        let Some(kind) = self.open.take() else { return };
        if kind == Block::Thinking {
            events.push(self.delta(json!({"type": "signature_delta", "signature": SIGNATURE})));
        }
        events.push(Event::named_by_type(
            json!({"type": "content_block_stop", "index": self.index}),
        ));
        self.index += 1;
    }
}

impl Writer for MessageWriter {
    /// How much of the prompt is cached is not known yet, so `end` corrects the usage.
    fn begin(&mut self, prompt: usize) -> Vec<Event> {
        let usage = Usage {
            prompt,
            ..Usage::default()
        };
        let message = self.message(Vec::new(), usage);
        vec![Event::named_by_type(
            json!({"type": "message_start", "message": message}),
        )]
    }

    fn update(&mut self, update: Update) -> Vec<Event> {
        let mut events = Vec::new();
        for piece in update.pieces {
            self.push(piece, &mut events);
        }
        self.reason = update.ending.map(|ending| ending.reason);
        events
    }

    fn end(&mut self, usage: Usage) -> Vec<Event> {
        let mut events = Vec::new();
        self.stop(&mut events);
        let delta =
            json!({"stop_reason": self.stop_reason(), "stop_sequence": self.stop_sequence()});
        let closing = [
            json!({"type": "message_delta", "delta": delta, "usage": usage_json(usage)}),
            json!({"type": "message_stop"}),
        ];
        events.extend(closing.map(Event::named_by_type));
        events
    }

    fn fail(&mut self, error: &ApiError) -> Vec<Event> {
        vec![Event::named_by_type(error_body(error))]
    }

    fn whole(&mut self, choices: Vec<Update>, usage: Usage) -> Value {
        let answer = choices.into_iter().next().unwrap_or_default();
        self.reason = answer.ending.map(|ending| ending.reason);
        let mut content = Vec::new();
        for piece in answer.pieces {
            match piece {
                Piece::Reasoning(text) => content.push(thinking(&text, SIGNATURE)),
                Piece::Text(text) => content.push(json!({"type": "text", "text": text})),
                Piece::Call { name } => content.push(tool_use(&name)),
                // A call that was cut short keeps its empty input.
                Piece::Arguments(json) => {
                    let input = serde_json::from_str::<Map<_, _>>(&json);
                    if let (Some(call), Ok(input)) = (content.last_mut(), input) {
                        call["input"] = input.into();
                    }
                }
            }
        }
        self.message(content, usage)
    }
}

fn thinking(text: &str, signature: &str) -> Value {
    json!({"type": "thinking", "thinking": text, "signature": signature})
}

fn tool_use(name: &str) -> Value {
    json!({"type": "tool_use", "id": random_id("toolu_"), "name": name, "input": {}})
}

/// Here the cached tokens are not among the input tokens.
fn usage_json(usage: Usage) -> Value {
    json!({
        "input_tokens": usage.prompt - usage.cached,
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.generated,
    })
}
