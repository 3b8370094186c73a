//! Ways to say the same in a simpler chat. All of them together leave only a user and an assistant,
//! who take turns.

use std::{collections::HashMap, mem::take};

use serde_json::{Value, json};

use crate::text::Message;

/// Stands in for a turn that nobody took. Some templates refuse an empty one.
const NO_WORDS: &str = " ";

/// They apply in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Rewrite {
    /// Each call has a turn of its own, followed by its result.
    OneCallPerTurn,
    /// What is said beside a call is a turn before it.
    TextBeforeCalls,
    CallsAsText,
    ResultsAsUser,
    /// The leading system messages become one, and any later one is the user's.
    OneSystemMessage,
    /// The system's words begin the user's next turn.
    NoSystemMessage,
    /// Turns of one speaker are joined, and one that is missing is filled in.
    Alternate,
}

/// From the one that takes a chat furthest from what the model knows.
pub(super) const BY_HARM: [Rewrite; 7] = [
    Rewrite::CallsAsText,
    Rewrite::ResultsAsUser,
    Rewrite::NoSystemMessage,
    Rewrite::Alternate,
    Rewrite::TextBeforeCalls,
    Rewrite::OneCallPerTurn,
    Rewrite::OneSystemMessage,
];

pub(super) fn apply(rewrites: &[Rewrite], messages: &[Message]) -> Vec<Message> {
    let mut rewrites = rewrites.to_vec();
    rewrites.sort();
    let rewrite = |messages, rewrite| match rewrite {
        Rewrite::OneCallPerTurn => one_call_per_turn(messages),
        Rewrite::TextBeforeCalls => text_before_calls(messages),
        Rewrite::CallsAsText => calls_as_text(messages),
        Rewrite::ResultsAsUser => results_as_user(messages),
        Rewrite::OneSystemMessage => one_system_message(messages),
        Rewrite::NoSystemMessage => no_system_message(messages),
        Rewrite::Alternate => alternate(messages),
    };
    rewrites.into_iter().fold(messages.to_vec(), rewrite)
}

fn calls(message: &Message) -> &[Value] {
    let calls = message.extra.get("tool_calls").and_then(Value::as_array);
    calls.map_or(&[], Vec::as_slice)
}

fn is_system(message: &Message) -> bool {
    matches!(message.role.as_str(), "system" | "developer")
}

fn append(text: &mut String, more: &str) {
    if !text.is_empty() && !more.is_empty() {
        text.push_str("\n\n");
    }
    text.push_str(more);
}

fn one_call_per_turn(messages: Vec<Message>) -> Vec<Message> {
    let mut rewritten = Vec::new();
    let mut messages = messages.into_iter().peekable();
    while let Some(mut message) = messages.next() {
        let calls = calls(&message).to_vec();
        if calls.len() < 2 {
            rewritten.push(message);
            continue;
        }
        let places: HashMap<_, _> = (calls.iter().map(|call| call["id"].to_string()))
            .zip(0..)
            .collect();
        let mut results = vec![Vec::new(); calls.len()];
        for in_order in 0.. {
            let Some(result) = messages.next_if(|next| next.role == "tool") else {
                break;
            };
            let id = (result.extra.get("tool_call_id")).filter(|_| places.len() == calls.len());
            let place = id.and_then(|id| places.get(&id.to_string()).copied());
            results[place.unwrap_or(in_order).min(calls.len() - 1)].push(result);
        }
        for (call, results) in calls.into_iter().zip(results) {
            message.extra.insert("tool_calls".into(), json!([call]));
            rewritten.push(std::mem::replace(&mut message, Message::assistant("")));
            rewritten.extend(results);
        }
    }
    rewritten
}

fn text_before_calls(messages: Vec<Message>) -> Vec<Message> {
    let mut rewritten = Vec::new();
    for mut message in messages {
        if !calls(&message).is_empty() && !message.content.is_empty() {
            rewritten.push(Message::assistant(take(&mut message.content)));
        }
        rewritten.push(message);
    }
    rewritten
}

fn calls_as_text(mut messages: Vec<Message>) -> Vec<Message> {
    for message in &mut messages {
        let calls = message.extra.remove("tool_calls").unwrap_or_default();
        for call in calls.as_array().into_iter().flatten() {
            let name = call["function"]["name"].as_str().unwrap_or_default();
            let arguments = match &call["function"]["arguments"] {
                Value::String(json) => json.clone(),
                arguments => arguments.to_string(),
            };
            append(
                &mut message.content,
                &format!("Tool call: {name}({arguments})"),
            );
        }
    }
    messages
}

fn results_as_user(mut messages: Vec<Message>) -> Vec<Message> {
    for message in messages.iter_mut().filter(|one| one.role == "tool") {
        *message = Message::user(format!("Tool result: {}", message.content));
    }
    messages
}

fn one_system_message(messages: Vec<Message>) -> Vec<Message> {
    let mut rewritten: Vec<Message> = Vec::new();
    for message in messages {
        match &mut rewritten[..] {
            _ if !is_system(&message) => rewritten.push(message),
            [] => rewritten.push(Message::system(message.content)),
            [first] if is_system(first) => append(&mut first.content, &message.content),
            _ => rewritten.push(Message::user(message.content)),
        }
    }
    rewritten
}

fn no_system_message(messages: Vec<Message>) -> Vec<Message> {
    let mut rewritten: Vec<Message> = Vec::new();
    let mut after_system = false;
    for message in messages {
        let from_system = is_system(&message);
        match rewritten.last_mut() {
            Some(last) if after_system && (from_system || message.role == "user") => {
                append(&mut last.content, &message.content);
            }
            _ if from_system => rewritten.push(Message::user(message.content)),
            _ => rewritten.push(message),
        }
        after_system = from_system;
    }
    rewritten
}

/// As Mistral's templates count turns: a call belongs to the assistant's, and does not end it.
fn alternate(messages: Vec<Message>) -> Vec<Message> {
    let mut rewritten: Vec<Message> = Vec::new();
    let mut users_turn = true;
    for message in messages {
        let is_user = message.role == "user";
        if !is_user && message.role != "assistant" {
            rewritten.push(message);
            continue;
        }
        let ends_turn = calls(&message).is_empty();
        if let Some(last) = rewritten.last_mut()
            && last.role == message.role
            && ends_turn
            && calls(last).is_empty()
        {
            append(&mut last.content, &message.content);
            continue;
        }
        if is_user != users_turn {
            let role = if users_turn { "user" } else { "assistant" };
            rewritten.push(Message::new(role, NO_WORDS));
        }
        users_turn = !is_user && ends_turn;
        rewritten.push(message);
    }
    for message in &mut rewritten {
        if message.role == "assistant" && message.content.is_empty() && calls(message).is_empty() {
            message.content = NO_WORDS.into();
        }
    }
    rewritten
}
