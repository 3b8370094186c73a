//! From a request's JSON to its reply's, whatever carries them.

pub(super) mod anthropic;
mod conversation;
mod fields;
pub(crate) mod json;
pub(super) mod openai;
mod options;
mod reply;
mod responses;
mod schemas;
mod tokens;
mod workers;

use std::{
    sync::Arc,
    time::{Instant, SystemTime},
};

use partita::Coordinator;
use serde_json::{Value, json};

pub(super) use self::reply::Event;
use self::{
    fields::{Fields, Ignored},
    reply::{Reply, Writer},
    responses::Store,
    workers::Workers,
};
use super::{
    error::Result,
    generation::{Generator, Prepared, Query, Usage},
};

/// A path that generates text.
#[derive(Clone, Copy)]
pub(crate) struct Endpoint {
    pub path: &'static str,
    read: fn(&Service, &mut Fields) -> Result<Translated>,
}

pub(crate) const ENDPOINTS: [Endpoint; 4] = [
    Endpoint {
        path: "/v1/chat/completions",
        read: openai::read_chat,
    },
    Endpoint {
        path: "/v1/completions",
        read: openai::read_completion,
    },
    Endpoint {
        path: "/v1/responses",
        read: responses::read,
    },
    Endpoint {
        path: "/v1/messages",
        read: anthropic::read,
    },
];

impl Endpoint {
    pub(crate) fn at(path: &str) -> Option<Self> {
        ENDPOINTS.into_iter().find(|endpoint| endpoint.path == path)
    }
}

/// A path that needs only the tokenizer.
#[derive(Clone, Copy)]
pub(super) struct TokenEndpoint {
    pub path: &'static str,
    answer: fn(&Service, &mut Fields) -> Result<Value>,
}

pub(super) const TOKEN_ENDPOINTS: [TokenEndpoint; 4] = [
    TokenEndpoint {
        path: "/tokenize",
        answer: tokens::tokenize,
    },
    TokenEndpoint {
        path: "/detokenize",
        answer: tokens::detokenize,
    },
    TokenEndpoint {
        path: "/v1/messages/count_tokens",
        answer: anthropic::count_tokens,
    },
    TokenEndpoint {
        path: "/v1/responses/input_tokens",
        answer: responses::count_tokens,
    },
];

/// What a request asks, and how its API wants the reply.
struct Translated {
    query: Query,
    writer: Box<dyn Writer>,
}

/// A request that has been checked and tokenised.
pub(crate) struct Admitted {
    query: Prepared,
    /// The memory that it keeps until it is answered.
    pub(super) bytes: usize,
    pub(super) stream: bool,
    writer: Box<dyn Writer>,
    asked: Instant,
}

/// How a model is presented, where that differs from its checkpoint.
#[derive(Default)]
pub(crate) struct Overrides {
    pub name: Option<String>,
    /// In Jinja.
    pub chat_template: Option<String>,
}

/// A coordinator that speaks the APIs.
pub(crate) struct Service {
    pub(super) generator: Arc<Generator>,
    pub(super) name: String,
    pub(super) responses: Arc<Store>,
    workers: Workers,
    ignored: Ignored,
    started: u64,
}

impl Service {
    pub(crate) fn new(
        coordinator: &Coordinator,
        overrides: Overrides,
    ) -> partita::Result<Arc<Self>> {
        let mut tokenizer = coordinator.tokenizer()?.clone();
        if let Some(template) = &overrides.chat_template {
            tokenizer = tokenizer.with_template(template)?;
        }
        Ok(Arc::new(Self {
            generator: Arc::new(Generator::new(coordinator, tokenizer)?),
            name: overrides.name.unwrap_or(coordinator.model()?.name.clone()),
            responses: Arc::default(),
            workers: Workers::new(),
            ignored: Ignored::default(),
            started: now(),
        }))
    }

    /// With OpenAI's fields and Anthropic's.
    pub(super) fn model_card(&self) -> Value {
        json!({
            "id": self.name,
            "object": "model",
            "created": self.started,
            "owned_by": "partita",
            "max_model_len": self.generator.model.context,
            "type": "model",
            "display_name": self.name,
            // Anthropic's word for a release date that is not known.
            "created_at": "1970-01-01T00:00:00Z",
        })
    }

    pub(crate) async fn admit(
        self: &Arc<Self>,
        endpoint: Endpoint,
        body: Vec<u8>,
    ) -> Result<Admitted> {
        let (service, asked, bytes) = (self.clone(), Instant::now(), body.len());
        let work = move || {
            let mut fields = Fields::new(json::parse(&body)?)?;
            // The parser of calls keeps the tools' schemas.
            let tools = fields
                .peek("tools")
                .map(Value::to_string)
                .unwrap_or_default();
            let schema_bytes = json::parsed_bytes(tools.as_bytes());
            let stream = fields.flag("stream")?;
            let Translated { query, writer } = (endpoint.read)(&service, &mut fields)?;
            fields.finish(&service.ignored)?;
            let query = service.generator.prepare(query, stream)?;
            Ok(Admitted {
                bytes: query.bytes() + writer.held_bytes() + schema_bytes,
                query,
                stream,
                writer,
                asked,
            })
        };
        self.workers.run(bytes, work).await
    }

    /// Queues a request's answers.
    pub(crate) async fn start(&self, request: Admitted) -> Result<Reply> {
        Ok(Reply {
            writer: request.writer,
            prompt_tokens: request.query.prompt_tokens(),
            updates: self.generator.start(request.query, request.asked).await?,
            usage: Usage::default(),
        })
    }

    /// The reply's JSON.
    pub(super) async fn answer_about_tokens(
        self: &Arc<Self>,
        endpoint: TokenEndpoint,
        body: Vec<u8>,
    ) -> Result<String> {
        let (service, bytes) = (self.clone(), body.len());
        let work = move || {
            let mut fields = Fields::new(json::parse(&body)?)?;
            Ok((endpoint.answer)(&service, &mut fields)?.to_string())
        };
        self.workers.run(bytes, work).await
    }
}

pub(crate) fn now() -> u64 {
    let since_1970 = SystemTime::UNIX_EPOCH.elapsed();
    since_1970.unwrap_or_default().as_secs()
}

fn random_id(prefix: &str) -> String {
    format!("{prefix}{:024x}", rand::random::<u128>() >> 32)
}
