//! The handle through which a running coordinator is used.

use std::{fmt, sync::Arc};

use futures::Stream;
use kameo::actor::ActorRef;
use partita_engine::{Recording, Routes, Rows, Sampler, Tokenizer};
use tokio::sync::{Semaphore, broadcast::error::RecvError, mpsc, oneshot, watch};

use super::{stops::Stops, *};
use crate::{
    Error, Result,
    coordinator::{Apply, CoordinatorActor, Explain, Monitor, Record, Running, Setup, Submit},
    scheduler::{Answering, Goal, Sequence},
};

/// No token of a real vocabulary is longer on average, so a longer text is refused untokenised.
const MAX_BYTES_PER_TOKEN: usize = 256;

/// What a coordinator's model is like.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ModelInfo {
    /// The name or path that it was asked for by.
    pub name: String,
    /// Its family, such as `granitemoe`.
    pub family: String,
    /// The number of token ids.
    pub vocabulary: usize,
    /// The longest sequence that this coordinator takes.
    pub context: usize,
    /// The tokens that end an answer.
    pub stop_tokens: Vec<u32>,
}

/// A running coordinator and its ranks. Clones share them, and dropping the last stops them.
#[derive(Clone)]
pub struct Coordinator(Arc<Shared>);

struct Shared {
    actor: ActorRef<CoordinatorActor>,
    monitor: Arc<Monitor>,
    model: Option<ModelInfo>,
    tokenizer: Result<Tokenizer>,
    places: Arc<Semaphore>,
    /// Partita's own, so that tokenising blocks no caller's.
    runtime: tokio::runtime::Handle,
    stop: watch::Sender<bool>,
}

impl Coordinator {
    /// The settings for a new coordinator, all at their defaults.
    pub fn builder() -> Builder {
        Builder::default()
    }

    pub(crate) fn new(
        setup: &Setup,
        running: &Running,
        Loaded {
            name, tokenizer, ..
        }: Loaded,
        queue: usize,
        stop: watch::Sender<bool>,
    ) -> Self {
        let model = setup
            .workload
            .model()
            .zip(setup.capacity())
            .map(|(model, capacity)| {
                let mut stop_tokens = model.stop_tokens().to_vec();
                stop_tokens.extend(tokenizer.iter().flat_map(Tokenizer::stop_tokens));
                stop_tokens.sort_unstable();
                stop_tokens.dedup();
                let (family, vocabulary) = (model.family().into(), model.vocabulary());
                ModelInfo {
                    name,
                    family,
                    vocabulary,
                    context: capacity.context,
                    stop_tokens,
                }
            });
        let places =
            queue.saturating_add(setup.capacity().map_or(0, |capacity| capacity.sequences));
        Self(Arc::new(Shared {
            actor: running.actor.clone(),
            monitor: setup.monitor.clone(),
            model,
            tokenizer,
            places: Arc::new(Semaphore::new(places.min(Semaphore::MAX_PERMITS))),
            runtime: tokio::runtime::Handle::current(),
            stop,
        }))
    }

    /// The model, unless the coordinator was given plain layers.
    pub fn model(&self) -> Result<&ModelInfo> {
        let none = || Error::Request("this coordinator has layers, but no model".into());
        self.0.model.as_ref().ok_or_else(none)
    }

