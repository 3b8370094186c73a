//! Fitting a chat to its template, so that no part of it vanishes.
//!
//! Templates drop what they do not expect, or refuse it: a second system message, two calls in one
//! turn. So the template is first given an outline of the chat, in which each text and each call is
//! a numbered mark. If a mark is missing from the result, the chat is rewritten.

mod rewrites;

use std::{borrow::Cow, collections::HashSet};

use serde_json::{Value, json};

use self::rewrites::{BY_HARM, Rewrite};
use super::{Message, template::Failure};
use crate::{Error, Result};

/// A mark is this, a number and a letter. No template treats it specially.
const MARK: &str = "outlinemark";

/// The messages as they are if the template shows them all, and otherwise with as few rewrites as
/// make it do so.
pub(super) fn fit<'a>(
    messages: &'a [Message],
    render: impl Fn(&[Message]) -> Result<String, Failure>,
) -> Result<Cow<'a, [Message]>> {
    let outline = Outline::of(messages);
    let check = |rewrites: &[Rewrite]| {
        let text = render(&rewrites::apply(rewrites, &outline.messages))?;
        outline.find_all_in(&text).map_err(Failure::Shape)
    };
    let problem = match check(&[]) {
        Ok(()) => return Ok(messages.into()),
        Err(Failure::Other(problem)) => return Err(problem),
        Err(Failure::Shape(problem)) => problem,
    };
    let mut rewrites = BY_HARM.to_vec();
    check(&rewrites).map_err(|_| problem)?;
    for unwanted in BY_HARM {
        let mut fewer = rewrites.clone();
        fewer.retain(|&rewrite| rewrite != unwanted);
        let [before, after] =
            [&rewrites, &fewer].map(|all| rewrites::apply(all, &outline.messages));
        if before == after || check(&fewer).is_ok() {
            rewrites = fewer;
        }
    }
    Ok(rewrites::apply(&rewrites, messages).into())
}

struct Outline {
    messages: Vec<Message>,
    /// The index of the message that each mark stands in.
    owners: Vec<usize>,
}

impl Outline {
    fn of(messages: &[Message]) -> Self {
        let mut owners = Vec::new();
        let mut outlined = Vec::new();
        for (index, message) in messages.iter().enumerate() {
            let mut mark = || {
                owners.push(index);
                format!("{MARK}{}x", owners.len() - 1)
            };
            let mut copy = Message::new(&message.role, "");
            copy.extra.clone_from(&message.extra);
            if !message.content.is_empty() {
                copy.content = mark();
            }
            let calls = (copy.extra.get_mut("tool_calls")).and_then(Value::as_array_mut);
            for call in calls.into_iter().flatten() {
                if let Some(Value::Object(function)) = call.get_mut("function") {
                    function.insert("arguments".into(), json!({"text": mark()}));
                }
            }
            outlined.push(copy);
        }
        Self {
            messages: outlined,
            owners,
        }
    }

    fn find_all_in(&self, text: &str) -> Result<()> {
        let number = |after: &str| after.split('x').next()?.parse().ok();
        let found: HashSet<usize> = text.split(MARK).skip(1).filter_map(number).collect();
        match (0..self.owners.len()).find(|mark| !found.contains(mark)) {
            None => Ok(()),
            Some(mark) => Err(Error::Input(format!(
                "the model's chat template leaves out messages[{}]",
                self.owners[mark]
            ))),
        }
    }
}
