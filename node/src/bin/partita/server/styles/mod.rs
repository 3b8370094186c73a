//! How each family of models writes its reasoning and its tool calls.

mod granite;
mod harmony;
mod parser;
mod qwen;
#[cfg(test)]
mod tests;

use partita::Chat;

pub(super) use parser::{Call, Parser, Part};
use parser::{Parts, Reader};

pub(super) trait Style: Send + Sync {
    /// The tags that give an answer its structure.
    fn tags(&self) -> &'static [&'static str];

    fn calls_tools(&self) -> bool {
        true
    }

    /// Puts what OpenAI's clients send where this family's template looks for it.
    fn prepare(&self, _chat: &mut Chat) {}

    fn parser(&self, turn: Turn) -> Parser;

    /// The `start` rule of a Lark grammar. It may use `answer`, `TEXT`, `arguments_0` and so on for
    /// each tool, and `call`: a JSON object with any tool's name and arguments.
    fn grammar(&self, shape: &Shape) -> String;
}

/// Tells the style from the chat template, which is what taught it to the model.
pub(super) fn of(template: &str) -> &'static dyn Style {
    if template.contains("<|channel|>") {
        &harmony::Harmony
    } else if template.contains("<|tool_call|>") {
        &granite::Granite
    } else if template.contains("<tool_call>") && !template.contains("<function=") {
        &qwen::Qwen { calls_tools: true }
    } else {
        &qwen::Qwen { calls_tools: false }
    }
}

/// What the prompt leads the model to write.
#[derive(Clone, Copy)]
pub(super) struct Turn {
    pub tools: bool,
    pub thinking: Thinking,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Thinking {
    Possible,
    Begun,
    Over,
}

impl Thinking {
    /// Some templates open the reasoning themselves, or close it to switch it off.
    pub(super) fn after(prompt: &str) -> Self {
        match prompt.trim_end() {
            prompt if prompt.ends_with("<think>") => Self::Begun,
            prompt if prompt.ends_with("</think>") => Self::Over,
            _ => Self::Possible,
        }
    }
}

/// What a grammar is to allow.
pub(super) struct Shape<'a> {
    /// Whether the model may answer instead of calling a tool.
    pub may_answer: bool,
    /// The names of the tools that it may call.
    pub tools: Vec<&'a str>,
    pub parallel: bool,
    pub thinking: Thinking,
    /// The id of a tag that is one token.
    pub token_id: &'a dyn Fn(&str) -> Option<u32>,
}

impl Shape<'_> {
    fn tag(&self, tag: &str) -> String {
        (self.token_id)(tag).map_or_else(|| format!("{tag:?}"), |id| format!("<[{id}]>"))
    }

    /// Whichever of the two is allowed.
    fn either(&self, answer: &str, calls: &str) -> String {
        match (self.may_answer, self.tools.is_empty()) {
            (true, true) => format!("({answer})"),
            (true, false) => format!("({answer} | {calls})"),
            (false, _) => format!("({calls})"),
        }
    }
}
