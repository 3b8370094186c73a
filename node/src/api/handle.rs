//! The handle through which a running coordinator is used.

use std::{
    fmt,
    sync::{Arc, Weak},
};

use futures::Stream;
use kameo::actor::ActorRef;
use partita_engine::{
    Format, KvFormat, Recording, Routes, Rows, Sampler, SamplingDefaults, Tokenizer,
};
use tokio::sync::{broadcast::error::RecvError, mpsc, oneshot, watch};

use super::{
    Answer, Builder, Loaded, Prompt, Request, places::Places, reload::Reloader, stops::Stops,
};
use crate::{
    Cluster, Error, Event, Explanation, Result, Score, Status,
    coordinator::{Apply, CoordinatorActor, Explain, Record, Running, Submit},
    monitor::Monitor,
    scheduler::{Answering, RequestKind, Sequence},
};

/// The most tokens that [`Coordinator::tokenize`] gives for a text, unless the context is longer.
const MAX_COUNTED_TOKENS: usize = 1 << 20;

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
    /// How its makers say that it should be sampled. [`Request::new`] does not apply this.
    pub sampling: SamplingDefaults,
    /// What its matrices of floats were converted to, if anything.
    pub quantize: Option<Format>,
    /// How its keys and values are stored.
    pub kv_format: KvFormat,
}

/// A running coordinator and its ranks. Clones share them, and dropping the last stops them.
#[derive(Clone)]
pub struct Coordinator(Arc<Shared>);

struct Shared {
    actor: ActorRef<CoordinatorActor>,
    monitor: Arc<Monitor>,
    model: Option<ModelInfo>,
    tokenizer: Result<Tokenizer>,
    places: Places,
    /// Partita's own, so that tokenising blocks no caller's.
    runtime: tokio::runtime::Handle,
    stop: watch::Sender<bool>,
    /// `None` in a simulation.
    reloader: Option<Weak<Reloader>>,
}

impl Coordinator {
    /// The settings for a new coordinator, all at their defaults.
    pub fn builder() -> Builder {
        Builder::default()
    }

