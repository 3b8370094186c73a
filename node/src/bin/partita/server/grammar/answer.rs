//! The grammar of a whole answer: its reasoning, its text and its calls.

use serde_json::Value;

use super::{
    Demands, Schema, gemma,
    lark::{Lark, Result, any_marker, any_of, literal, marker},
    schema::Normal,
    tagged,
};
use crate::styles::{
    Calls, Thinking, Turn,
    formats::{Arguments, Call, CallFormat, OBJECT_HEADS},
};

pub(super) struct Writer<'a> {
    lark: Lark,
    demands: &'a Demands,
    /// Whether the tools that are not strict may have any arguments.
    loose: bool,
}

struct Tool<'a> {
    name: &'a str,
    schema: Normal,
}

/// `turn` is `None` for a raw prompt, whose answer has no style.
pub(super) fn grammar(demands: &Demands, turn: Option<&Turn>, loose: bool) -> Result<String> {
    let mut writer = Writer {
        lark: Lark::default(),
        demands,
        loose,
    };
    let start = match turn.map(|turn| (turn, turn.style.calls)) {
        None => writer.text()?,
        Some((turn, Calls::Harmony)) => writer.harmony(turn)?,
        Some((turn, Calls::Inline(format))) => writer.inline(turn, Some(format))?,
        Some((turn, Calls::Unknown)) => writer.inline(turn, None)?,
    };
    Ok(writer.lark.finish(&start))
}

impl<'a> Writer<'a> {
    /// An answer that is no call.
    fn text(&mut self) -> Result<String> {
        let Some(schema) = &self.demands.format else {
            return Ok("TEXT?".into());
        };
        let normal = Normal::new(schema, &mut self.lark.budget)?;
        self.lark.json(&normal, &normal.root)
    }

