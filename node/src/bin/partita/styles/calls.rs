//! Reading a run of calls, from after the marker that opens it.

use std::mem::take;

use serde_json::Value;

use super::{
    Turn,
    events::Events,
    formats::{ARGUMENT_KEYS, Arguments, Call, CallFormat, Tags},
    literal::{Flow, Literal},
    marker::{Input, Step},
    parameter::{Parameter, Types},
};

/// The longest name of a tool or a parameter.
const MAX_NAME_BYTES: usize = 1024;

pub(super) struct Run {
    format: &'static CallFormat,
    state: State,
    /// The name of the call that is being read.
    name: String,
    /// Whether that call has been given out, so that its text can no longer be shown instead.
    announced: bool,
    /// With no marker before it, an object is a call only if it names one of the tools.
    bare: bool,
}

enum State {
    First,
    Object(Literal, String),
    Name,
    BeforeArguments,
    Json(Literal),
    /// Before a parameter, or the end of the call.
    Parameters {
        any: bool,
    },
    Key(String),
    Value(Parameter),
    End,
    Between,
}

impl Run {
    pub(super) fn new(format: &'static CallFormat, bare: bool) -> Self {
        Self {
            format,
            state: State::First,
            name: String::new(),
            announced: false,
            bare,
        }
    }

    /// Whether all that has been read is accounted for by events.
    pub(super) fn is_settled(&self) -> bool {
        self.announced
    }

    pub(super) fn step(&mut self, turn: &Turn, input: &mut Input, out: &mut Events) -> Step<Flow> {
        let format = self.format;
        match (&self.state, &format.call) {
            (State::First, _) => match input.take_after_gap(format.first)? {
                Some(_) => Ok(self.begin_call()),
                None => Ok(Flow::Broken),
            },
            (State::Between, _) => {
                match input.take_after_gap(&[format.next, format.close].concat())? {
                    Some(marker) if format.close.contains(&marker) => Ok(Flow::Done),
                    Some(_) => Ok(self.begin_call()),
                    None => Ok(Flow::Broken),
                }
            }
            (_, Call::Object) => self.object(turn, input, out),
            (State::Name, Call::Named { after_name, .. }) => self.name(after_name, input),
            (State::End, Call::Named { end, .. }) => match input.take_after_gap(&[end])? {
                Some(_) => Ok(self.go_to(State::Between)),
                None => Ok(Flow::Broken),
            },
            (_, Call::Named { arguments, end, .. }) => {
                let mut json = String::new();
                let flow = match arguments {
                    Arguments::Tagged(tags) => self.tagged(tags, end, turn, input, &mut json)?,
                    Arguments::Json | Arguments::Gemma => self.json(input, &mut json)?,
                };
                if flow != Flow::Broken && !self.announced {
                    self.announce(out);
                }
                out.arguments(&json);
                Ok(flow)
            }
        }
    }

    fn go_to(&mut self, state: State) -> Flow {
        self.state = state;
        Flow::Going
    }

    fn begin_call(&mut self) -> Flow {
        self.name.clear();
        self.announced = false;
        self.go_to(match self.format.call {
            Call::Object => State::Object(Literal::default(), String::new()),
            Call::Named { .. } => State::Name,
        })
    }

    fn announce(&mut self, out: &mut Events) {
        self.announced = true;
        out.call(self.name.clone());
    }

