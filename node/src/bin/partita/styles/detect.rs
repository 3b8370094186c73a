//! Telling a model's style from its chat template, which is what taught it to the model.

use partita::{Chat, Message, Tokenizer};
use serde_json::{Value, json};

use super::{
    Calls, Event, Style,
    effort::Efforts,
    formats::{CallFormat, FORMATS, HERMES, REASONINGS, THINK},
};

const QUESTION: &str = "Which?";
const TOOL: &str = "probe_tool";
const ARGUMENT: &str = "probe value";

impl Style {
    pub(crate) fn of(tokenizer: &Tokenizer) -> Self {
        let style = Self::detect(tokenizer);
        tracing::debug!("the style of tool calls is {}", style.calls.name());
        style
    }

    /// The format of calls is the one that reads back a call which the template rendered.
    fn detect(tokenizer: &Tokenizer) -> Self {
        let source = tokenizer.template_source().unwrap_or_default();
        let has_all = |texts: &[&str]| texts.iter().all(|text| source.contains(text));
        let reasoning = REASONINGS.iter().find(|one| has_all(&one.markers()));
        let is_harmony = has_all(&["<|channel|>", "<|message|>"]);
        let efforts = match is_harmony {
            true => Efforts::of_harmony(),
            false => Efforts::of(tokenizer),
        };
        let shows_null = shows_null(tokenizer);
        let style = |calls, shows_calls| Self {
            tokenizer: tokenizer.clone(),
            reasoning: reasoning.unwrap_or(&THINK),
            calls,
            shows_calls,
            shows_null,
            efforts: efforts.clone(),
        };
        if is_harmony {
            return style(Calls::Harmony, true);
        }
        let mut known = FORMATS.iter().map(|one| style(Calls::Inline(one), true));
        if let Some(style) = known.find(Self::reads_own_call) {
            return style;
        }
        let rendered = style(Calls::Inline(&HERMES), true).render(&mut probe(true));
        let rendered = rendered.unwrap_or_default();
        let shows_calls = rendered.contains(ARGUMENT);
        let is_named =
            |one: &&CallFormat| !shows_calls && !one.signs.is_empty() && has_all(one.signs);
        match FORMATS.iter().find(is_named) {
            Some(format) => style(Calls::Inline(format), false),
            None if has_json_in_tags(&rendered) => style(Calls::Inline(&HERMES), shows_calls),
            None => style(Calls::Unknown, true),
        }
    }

    /// Whether the template tells the model of its tools.
    pub(super) fn shows_tools(&self) -> bool {
        let rendered = self.tokenizer.render_verbatim(&probe(false));
        rendered.is_ok_and(|text| text.contains(TOOL))
    }

    fn render(&self, chat: &mut Chat) -> Option<String> {
        super::history::prepare_messages(self, chat);
        self.tokenizer.render_verbatim(chat).ok()
    }

    fn reads_own_call(&self) -> bool {
        let (Some(prompt), Some(whole)) = (
            self.render(&mut probe(false)),
            self.render(&mut probe(true)),
        ) else {
            return false;
        };
        let after_question = whole.rsplit(QUESTION).next();
        let answer = whole.strip_prefix(&prompt).or(after_question);
        let Ok(mut turn) = self.prepare(&mut probe(false)) else {
            return false;
        };
        turn.thinking = super::Thinking::Over;
        let events = turn.parser().push_text(answer.unwrap_or_default(), true);
        events.windows(2).any(|pair| match pair {
            [Event::Call { name }, Event::Arguments(json)] => {
                name == TOOL
                    && serde_json::from_str::<Value>(json).is_ok_and(|it| it == arguments())
            }
            _ => false,
        })
    }
}

/// Hermes' templates take the name of a type that they do not know for a list of types.
fn shows_null(tokenizer: &Tokenizer) -> bool {
    let mut chat = probe(false);
    chat.tools[0]["function"]["parameters"]["properties"]["count"]["type"] = "null".into();
    tokenizer.render_verbatim(&chat).is_ok() || tokenizer.render_verbatim(&probe(false)).is_err()
}

/// Some templates, such as SmolLM3's, ask for JSON in `<tool_call>` tags and never render one so.
fn has_json_in_tags(rendered: &str) -> bool {
    let mut tagged = rendered.split("<tool_call>").skip(1);
    tagged.any(|after| {
        after
            .split('<')
            .next()
            .is_some_and(|text| text.contains("{\""))
    })
}

fn arguments() -> Value {
    json!({"count": 2, "text": ARGUMENT})
}

/// A question for one tool, and perhaps its call and the result.
fn probe(answered: bool) -> Chat {
    let properties = json!({
        "count": {"type": "integer", "description": "A count"},
        "text": {"type": "string", "description": "A text"},
    });
    let parameters = json!({"type": "object", "properties": properties, "required": ["text"]});
    let function = json!({"name": TOOL, "description": "A tool", "parameters": parameters});
    let mut chat = Chat::new([Message::user(QUESTION)]);
    chat.tools = vec![json!({"type": "function", "function": function})];
    for token in ["bos_token", "eos_token"] {
        chat.variables.insert(token.into(), "".into());
    }
    if answered {
        let (mut call, mut result) = (Message::assistant(""), Message::new("tool", "Done"));
        let function = json!({"name": TOOL, "arguments": arguments()});
        let calls = json!([{"id": "call00001", "type": "function", "function": function}]);
        call.extra.insert("tool_calls".into(), calls);
        result
            .extra
            .insert("tool_call_id".into(), "call00001".into());
        chat.messages.extend([call, result]);
    }
    chat
}