    fn tools(&mut self) -> Result<Vec<Tool<'a>>> {
        let mut tools = Vec::new();
        for (name, schema) in &self.demands.tools {
            let budget = &mut self.lark.budget;
            let own = (schema.strict || !self.loose).then(|| Normal::new(schema, budget));
            let schema = match own {
                Some(normal) if normal.is_ok() || schema.strict => normal,
                _ => Normal::new(&Schema::any_object(), budget),
            };
            let schema = schema.map_err(|problem| format!("{name}: {problem}"))?;
            tools.push(Tool { name, schema });
        }
        Ok(tools)
    }

    fn inline(&mut self, turn: &Turn, format: Option<&CallFormat>) -> Result<String> {
        let tags = turn.style.reasoning;
        let thought = self.lark.text_until(&[tags.close]);
        let reasoning = match turn.thinking {
            Thinking::Possible => format!("({} {thought})?", self.lark.markers(&[tags.open])),
            Thinking::Begun => thought,
            Thinking::Over => String::new(),
        };
        let mut bodies = Vec::new();
        if !self.demands.must_call {
            let text = self.text()?;
            let is_json = self.demands.format.is_some();
            bodies.push(if is_json {
                format!("GAP? {text}")
            } else {
                text
            });
        }
        if let Some(format) = format.filter(|_| !self.demands.tools.is_empty()) {
            bodies.push(self.runs(format)?);
        }
        let body = any_of(bodies).ok_or("there is no tool to call")?;
        Ok(match tags.wrapper {
            Some([open, close]) if !self.allows_prose() && turn.thinking != Thinking::Over => {
                let [open, close] = [open, close].map(|tag| self.lark.markers(&[tag]));
                let thought = reasoning.trim_end_matches('?');
                format!("{reasoning} {body} | {thought} {open} {body} {close}")
            }
            _ => format!("{reasoning} {body}"),
        })
    }

    /// A model that must call, and may talk first, might never stop talking.
    fn allows_prose(&self) -> bool {
        !self.demands.must_call && self.demands.format.is_none()
    }

    /// An answer with at least one call.
    fn runs(&mut self, format: &CallFormat) -> Result<String> {
        let call = self.any_call(&format.call)?;
        let [first, next, close] =
            [format.first, format.next, format.close].map(|part| self.lark.markers(part));
        let run = match self.demands.parallel && !format.next.is_empty() {
            true => format!("{first} {call} ({next} {call})* {close}"),
            false => format!("{first} {call} {close}"),
        };
        let open = match self.allows_prose() {
            true => self.lark.text_until(format.open),
            false => self.lark.markers(format.open),
        };
        let is_bare = format.bare && self.demands.format.is_none();
        let start = format!("{open}{} {run}", if is_bare { "?" } else { "" });
        Ok(match (self.demands.parallel, self.allows_prose()) {
            (true, true) => format!("{start} ({open} {run})* TEXT?"),
            (true, false) => format!("{start} ({open} {run})* GAP?"),
            (false, _) => format!("{start} GAP?"),
        })
    }

    fn any_call(&mut self, call: &Call) -> Result<String> {
        let tools = self.tools()?;
        let Call::Named {
            after_name,
            arguments,
            end,
        } = call
        else {
            return self.any_object(&tools);
        };
        let after_name = any_marker(after_name).map(|after| format!("GAP? {after}"));
        let mut calls = Vec::new();
        for Tool { name, schema } in &tools {
            let lark = &mut self.lark;
            let arguments = match arguments {
                Arguments::Json => (lark.json(schema, &schema.root)).map(|it| format!("GAP? {it}")),
                Arguments::Gemma => gemma::arguments(lark, schema),
                Arguments::Tagged(tags) => tagged::arguments(lark, tags, schema),
            };
            let arguments = arguments.map_err(|problem| format!("{name}: {problem}"))?;
            let after_name = after_name.as_deref().unwrap_or_default();
            let name = lark.spaced(&format!("{} {after_name}", literal(name)));
            calls.push(format!("{name} {arguments}"));
        }
        let calls = any_of(calls).unwrap_or_default();
        let end = self.lark.markers(&[end]);
        Ok(self.lark.rule(&format!("{calls} {end}")))
    }

    /// `{"name": ..., "arguments": ...}`, in either order.
    fn any_object(&mut self, tools: &[Tool]) -> Result<String> {
        let lark = &mut self.lark;
        let (name_heads, arguments_heads) = OBJECT_HEADS.split_at(2);
        let arguments_keys = any_marker(&[r#", "arguments" :"#, r#", "parameters" :"#]);
        let arguments_key = lark.spaced(&format!("{} GAP?", arguments_keys.unwrap_or_default()));
        let name_key = lark.markers(&[r#", "name" :"#]);
        let (mut name_first, mut name_last) = (Vec::new(), Vec::new());
        for Tool { name, schema } in tools {
            let name = lark.spaced(&literal(&Value::from(*name).to_string()));
            let arguments = lark.json(schema, &schema.root)?;
            let needs_none = schema.root["required"]
                .as_array()
                .is_some_and(Vec::is_empty);
            let optional = if needs_none { "?" } else { "" };
            name_first.push(format!("{name} ({arguments_key} {arguments}){optional}"));
            name_last.push(format!("{arguments} {name_key} {name}"));
        }
        let [name_first, name_last] = [name_first, name_last].map(|all| all.join(" | "));
        let [name_head, arguments_head] = [name_heads, arguments_heads].map(|it| lark.markers(it));
        let end = lark.markers(&["}", r#", "id" : "*" }"#]);
        Ok(lark.rule(&format!(
            "({name_head} ({name_first}) | {arguments_head} GAP? ({name_last})) {end}"
        )))
    }

    /// A call ends the answer, so there is never more than one.
    fn harmony(&mut self, turn: &Turn) -> Result<String> {
        let kind = r#"(GAP? "<|constrain|>" GAP? "json" | GAP "json")? GAP? "<|message|>""#;
        let header = |channel: &str| format!(r#""<|channel|>" GAP? {channel}"#);
        let for_calls = header(r#"("commentary" | "analysis")"#);
        let mut endings = Vec::new();
        for Tool { name, schema } in self.tools()? {
            let to = literal(&format!("to=functions.{name}"));
            let addressed = format!("({for_calls} GAP {to} | {to} GAP? {for_calls}) {kind}");
            let arguments = self.lark.json(&schema, &schema.root)?;
            endings.push(format!("{} {arguments}", self.lark.spaced(&addressed)));
        }
        let text = self.text()?;
        if !self.demands.must_call {
            let last = self
                .lark
                .spaced(&format!("{} {kind}", header(r#""final""#)));
            endings.push(format!("{last} {text}"));
        }
        let channels = match self.allows_prose() {
            true => for_calls,
            false => header(r#""analysis""#),
        };
        let note = self
            .lark
            .spaced(&format!(r#"{channels} GAP? "<|message|>""#));
        let next = self.lark.spaced(&marker("<|start|> assistant"));
        let rest = format!("{} {next}", self.lark.text_until(&["<|end|>"]));
        let times = if self.allows_prose() { "*" } else { "?" };
        let messages = format!("({note} {rest}){times} ({})", endings.join(" | "));
        Ok(match (turn.thinking, self.demands.must_call) {
            (Thinking::Over, false) => text,
            (Thinking::Over, true) => format!("{rest} {messages}"),
            _ => messages,
        })
    }
}
