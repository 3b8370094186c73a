//! From a [`Query`] to a stream of [`Update`]s, whichever API it came through.

mod choice;
mod echo;
mod fill_in;
mod offsets;
mod prepare;
mod query;
mod tools;
mod update;

use std::{
    future::ready,
    sync::{Arc, OnceLock},
    time::Instant,
};

use futures::{
    StreamExt, TryStreamExt,
    future::try_join_all,
    stream::{self, BoxStream, select_all},
};
use partita::{Coordinator, ModelInfo, Tokenizer};

use self::{
    choice::{Choice, Progress},
    offsets::Offsets,
};
pub(super) use self::{
    prepare::Prepared,
    query::{Input, Options, Query},
    tools::{Tool, ToolChoice, Tools},
    update::{Ending, Logprob, StopReason, Update, Usage},
};
use super::{
    error::Result,
    grammar::{Grammar, Grammars},
    metrics::Metrics,
};
pub(super) use crate::styles::Event as Piece;
use crate::styles::{Style, Turn};

/// Those of all a query's choices, as they come. Dropping the stream cancels the query.
pub(super) type Updates = BoxStream<'static, Result<Update>>;

/// A coordinator, with what it takes to read and to constrain its model's answers.
pub(super) struct Generator {
    pub coordinator: Coordinator,
    pub model: ModelInfo,
    pub tokenizer: Tokenizer,
    pub metrics: Metrics,
    style: Style,
    /// Takes a moment and some memory, so it waits for the first request that needs it.
    grammars: OnceLock<Result<Grammars, String>>,
}

impl Generator {
    pub(super) fn new(coordinator: &Coordinator, tokenizer: Tokenizer) -> partita::Result<Self> {
        Ok(Self {
            coordinator: coordinator.clone(),
            model: coordinator.model()?.clone(),
            metrics: Metrics::new(),
            style: Style::of(&tokenizer),
            tokenizer,
            grammars: OnceLock::new(),
        })
    }

    /// Queues every choice, all in one place of the queue. The request came at `asked`.
    pub(super) async fn start(
        self: &Arc<Self>,
        query: Prepared,
        asked: Instant,
    ) -> Result<Updates> {
        let (options, group) = (Arc::new(query.options), rand::random());
        let echoed = query.prompts.iter().filter(|_| query.echo);
        let echoes = echoed.map(|prompt| self.echo(prompt, options.request(prompt, 0, group)));
        let echoes = try_join_all(echoes.collect::<Vec<_>>()).await?;
        let mut choices = Vec::new();
        for index in 0..query.prompts.len() * options.choices {
            let prompt = &query.prompts[index / options.choices];
            let mut opening = echoes
                .get(index / options.choices)
                .cloned()
                .unwrap_or_default();
            opening.index = index;
            if options.max_tokens == Some(0) {
                opening.ending = Some(Ending::of_echo(prompt, index % options.choices));
                choices.push(stream::once(ready(Ok(opening))).boxed());
                continue;
            }
            let mut request = options.request(prompt, index % options.choices, group);
            request.constraint = query.grammar.as_ref().map(Grammar::for_one_answer);
            request.keep_special_tokens = query.turn.is_some();
            let offsets = |_| Offsets::new(&self.tokenizer, prompt, opening.text().chars().count());
            let mut choice = Choice {
                generator: self.clone(),
                options: options.clone(),
                index,
                parser: query.turn.as_ref().map(Turn::parser),
                offsets: options.logprobs.map(offsets),
                echo: query.echo,
                asked: Some(asked),
                progress: Progress::default(),
            };
            let answer = self.coordinator.generate(request).await?;
            let updates = answer.map(move |delta| Ok(choice.update(delta?)));
            choices.push(stream::once(ready(Ok(opening))).chain(updates).boxed());
            // Copying long prompts for many choices must not hold up other clients.
            tokio::task::yield_now().await;
        }
        let updates = select_all(choices).try_filter(|update| ready(!update.is_empty()));
        Ok(updates.boxed())
    }
}
