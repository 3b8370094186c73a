//! Splitting an answer into its parts as it streams, wherever its tokens cut it.

use std::mem::take;

use partita::Delta;

use super::{
    Calls, Thinking, Turn,
    calls::Run,
    events::{Event, Events},
    formats::{CallFormat, OBJECT_HEADS},
    harmony::Messages,
    literal::{Flow, Strings},
    marker::{Input, Step},
};

pub(crate) struct Parser {
    turn: Turn,
    state: State,
    /// Text that may turn out to begin a marker.
    held: String,
    events: Events,
}

enum State {
    /// Nothing but white space so far.
    Start {
        may_reason: bool,
    },
    Reasoning,
    Text(Strings),
    /// With the text that is shown after all if it turns out to be no call.
    Calls(Run, String),
    Harmony(Messages),
}

impl Parser {
    pub(super) fn new(turn: Turn) -> Self {
        let mut events = Events::default();
        let state = match (turn.style.calls, turn.thinking) {
            (Calls::Harmony, _) => State::Harmony(Messages::new(&turn)),
            (_, Thinking::Begun) => State::Reasoning,
            (_, thinking) => State::Start {
                may_reason: thinking == Thinking::Possible,
            },
        };
        if turn.thinking == Thinking::Begun && !turn.continued {
            events.tag();
        }
        Self {
            turn,
            state,
            held: String::new(),
            events,
        }
    }

    /// The events that this token makes certain.
    pub(crate) fn push(&mut self, delta: &Delta) -> Vec<Event> {
        let (style, id) = (&self.turn.style, delta.token.id);
        let last = delta.finish.is_some();
        if style.tokenizer.is_special(id) && !style.uses_token(id) {
            let stray = String::from_utf8_lossy(style.tokenizer.token_bytes(id));
            let text = delta.text.replace(&*stray, "");
            return self.push_text(&text, last);
        }
        self.push_text(&delta.text, last)
    }

    /// `last` holds nothing back.
    pub(crate) fn push_text(&mut self, text: &str, last: bool) -> Vec<Event> {
        let text = take(&mut self.held) + text;
        let mut input = Input { rest: &text, last };
        while !input.rest.is_empty() {
            let mut ahead = input;
            match self.step(&mut ahead) {
                Ok(()) => input = ahead,
                Err(_) => break,
            }
        }
        self.held = input.rest.into();
        if last {
            self.end();
        }
        match self.turn.whole_calls {
            true => self.events.take_whole_calls(last),
            false => self.events.take(),
        }
    }

    /// Whether the answer is outside its reasoning and its calls.
    pub(crate) fn is_in_text(&self) -> bool {
        match &self.state {
            State::Start { .. } | State::Text(_) => true,
            State::Reasoning | State::Calls(..) => false,
            State::Harmony(messages) => messages.is_in_text(),
        }
    }

    /// Reads a character or a marker. If it needs more text, it has changed nothing.
    fn step(&mut self, input: &mut Input) -> Step {
        let reasoning = self.turn.style.reasoning;
        let format = self.call_format();
        let before = input.rest;
        match &mut self.state {
            State::Harmony(messages) => messages.step(input, &mut self.events)?,
            State::Start { .. } if input.peek()?.is_whitespace() => {
                self.show(Event::Text, input.character()?);
            }
            State::Start { may_reason: true } if input.take(&[reasoning.open])?.is_some() => {
                self.events.tag();
                self.state = State::Reasoning;
            }
            State::Start { .. } => {
                self.state = match format.filter(|format| format.bare && !self.turn.json_answer) {
                    Some(format) if input.sees(&OBJECT_HEADS)? => {
                        State::Calls(Run::new(format, true), String::new())
                    }
                    _ => State::Text(Strings::default()),
                };
            }
            State::Reasoning if input.take(&[reasoning.close])?.is_some() => {
                self.events.tag();
                self.turn.thinking = Thinking::Over;
                self.state = State::Start { may_reason: false };
            }
            State::Reasoning => self.show(Event::Reasoning, input.character()?),
            State::Text(strings) => {
                let wrapper = (reasoning.wrapper).filter(|_| self.turn.thinking == Thinking::Over);
                if !(self.turn.json_answer && strings.inside) {
                    if let Some(format) = format
                        && input.take(format.open)?.is_some()
                    {
                        let marker = &before[..before.len() - input.rest.len()];
                        self.state = State::Calls(Run::new(format, false), marker.into());
                        return Ok(());
                    }
                    if let Some(wrapper) = wrapper
                        && input.take(&wrapper)?.is_some()
                    {
                        self.events.tag();
                        return Ok(());
                    }
                }
                let character = input.character()?;
                strings.push(character);
                self.show(Event::Text, character);
            }
            State::Calls(run, text) => {
                let flow = run.step(&self.turn, input, &mut self.events)?;
                match run.is_settled() {
                    true => text.clear(),
                    false => text.push_str(&before[..before.len() - input.rest.len()]),
                }
                if flow != Flow::Going {
                    self.events.words(Event::Text, text);
                    self.state = State::Text(Strings::default());
                }
            }
        }
        Ok(())
    }

    /// Without tools, a call is text like any other.
    fn call_format(&self) -> Option<&'static CallFormat> {
        match self.turn.style.calls {
            Calls::Inline(format) if !self.turn.tools.is_empty() => Some(format),
            _ => None,
        }
    }

    fn show(&mut self, kind: fn(String) -> Event, character: char) {
        self.events.words(kind, character.encode_utf8(&mut [0; 4]));
    }

    fn end(&mut self) {
        match &mut self.state {
            State::Harmony(messages) => messages.end(&mut self.events),
            State::Reasoning => self.events.flush(Event::Reasoning),
            State::Calls(run, text) if !run.is_settled() => {
                self.events.words(Event::Text, &(take(text) + &self.held));
                self.events.flush(Event::Text);
            }
            _ => self.events.flush(Event::Text),
        }
    }
}
