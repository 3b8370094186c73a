//! How each family of models writes its reasoning and its tool calls.
//!
//! [`formats`] describes them as data. The [`Parser`] and the server's grammars both follow those
//! descriptions, so that a grammar allows what the parser reads.

mod calls;
mod detect;
mod effort;
mod events;
pub(crate) mod formats;
mod harmony;
mod history;
mod literal;
pub(crate) mod marker;
mod parameter;
mod parser;
#[cfg(test)]
pub(crate) mod tests;

use std::{collections::HashMap, sync::Arc};

use partita::{Chat, Tokenizer};
use serde_json::Value;

pub(crate) use self::{effort::EFFORTS, events::Event, parameter::may_be_string, parser::Parser};
use self::{
    effort::Efforts,
    formats::{CallFormat, Reasoning},
};

/// Enough of a prompt's end to hold a tag and the line breaks after it, a letter to a token.
const PROMPT_TAIL: usize = 32;

/// One model's way of writing an answer.
#[derive(Clone)]
pub(crate) struct Style {
    pub tokenizer: Tokenizer,
    pub reasoning: &'static Reasoning,
    pub calls: Calls,
    /// Whether the template renders earlier calls. If not, they are written into the messages.
    shows_calls: bool,
    /// Whether the template can describe a parameter of the type `null`.
    shows_null: bool,
    efforts: Efforts,
}

#[derive(Clone, Copy)]
pub(crate) enum Calls {
    Unknown,
    /// Within the answer's text.
    Inline(&'static CallFormat),
    /// As messages of their own, in gpt-oss's way.
    Harmony,
}

impl Calls {
    /// What ends a text and begins a call.
    pub(crate) fn opening(self) -> &'static str {
        match self {
            Self::Unknown => "",
            Self::Inline(format) => format.open[0].trim(),
            Self::Harmony => "<|end|><|start|>assistant to=",
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Unknown => "unknown",
            Self::Inline(format) => format.name,
            Self::Harmony => "Harmony",
        }
    }
}

impl Style {
    /// Puts what clients send into the form that this model's template expects.
    pub(crate) fn prepare(&self, chat: &mut Chat) -> Result<Turn, String> {
        if !chat.tools.is_empty() && matches!(self.calls, Calls::Unknown) {
            return Err(
                "this model's template has no style of tool call that Partita can read".into(),
            );
        }
        let schema = |tool: &Value| {
            let name = tool["function"]["name"].as_str()?;
            Some((name.into(), tool["function"]["parameters"].clone()))
        };
        let tools = Arc::new(chat.tools.iter().filter_map(schema).collect());
        history::prepare(self, chat);
        self.efforts.apply(chat);
        let begun = (chat.messages.last())
            .map(|last| last.content.as_str())
            .filter(|begun| chat.continue_final_message && !begun.is_empty());
        let Reasoning { open, close, .. } = self.reasoning;
        Ok(Turn {
            style: self.clone(),
            tools,
            json_answer: false,
            whole_calls: false,
            thinking: match begun {
                None => Thinking::Possible,
                Some(text) if text.rfind(open) > text.rfind(close) => Thinking::Begun,
                Some(_) => Thinking::Over,
            },
            continued: begun.is_some(),
        })
    }

    /// Whether this control token is part of the style, and so reaches the parser as text.
    pub(crate) fn uses_token(&self, id: u32) -> bool {
        let Ok(token) = str::from_utf8(self.tokenizer.token_bytes(id)) else {
            return false;
        };
        let mut markers = self.reasoning.markers();
        match self.calls {
            Calls::Unknown => {}
            Calls::Inline(format) => markers.extend(format.markers()),
            Calls::Harmony => markers = harmony::TAGS.to_vec(),
        }
        !token.is_empty() && markers.iter().any(|marker| marker.contains(token))
    }
}

/// What a prompt leads the model to write.
#[derive(Clone)]
pub(crate) struct Turn {
    pub style: Style,
    /// The schema of each tool's parameters, by the tool's name.
    tools: Arc<HashMap<String, Value>>,
    /// Whether the answer is held to a schema, so that a tag in one of its strings is only text.
    pub json_answer: bool,
    /// Whether a call waits until it is complete. One that never is then comes as text.
    pub whole_calls: bool,
    pub thinking: Thinking,
    /// Whether the prompt ends within the answer's text.
    continued: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Thinking {
    Possible,
    Begun,
    Over,
}

impl Turn {
    /// Some templates open the reasoning themselves, or close it to switch it off.
    pub(crate) fn after(mut self, prompt: &[u32]) -> Self {
        let tail = &prompt[prompt.len().saturating_sub(PROMPT_TAIL)..];
        let bytes = tail.iter().map(|&id| self.style.tokenizer.token_bytes(id));
        let tail = bytes.collect::<Vec<_>>().concat();
        if tail
            .trim_ascii_end()
            .ends_with(self.style.reasoning.open.as_bytes())
        {
            self.thinking = Thinking::Begun;
        } else if tail
            .trim_ascii_end()
            .ends_with(self.style.reasoning.close.as_bytes())
        {
            self.thinking = Thinking::Over;
        }
        self
    }

    /// A parser for one answer, whose request must keep its special tokens.
    pub(crate) fn parser(&self) -> Parser {
        Parser::new(self.clone())
    }
}
