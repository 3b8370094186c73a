//! What a parser gives out.

use std::mem::take;

use serde::de::IgnoredAny;

/// The next part of an answer. No text is empty.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Event {
    Reasoning(String),
    Text(String),
    /// A call begins. It ends at the next event that is not [`Event::Arguments`].
    Call {
        name: String,
    },
    /// More of the call's JSON object, which stays unfinished if the model breaks off.
    Arguments(String),
}

impl Event {
    /// Adds it to the last of these events if that is of its kind, and otherwise after them.
    pub(crate) fn join(self, events: &mut Vec<Self>) {
        match (events.last_mut(), self) {
            (Some(Self::Reasoning(kept)), Self::Reasoning(more))
            | (Some(Self::Text(kept)), Self::Text(more))
            | (Some(Self::Arguments(kept)), Self::Arguments(more)) => kept.push_str(&more),
            (_, event) => events.push(event),
        }
    }
}

/// Collects events, without the white space that only sets a tag apart.
#[derive(Default)]
pub(super) struct Events {
    ready: Vec<Event>,
    /// White space that a tag may yet follow.
    space: String,
    after_tag: bool,
}

impl Events {
    fn push(&mut self, event: Event) {
        event.join(&mut self.ready);
    }

    pub(super) fn words(&mut self, kind: fn(String) -> Event, text: &str) {
        let text = match self.after_tag {
            true => text.trim_start(),
            false => text,
        };
        let (words, space) = text.split_at(text.trim_end().len());
        if !words.is_empty() {
            self.after_tag = false;
            let text = take(&mut self.space) + words;
            self.push(kind(text));
        }
        self.space.push_str(space);
    }

    pub(super) fn call(&mut self, name: String) {
        self.tag();
        self.push(Event::Call { name });
    }

    pub(super) fn arguments(&mut self, json: &str) {
        if !json.is_empty() {
            self.push(Event::Arguments(json.into()));
        }
    }

    pub(super) fn tag(&mut self) {
        self.space.clear();
        self.after_tag = true;
    }

    /// Ends the answer with the white space that it ended with.
    pub(super) fn flush(&mut self, kind: fn(String) -> Event) {
        let space = take(&mut self.space);
        if !space.is_empty() {
            self.push(kind(space));
        }
    }

    pub(super) fn take(&mut self) -> Vec<Event> {
        take(&mut self.ready)
    }

    /// As [`take`](Self::take), but keeps a call that may go on, and gives a broken one as text.
    pub(super) fn take_whole_calls(&mut self, last: bool) -> Vec<Event> {
        let open = match self.ready[..] {
            _ if last => 0,
            [.., Event::Call { .. }] => 1,
            [.., Event::Arguments(_)] => 2,
            _ => 0,
        };
        let mut certain = self.ready.drain(..self.ready.len() - open).peekable();
        let mut whole = Self::default();
        while let Some(event) = certain.next() {
            let arguments = certain.next_if(|next| matches!(next, Event::Arguments(_)));
            match (event, arguments) {
                (Event::Call { name }, Some(Event::Arguments(json))) => {
                    if serde_json::from_str::<IgnoredAny>(&json).is_ok() {
                        whole.call(name);
                        whole.arguments(&json);
                    } else {
                        whole.push(Event::Text(name + &json));
                    }
                }
                (Event::Call { name }, _) => whole.push(Event::Text(name)),
                (event, _) => whole.push(event),
            }
        }
        whole.ready
    }
}