    pub(crate) fn new(
        running: &Running,
        Loaded {
            name, tokenizer, ..
        }: Loaded,
        builder: &Builder,
        stop: watch::Sender<bool>,
        reloader: Option<Weak<Reloader>>,
    ) -> Self {
        let model = running
            .home
            .workload
            .model()
            .zip(running.capacity)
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
                    sampling: model.sampling(),
                    quantize: builder.options.quantize,
                    kv_format: builder.kv_format,
                }
            });
        let places = builder
            .queue
            .saturating_add(running.capacity.map_or(0, |capacity| capacity.sequences));
        Self(Arc::new(Shared {
            actor: running.actor(),
            monitor: running.home.monitor.clone(),
            model,
            tokenizer,
            places: Places::new(places),
            runtime: tokio::runtime::Handle::current(),
            stop,
            reloader,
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

    /// The tokens that the model is given for `prompt`, which may be longer than the context. A
    /// text has up to a million tokens, or as many as the context if that is more.
    pub async fn tokenize(&self, prompt: impl Into<Prompt>) -> Result<Vec<u32>> {
        let room = self.model()?.context.max(MAX_COUNTED_TOKENS);
        self.encode(prompt.into(), room).await
    }

    /// A prompt's tokens, if there are some and at most `room`.
    async fn tokens_within(&self, prompt: Prompt, room: usize) -> Result<Vec<u32>> {
        let ids = self.encode(prompt, room).await?;
        match ids.len() {
            0 => Err(Error::Request("the prompt is empty".into())),
            tokens if tokens > room => Err(Error::ContextExceeded { tokens, room }),
            _ => Ok(ids),
        }
    }

    async fn encode(&self, prompt: Prompt, room: usize) -> Result<Vec<u32>> {
        let vocabulary = self.model()?.vocabulary;
        let ids = match prompt {
            Prompt::Tokens(ids) => ids,
            text => {
                let tokenizer = self.tokenizer()?.clone();
                let encode = move || text.encode(&tokenizer, room);
                let encoded = self.0.runtime.spawn_blocking(encode).await;
                encoded.map_err(|_| Error::Stopped)??
            }
        };
        match ids.iter().find(|&&id| id as usize >= vocabulary) {
            None => Ok(ids),
            Some(id) => Err(Error::Request(format!(
                "token id {id} is out of range: the vocabulary has {vocabulary} tokens"
            ))),
        }
    }

    async fn submit(
        &self,
        ids: Vec<u32>,
        kind: RequestKind,
        shares_prefix: bool,
        group: Option<u64>,
    ) -> Result<()> {
        let mut sequence = Sequence::new(ids, kind);
        sequence.place = Some(self.0.places.take(group)?);
        sequence.shares_prefix = shares_prefix;
        sequence.group = group;
        self.0
            .actor
            .tell(Submit(sequence))
            .await
            .map_err(|_| Error::Stopped)
    }

    /// Starts an answer. Concurrent requests share each step.
    pub async fn generate(&self, request: Request) -> Result<Answer> {
        let model = self.model()?;
        let stops = Stops::new(request.stop, request.keep_special_tokens)?;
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
                request.stop_tokens
            } else {
                [&model.stop_tokens[..], &request.stop_tokens].concat()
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
            .map(|tokenizer| tokenizer.stream(&ids));
        let asked = tokio::time::Instant::now();
        self.submit(
            ids.clone(),
            RequestKind::Answer(answering),
            request.share_prefix,
            request.group,
        )
        .await?;
        Ok(Answer {
            prompt_ids: ids,
            sampled: Some(sampled),
            text,
            stops,
            asked,
            first: None,
            generated: 0,
            coordinator: self.clone(),
        })
    }

    /// Starts the next turn of a conversation, sampled as [`Request::new`] has it.
    pub async fn chat(&self, messages: impl IntoIterator<Item = crate::Message>) -> Result<Answer> {
        self.generate(Request::new(crate::Chat::new(messages)))
            .await
    }

    /// The log-probability of each token of a text.
    pub async fn score(&self, text: impl Into<Prompt>) -> Result<Score> {
        let mut request = Request::new(text);
        request.share_prefix = false;
        self.score_prompt(request).await
    }

    /// As [`Coordinator::score`], for a request's prompt. Its `logprobs` asks for alternatives, and
    /// with `share_prefix` an answer that follows finds the prompt in the KV cache.
    pub async fn score_prompt(&self, request: Request) -> Result<Score> {
        let ids = self
            .tokens_within(request.prompt, self.model()?.context)
            .await?;
        let score = Score::of(ids.clone(), request.logprobs.unwrap_or(0));
        let (output, scored) = oneshot::channel();
        self.submit(
            ids,
            RequestKind::Score(score, output),
            request.share_prefix,
            request.group,
        )
        .await?;
        scored.await.map_err(|_| Error::Stopped)?
    }

    /// One whole grouped operation, computed by the ranks: a layer given to [`Builder::layers`], or
    /// one of the model's feed-forward layers.
    pub async fn apply(&self, layer: usize, rows: Rows, routes: Routes) -> Result<Rows> {
        let (reply, output) = oneshot::channel();
        let apply = Apply {
            layer,
            rows: rows.into(),
            routes: routes.into(),
            reply,
        };
        self.0.actor.tell(apply).await.map_err(|_| Error::Stopped)?;
        output.await.map_err(|_| Error::Stopped)?
    }

    /// Starts afresh the trace of where the time goes, on every rank that now holds weights.
    pub async fn record(&self, recording: Recording) -> Result<()> {
        Ok(self.0.actor.ask(Record(recording)).await?)
    }

    /// The trace since [`Coordinator::record`], without that of any rank that was lost since.
    pub async fn explain(&self) -> Result<Explanation> {
        Ok(self.0.actor.ask(Explain).await?)
    }

    /// Takes the ranks, shares, split and stages of `cluster` in place of those of
    /// [`Builder::cluster`]. Weights move in the background, and a rank that is gone or has other
    /// settings hands over its work first. If this fails, nothing has changed.
    pub async fn reload(&self, cluster: Cluster) -> Result<()> {
        let reloader = self.0.reloader.as_ref().and_then(Weak::upgrade);
        reloader.ok_or(Error::Stopped)?.reload(cluster).await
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
