//! The grammar of a whole answer: its reasoning, its text and its calls.

use super::{
    Demands, Schema,
    lark::{Lark, Result, any_marker, any_of, literal, marker},
    literals,
    notation::Notation,
    schema::Normal,
    tagged,
    values::Name,
};
use crate::styles::{
    Calls, Thinking, Turn,
    formats::{ARGUMENT_KEYS, Arguments, Call, CallFormat, OBJECT_HEADS},
};

pub(super) struct Writer<'a> {
    lark: Lark,
    demands: &'a Demands,
    attempt: Attempt,
}

/// What a grammar gives up if the one before it does not compile.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Attempt {
    Full,
    /// Arguments are plain JSON in the schema's order.
    Ordered,
    /// Also, the tools that are not strict may have any arguments.
    Loose,
}

/// The lexemes that begin an object with its name, and with its arguments.
struct Heads {
    name: String,
    arguments: String,
}

/// The rule for one call, and that for a [bare](CallFormat::bare) one.
struct AnyCall {
    marked: String,
    bare: String,
}

struct Tool<'a> {
    name: &'a str,
    sent: &'a Schema,
    schema: Normal,
}

/// `turn` is `None` for a raw prompt, whose answer has no style.
pub(super) fn grammar(demands: &Demands, turn: Option<&Turn>, attempt: Attempt) -> Result<String> {
    let mut writer = Writer {
        lark: Lark::default(),
        demands,
        attempt,
    };
    writer.lark.keeps_order = attempt != Attempt::Full;
    let start = match turn.map(|turn| (turn, turn.style.calls)) {
        None => writer.text()?,
        Some((turn, Calls::Harmony)) => writer.harmony(turn)?,
        Some((turn, Calls::Inline(format))) => writer.inline(turn, Some(format))?,
        Some((turn, Calls::Unknown)) => writer.inline(turn, None)?,
    };
    Ok(writer.lark.finish(&start))
}

