//! gpt-oss: a series of messages, each a header, `<|message|>` and a body. The header names a
//! channel, `analysis` for reasoning, and a recipient if the body is a call's arguments.

use std::mem::replace;

use super::{
    Turn,
    events::{Event, Events},
    literal::Strings,
    marker::{Input, Step},
};

const MESSAGE: &str = "<|message|>";
const IN_HEADER: [&str; 4] = ["<|start|>", "<|channel|>", "<|constrain|>", MESSAGE];
const ENDS: [&str; 3] = ["<|end|>", "<|call|>", "<|return|>"];

pub(super) const TAGS: [&str; 7] = {
    let ([start, channel, constrain, message], [end, call, finish]) = (IN_HEADER, ENDS);
    [start, channel, constrain, message, end, call, finish]
};

pub(super) struct Messages {
    part: Part,
    strings: Strings,
    has_tools: bool,
    json_answer: bool,
}

enum Part {
    Header { words: String, has_tag: bool },
    Reasoning,
    Text,
    Arguments,
}

const HEADER: Part = Part::Header {
    words: String::new(),
    has_tag: false,
};

impl Messages {
    pub(super) fn new(turn: &Turn) -> Self {
        Self {
            part: if turn.continued { Part::Text } else { HEADER },
            strings: Strings::default(),
            has_tools: !turn.tools.is_empty(),
            json_answer: turn.json_answer,
        }
    }

    pub(super) fn is_in_text(&self) -> bool {
        matches!(self.part, Part::Text)
    }

    pub(super) fn step(&mut self, input: &mut Input, out: &mut Events) -> Step {
        let is_json = match &mut self.part {
            Part::Header { words, has_tag } => {
                match input.take(&IN_HEADER)? {
                    Some(MESSAGE) => {
                        let header = words.clone();
                        self.part = self.body_after(&header, out);
                    }
                    Some(_) => {
                        words.push(' ');
                        *has_tag = true;
                    }
                    None => words.push(input.character()?),
                }
                return Ok(());
            }
            Part::Reasoning => false,
            Part::Text => self.json_answer,
            Part::Arguments => true,
        };
        if !(is_json && self.strings.inside) && input.take(&ENDS)?.is_some() {
            self.end(out);
            return Ok(());
        }
        let character = input.character()?;
        self.strings.push(character);
        let text = character.to_string();
        match self.part {
            Part::Reasoning => out.words(Event::Reasoning, &text),
            Part::Arguments => out.arguments(&text),
            _ => out.words(Event::Text, &text),
        }
        Ok(())
    }

    fn body_after(&self, header: &str, out: &mut Events) -> Part {
        let mut words = header.split_whitespace();
        match words.clone().find_map(|word| word.strip_prefix("to=")) {
            Some(to) if self.has_tools => {
                out.call(to.strip_prefix("functions.").unwrap_or(to).into());
                Part::Arguments
            }
            _ if words.any(|word| word == "analysis") => Part::Reasoning,
            _ => Part::Text,
        }
    }

    /// Ends a message.
    pub(super) fn end(&mut self, out: &mut Events) {
        self.strings = Strings::default();
        match replace(&mut self.part, HEADER) {
            // A model that skips the header has still said something.
            Part::Header { words, has_tag } if !has_tag && !words.contains("to=") => {
                out.words(Event::Text, &words);
            }
            Part::Reasoning => out.flush(Event::Reasoning),
            Part::Text => out.flush(Event::Text),
            Part::Header { .. } | Part::Arguments => {}
        }
    }
}