    /// The model's tokenizer, or why there is none.
    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        self.0.tokenizer.as_ref().map_err(Error::clone)
    }

    /// The tokens that the model is given for `prompt`.
    pub async fn tokenize(&self, prompt: impl Into<Prompt>) -> Result<Vec<u32>> {
        let (
            prompt,
            ModelInfo {
                vocabulary,
                context,
                ..
            },
        ) = (prompt.into(), self.model()?);
        let bytes = match &prompt {
            Prompt::Text(text) => text.len(),
            Prompt::Chat(chat) => chat
                .messages
                .iter()
                .map(|message| message.content.len())
                .sum(),
            Prompt::Tokens(_) => 0,
        };
        if bytes / MAX_BYTES_PER_TOKEN > *context {
            return Err(Error::Request(format!(
                "a prompt of {bytes} bytes is far longer than the context of {context} tokens"
            )));
        }
        let ids = match prompt {
            Prompt::Tokens(ids) => ids,
            Prompt::Text(text) => {
                self.encode(move |tokenizer| tokenizer.encode(&text))
                    .await?
            }
            Prompt::Chat(chat) => {
                self.encode(move |tokenizer| tokenizer.encode_chat(&chat))
                    .await?
            }
        };
        match ids.iter().find(|&&id| id as usize >= *vocabulary) {
            None => Ok(ids),
            Some(id) => Err(Error::Request(format!(
                "token id {id} is out of range: the vocabulary has {vocabulary} tokens"
            ))),
        }
    }

    async fn encode(
        &self,
        encode: impl FnOnce(Tokenizer) -> partita_engine::Result<Vec<u32>> + Send + 'static,
    ) -> Result<Vec<u32>> {
        let tokenizer = self.tokenizer()?.clone();
        let encoded = self.0.runtime.spawn_blocking(move || encode(tokenizer));
        encoded
            .await
            .map_err(|_| Error::Stopped)?
            .map_err(|cause| Error::Request(cause.to_string()))
    }

    /// A prompt's tokens, if there are some and at most `room`.
    async fn tokens_within(&self, prompt: Prompt, room: usize) -> Result<Vec<u32>> {
        let ids = self.tokenize(prompt).await?;
        match ids.len() {
            0 => Err(Error::Request("the prompt is empty".into())),
            tokens if tokens > room => Err(Error::ContextExceeded { tokens, room }),
            _ => Ok(ids),
        }
    }

    async fn submit(&self, ids: Vec<u32>, goal: Goal, shares_prefix: bool) -> Result<()> {
        let place = self
            .0
            .places
            .clone()
            .try_acquire_owned()
            .map_err(|_| Error::Busy)?;
        let sequence = Sequence::new(ids, goal, shares_prefix, Some(place));
        self.0
            .actor
            .tell(Submit(sequence))
            .await
            .map_err(|_| Error::Stopped)
    }

    /// Starts an answer. Concurrent requests share each step.
    pub async fn generate(&self, request: Request) -> Result<Answer> {
        let model = self.model()?;
        let stops = Stops::new(request.stop)?;
        if request.max_tokens == Some(0) {
            return Err(Error::Request(
                "the most tokens to generate must be at least 1".into(),
            ));
        }
        let ids = self
            .tokens_within(request.prompt, model.context - 1)
            .await?;
        let sampler = Sampler::new(&request.sampling, &ids, model.vocabulary);
        let (output, sampled) = mpsc::unbounded_channel();
        let answering = Answering {
            sampler: sampler.map_err(|cause| Error::Request(cause.to_string()))?,
            constraint: request.constraint,
            logprobs: request.logprobs,
            stop_tokens: if request.ignore_stop_tokens {
                vec![]
            } else {
                model.stop_tokens.clone()
            },
            max_length: ids
                .len()
                .saturating_add(request.max_tokens.unwrap_or(usize::MAX))
                .min(model.context),
            output,
        };
        let text = self
            .tokenizer()
            .ok()
            .map(|tokenizer| match request.keep_special_tokens {
                true => tokenizer.stream(&ids).keeping_special_tokens(),
                false => tokenizer.stream(&ids),
            });
        let asked = tokio::time::Instant::now();
        self.submit(ids.clone(), Goal::Answer(answering), request.share_prefix)
            .await?;
        Ok(Answer {
            prompt_ids: ids,
            sampled: Some(sampled),
            text,
            stops,
            asked,
            first: None,
            generated: 0,
            _coordinator: self.clone(),
        })
    }

    /// Starts the next turn of a conversation, sampled as [`Request::new`] has it.
    pub async fn chat(&self, messages: impl IntoIterator<Item = crate::Message>) -> Result<Answer> {
        self.generate(Request::new(crate::Chat::new(messages)))
            .await
    }

    /// The model's opinion of each token of a text.
    pub async fn score(&self, text: impl Into<Prompt>) -> Result<Score> {
        let ids = self
            .tokens_within(text.into(), self.model()?.context)
            .await?;
        let score = Score {
            ids: ids.clone(),
            logprobs: Vec::new(),
            argmax: Vec::new(),
        };
        let (output, scored) = oneshot::channel();
        self.submit(ids, Goal::Score(score, output), false).await?;
        scored.await.map_err(|_| Error::Stopped)?
    }

    /// One whole grouped operation, computed by the ranks: a layer given to [`Builder::layers`], or
    /// one of the model's feed-forward layers.
    pub async fn apply(&self, layer: usize, rows: Rows, routes: Routes) -> Result<Rows> {
        Ok(self
            .0
            .actor
            .ask(Apply {
                layer,
                rows,
                routes,
            })
            .await?)
    }

    /// Starts afresh the account of where the time goes, on every rank that now holds weights.
    pub async fn record(&self, recording: Recording) -> Result<()> {
        Ok(self.0.actor.ask(Record(recording)).await?)
    }

    /// The account since [`Coordinator::record`], without that of any rank that was lost since.
    pub async fn explain(&self) -> Result<Explanation> {
        Ok(self.0.actor.ask(Explain).await?)
    }

    /// How the cluster is doing. It does not wait for a step to end.
    pub fn status(&self) -> Status {
        self.0.monitor.status()
    }

    /// What happens to the cluster from now on. A reader that falls far behind misses the oldest.
    pub fn events(&self) -> impl Stream<Item = Event> + Send + Unpin + use<> {
        Box::pin(futures::stream::unfold(
            self.0.monitor.subscribe(),
            async |mut events| {
                loop {
                    match events.recv().await {
                        Ok(event) => return Some((event, events)),
                        Err(RecvError::Lagged(_)) => {}
                        Err(RecvError::Closed) => return None,
                    }
                }
            },
        ))
    }

    /// Ends every request, stops the ranks and waits for that. Other handles then fail.
    pub async fn shutdown(&self) {
        self.0.stop.send_replace(true);
        self.0.stop.closed().await;
    }
}

impl fmt::Debug for Coordinator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Coordinator")
            .field("model", &self.0.model)
            .finish_non_exhaustive()
    }
}