/// A grammar that compiles only if no value meets two branches of a strict tool's `oneOf`.
///
/// The grammar of calls takes `oneOf` for `anyOf`, but llguidance's JSON checks it.
pub(super) fn exclusive_unions(demands: &Demands) -> Result<Option<String>> {
    let (mut lark, mut checks) = (Lark::default(), Vec::new());
    for (_, schema) in demands.tools.iter().filter(|(_, schema)| schema.strict) {
        let normal = Normal::new(schema, &mut lark.budget)?;
        if normal.has_one_of {
            checks.push(lark.json(&normal, &normal.root)?);
        }
    }
    Ok(any_of(checks).map(|start| lark.finish(&start)))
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
        for (name, sent) in &self.demands.tools {
            let budget = &mut self.lark.budget;
            let is_held = sent.strict || self.attempt != Attempt::Loose;
            let own = is_held.then(|| Normal::new(sent, budget));
            let schema = match own {
                Some(normal) if normal.is_ok() || sent.strict => normal,
                _ => Normal::new(&Schema::any_object(), budget),
            };
            let schema = schema.map_err(|problem| format!("{name}: {problem}"))?;
            tools.push(Tool { name, sent, schema });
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

    fn allows_prose(&self) -> bool {
        self.demands.format.is_none() && (!self.demands.must_call || self.demands.preamble)
    }

    /// An answer with at least one call.
    fn runs(&mut self, format: &CallFormat) -> Result<String> {
        let AnyCall { marked: call, bare } = self.any_call(&format.call)?;
        let [first, next, close] =
            [format.first, format.next, format.close].map(|part| self.lark.markers(part));
        let rest = match self.demands.parallel && !format.next.is_empty() {
            true => format!("({next} {call})* {close}"),
            false => close,
        };
        let run = format!("{first} {call} {rest}");
        let open = match self.allows_prose() {
            true => self.lark.text_until(format.open),
            false => self.lark.markers(format.open),
        };
        let start = match format.bare && self.demands.format.is_none() {
            true => format!("({open} {run} | {bare} {rest})"),
            false => format!("{open} {run}"),
        };
        Ok(match (self.demands.parallel, self.allows_prose()) {
            (true, true) => format!("{start} ({open} {run})* TEXT?"),
            (true, false) => format!("{start} ({open} {run})* GAP?"),
            (false, _) => format!("{start} GAP?"),
        })
    }

    fn any_call(&mut self, call: &Call) -> Result<AnyCall> {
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
        let spaced = |rule| format!("GAP? {rule}");
        let mut calls = Vec::new();
        for Tool { name, sent, schema } in &tools {
            let lark = &mut self.lark;
            let arguments = match arguments {
                Arguments::Json => literals::arguments(lark, schema, Notation::Python).map(spaced),
                Arguments::Gemma => literals::arguments(lark, schema, Notation::Gemma).map(spaced),
                Arguments::Tagged(tags) => tagged::arguments(lark, tags, sent, schema),
            };
            let arguments = arguments.map_err(|problem| format!("{name}: {problem}"))?;
            let after_name = after_name.as_deref().unwrap_or_default();
            let name = lark.spaced(&format!("{} {after_name}", literal(name)));
            calls.push(format!("{name} {arguments}"));
        }
        let calls = any_of(calls).unwrap_or_default();
        let end = self.lark.markers(&[end]);
        let marked = self.lark.rule(&format!("{calls} {end}"));
        let bare = marked.clone();
        Ok(AnyCall { marked, bare })
    }

    /// `{"name": ..., "arguments": ...}` in either order, perhaps with an `id` and a `type`.
    fn any_object(&mut self, tools: &[Tool]) -> Result<AnyCall> {
        const NOTATION: Notation = Notation::Python;
        let lark = &mut self.lark;
        let mut key = |name| NOTATION.key(lark, Name::Listed(name));
        let (name_key, arguments_key) = (key("name"), ARGUMENT_KEYS.map(&mut key).join(" | "));
        let (id, kind, function) = (key("id"), key("type"), NOTATION.string("function"));
        let extra = lark.lexeme(&format!(
            r#"{id} ("\"" ID "\"" | "'" ID "'") | {kind} {function}"#
        ));
        let extras = lark.lexeme(&format!(r#"({extra} GAP? "," GAP?){{0,2}}"#));
        let after = |mark, key: &str| format!(r#"GAP? "{mark}" GAP? {extras} ({key})"#);
        let [then_name, then_arguments] =
            [&name_key, &arguments_key].map(|key| lark.lexeme(&after(",", key)));
        let (mut name_first, mut name_last) = (Vec::new(), Vec::new());
        for Tool { name, schema, .. } in tools {
            let arguments = literals::arguments(lark, schema, NOTATION);
            let arguments = arguments.map_err(|problem| format!("{name}: {problem}"))?;
            let name = lark.spaced(&NOTATION.string(name));
            let needs_none = (schema.root["required"].as_array()).is_some_and(Vec::is_empty);
            let optional = if needs_none { "?" } else { "" };
            name_first.push(format!("{name} ({then_arguments} {arguments}){optional}"));
            name_last.push(format!("{arguments} {then_name} {name}"));
        }
        let [name_first, name_last] =
            [name_first, name_last].map(|all| lark.rule(&all.join(" | ")));
        let end = lark.lazy(&format!(r#"(GAP? "," GAP? {extra}){{0,2}} GAP? "}}""#));
        let (name_heads, arguments_heads) = OBJECT_HEADS.split_at(2);
        let bare = Heads {
            name: lark.markers(name_heads),
            arguments: lark.markers(arguments_heads),
        };
        let marked = Heads {
            name: lark.lazy(&after("{", &name_key)),
            arguments: lark.lazy(&after("{", &arguments_key)),
        };
        let [marked, bare] = [marked, bare].map(|Heads { name, arguments }| {
            lark.rule(&format!(
                "({name} {name_first} | {arguments} GAP? {name_last}) {end}"
            ))
        });
        Ok(AnyCall { marked, bare })
    }

    /// A call ends the answer, so there is never more than one.
    fn harmony(&mut self, turn: &Turn) -> Result<String> {
        let kind = r#"(GAP? "<|constrain|>" GAP? "json" | GAP "json")? GAP? "<|message|>""#;
        let header = |channel: &str| format!(r#""<|channel|>" GAP? {channel}"#);
        let for_calls = header(r#"("commentary" | "analysis")"#);
        let mut endings = Vec::new();
        for Tool { name, schema, .. } in self.tools()? {
            let to = format!(r#""to=" "functions."? {}"#, literal(name));
            let addressed = format!("({for_calls} GAP {to} | {to} GAP? {for_calls}) {kind}");
            let arguments = literals::arguments(&mut self.lark, &schema, Notation::Json)?;
            endings.push(format!(
                "{} GAP? {arguments} GAP?",
                self.lark.spaced(&addressed)
            ));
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