    fn name(&mut self, after_name: &[&'static str], input: &mut Input) -> Step<Flow> {
        let next = input.peek()?;
        if self.name.is_empty() && next.is_whitespace() {
            return input.character().map(|_| Flow::Going);
        }
        let in_name = next.is_ascii_alphanumeric() || "_-.:/".contains(next);
        let ends = !self.name.is_empty()
            && (input.take_after_gap(after_name)?).is_some_and(|end| !end.is_empty() || !in_name);
        if ends {
            return Ok(self.go_to(State::BeforeArguments));
        }
        if !in_name || self.name.len() == MAX_NAME_BYTES {
            return Ok(Flow::Broken);
        }
        self.name.push(input.character()?);
        Ok(Flow::Going)
    }

    fn json(&mut self, input: &mut Input, json: &mut String) -> Step<Flow> {
        Ok(match &mut self.state {
            State::Json(literal) => match literal.step(input, json)? {
                Flow::Done => self.go_to(State::End),
                flow => flow,
            },
            _ if input.sees(&["{"])? => self.go_to(State::Json(Literal::default())),
            _ => Flow::Broken,
        })
    }

    fn tagged(
        &mut self,
        tags: &Tags,
        end: &'static str,
        turn: &Turn,
        input: &mut Input,
        json: &mut String,
    ) -> Step<Flow> {
        let next = match &mut self.state {
            State::Parameters { any } => match input.take_after_gap(&[tags.key, end])? {
                Some(marker) if marker == end => {
                    json.push('}');
                    State::Between
                }
                Some(_) => {
                    json.extend(any.then_some(','));
                    State::Key(String::new())
                }
                None => return Ok(Flow::Broken),
            },
            State::Key(key) => {
                let Some(marker) = input.take(&[tags.string, tags.other])? else {
                    key.push(input.character()?);
                    let too_long = key.len() > MAX_NAME_BYTES;
                    return Ok(if too_long { Flow::Broken } else { Flow::Going });
                };
                if tags.padded {
                    input.peek()?;
                    input.skip_line_break();
                }
                let types = if tags.string == tags.other {
                    Types::of(turn.tools.get(&self.name).unwrap_or(&Value::Null), key)
                } else if marker == tags.string {
                    Types::string()
                } else {
                    Types::not_string()
                };
                *json += &format!("{}:", Value::from(take(key)));
                State::Value(Parameter::Undecided(types, String::new()))
            }
            State::Value(value) => match value.step(tags, end, input, json)? {
                Flow::Done => State::Parameters { any: true },
                flow => return Ok(flow),
            },
            _ if input.sees(&[tags.key, end])? => {
                json.push('{');
                State::Parameters { any: false }
            }
            _ => return Ok(Flow::Broken),
        };
        Ok(self.go_to(next))
    }

    /// Arguments that follow the name are streamed. Any other object is read whole.
    fn object(&mut self, turn: &Turn, input: &mut Input, out: &mut Events) -> Step<Flow> {
        let State::Object(literal, json) = &mut self.state else {
            return Ok(Flow::Broken);
        };
        let (start, depth) = (json.len(), literal.depth());
        let flow = literal.step(input, json)?;
        let opened = depth == 1 && literal.depth() == 2 && json.ends_with('{');
        let in_arguments = !self.name.is_empty();
        let is_tool = |name: &&str| !self.bare || turn.tools.contains_key(*name);
        if in_arguments {
            out.arguments(&json[start..]);
            if literal.depth() == 1 {
                self.name.clear();
            }
        } else if opened && !self.announced && json.len() <= 2 * MAX_NAME_BYTES {
            let call: Value = serde_json::from_str(&format!("{json}}}}}")).unwrap_or_default();
            if let Some(name) = call["name"].as_str().filter(is_tool)
                && !name.is_empty()
                && (ARGUMENT_KEYS.iter()).any(|key| json.ends_with(&format!("\"{key}\":{{")))
            {
                self.name = name.into();
                self.announce(out);
                out.arguments("{");
            }
        } else if flow == Flow::Done && !self.announced {
            let call: Value = serde_json::from_str(json).unwrap_or_default();
            let Some(name) = call["name"].as_str().filter(is_tool) else {
                return Ok(Flow::Broken);
            };
            self.name = name.into();
            self.announce(out);
            out.arguments(&arguments_of(&call));
        }
        Ok(match flow {
            Flow::Done => self.go_to(State::Between),
            flow => flow,
        })
    }
}

/// The JSON of an object's arguments, which some write as a string.
pub(super) fn arguments_of(call: &Value) -> String {
    match ARGUMENT_KEYS.iter().find_map(|key| call.get(key)) {
        Some(Value::String(json)) if !json.is_empty() => json.clone(),
        Some(Value::String(_) | Value::Null) | None => "{}".into(),
        Some(arguments) => arguments.to_string(),
    }
}
