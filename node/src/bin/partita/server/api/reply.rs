//! The answers to one request, as one JSON object or as a stream of events.

use std::future::ready;

use futures::{Stream, StreamExt, TryStreamExt, stream};
use serde_json::Value;

use crate::server::{
    error::{ApiError, Result},
    generation::{Update, Updates, Usage},
};

/// Spells a reply as one API does.
pub(super) trait Writer: Send {
    /// The memory that it keeps of the request until the reply ends.
    fn held_bytes(&self) -> usize {
        0
    }

    fn begin(&mut self, prompt_tokens: usize) -> Vec<Event>;
    fn update(&mut self, update: Update) -> Vec<Event>;
    fn end(&mut self, usage: Usage) -> Vec<Event>;
    /// Ends a stream that has begun.
    fn fail(&mut self, error: &ApiError) -> Vec<Event>;
    /// In place of all the others, with each choice as one update.
    fn whole(&mut self, choices: Vec<Update>, usage: Usage) -> Value;
}

/// A server-sent event.
pub(in crate::server) struct Event {
    pub name: Option<String>,
    pub data: String,
}

impl Event {
    pub(super) fn unnamed(data: impl ToString) -> Self {
        Self {
            name: None,
            data: data.to_string(),
        }
    }

    pub(super) fn named_by_type(data: Value) -> Self {
        Self {
            name: data["type"].as_str().map(String::from),
            data: data.to_string(),
        }
    }
}

/// Dropping it cancels the request.
pub(crate) struct Reply {
    pub(super) writer: Box<dyn Writer>,
    pub(super) updates: Updates,
    pub(super) prompt_tokens: usize,
    pub(super) usage: Usage,
}

impl Reply {
    /// Waits for every choice, and gives the reply's JSON.
    pub(crate) async fn whole(mut self) -> Result<String> {
        let mut choices = Vec::new();
        while let Some(update) = self.next_update().await? {
            choices.resize_with(choices.len().max(update.index + 1), Update::default);
            choices[update.index].append(update);
        }
        // Log-probabilities can make it many megabytes.
        let write = move || self.writer.whole(choices, self.usage).to_string();
        (tokio::task::spawn_blocking(write).await).map_err(ApiError::internal)
    }

    pub(in crate::server) fn events(mut self) -> impl Stream<Item = Event> + Send {
        let opening = self.writer.begin(self.prompt_tokens);
        let rest = stream::unfold(Some(self), |reply| async {
            let mut reply = reply?;
            Some(match reply.next_update().await {
                Ok(Some(update)) => (reply.writer.update(update), Some(reply)),
                Ok(None) => (reply.writer.end(reply.usage), None),
                Err(error) => (reply.writer.fail(&error), None),
            })
        });
        stream::once(ready(opening))
            .chain(rest)
            .flat_map(stream::iter)
    }

    async fn next_update(&mut self) -> Result<Option<Update>> {
        let update = self.updates.try_next().await?;
        if let Some(ending) = update.as_ref().and_then(|update| update.ending.as_ref()) {
            self.usage += ending.usage;
        }
        Ok(update)
    }
}
