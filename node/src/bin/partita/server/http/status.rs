//! How the server is doing: for probes, for Prometheus, for `partita status` and for the page.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use axum::{
    extract::State,
    http::{StatusCode, header},
    response::{Html, IntoResponse},
};
use partita::{Event, Health, Progress, RankStatus};
use serde::Serialize;
use serde_json::{Value, json};

use super::{Server, json::Json};
use crate::server::{api::now, metrics::Metrics};

const LOADING: &str = "loading";
const MAX_EVENTS: usize = 50;

const PAGE: &str = concat!(
    include_str!("page/page.html"),
    "<style>",
    include_str!("page/page.css"),
    "</style><script type=\"module\">",
    include_str!("page/markdown.js"),
    include_str!("page/page.js"),
    include_str!("page/chat.js"),
    "</script>",
);

/// The page loads nothing from elsewhere, and no other page may frame it.
const PAGE_POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; \
    style-src 'unsafe-inline'; img-src data:; connect-src 'self'; frame-ancestors 'none'";

/// What the library tells only as it happens.
#[derive(Default)]
pub(crate) struct Activity(Mutex<Latest>);

#[derive(Default)]
struct Latest {
    loading: Option<Loading>,
    shortfall: Option<Shortfall>,
    events: VecDeque<Happening>,
}

#[derive(Serialize)]
struct Loading {
    step: String,
    done_bytes: u64,
    total_bytes: u64,
}

/// Why the model cannot be loaded yet.
struct Shortfall {
    missing_bytes: u64,
    problem: String,
}

#[derive(Serialize)]
struct Happening {
    /// In seconds since 1970.
    time: u64,
    text: String,
}

impl Activity {
    pub(crate) fn note_progress(&self, progress: Progress) {
        let (step, done_bytes, total_bytes) = match progress {
            Progress::Downloading { file, done, total } => {
                (format!("downloading {file}"), done, total)
            }
            Progress::Loading { done, total } => ("loading the weights".into(), done, total),
            Progress::Waiting { missing, problem } => {
                let latest = &mut *self.lock();
                latest.loading = None;
                latest.shortfall = Some(Shortfall {
                    missing_bytes: missing,
                    problem: format!("waiting for a rank: {problem}"),
                });
                return;
            }
            _ => return,
        };
        self.lock().shortfall = None;
        self.lock().loading = Some(Loading {
            step,
            done_bytes,
            total_bytes,
        });
    }

    pub(crate) fn note_event(&self, event: &Event) {
        let events = &mut self.lock().events;
        events.push_front(Happening {
            time: now(),
            text: event.to_string(),
        });
        events.truncate(MAX_EVENTS);
    }

    fn lock(&self) -> MutexGuard<'_, Latest> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(super) async fn health(State(server): State<Arc<Server>>) -> (StatusCode, Json<Value>) {
    let Some(service) = server.service.get() else {
        let body = json!({"status": LOADING, "ranks": []});
        return (StatusCode::SERVICE_UNAVAILABLE, Json(body));
    };
    let status = service.generator.coordinator.status();
    let ranks = status.ranks.iter();
    let ranks: Value = ranks
        .map(|rank| json!({"name": rank.name, "state": rank.state}))
        .collect();
    let mut body = json!({"status": status.health, "ranks": ranks});
    if status.health != Health::Unavailable {
        return (StatusCode::OK, Json(body));
    }
    body["problem"] = status.problem.into();
    (StatusCode::SERVICE_UNAVAILABLE, Json(body))
}

/// The library's whole `Status`, with the model and each rank's share of the weights.
pub(super) async fn status(State(server): State<Arc<Server>>) -> Json<Value> {
    let Some(service) = server.service.get() else {
        let Latest {
            loading, shortfall, ..
        } = &*server.activity.lock();
        return Json(json!({
            "model": null,
            "health": LOADING,
            "loading": loading,
            "problem": shortfall.as_ref().map(|it| &it.problem),
            "missing_bytes": shortfall.as_ref().map(|it| it.missing_bytes),
            "ranks": [],
        }));
    };
    let status = service.generator.coordinator.status();
    let mut body = json!(status);
    let weight_bytes = |rank: &RankStatus| rank.shard_bytes + rank.backbone_bytes;
    let total: u64 = status.ranks.iter().map(weight_bytes).sum();
    for (index, rank) in status.ranks.iter().enumerate() {
        body["ranks"][index]["weight_bytes"] = weight_bytes(rank).into();
        body["ranks"][index]["share"] = (weight_bytes(rank) as f64 / total.max(1) as f64).into();
    }
    body["model"] = json!(service.name);
    body["context"] = service.generator.model.context.into();
    body["events"] = json!(server.activity.lock().events);
    Json(body)
}

pub(super) async fn metrics(State(server): State<Arc<Server>>) -> impl IntoResponse {
    let generator = &server.service.wait().await.generator;
    let text = generator.metrics.render(&generator.coordinator.status());
    ([(header::CONTENT_TYPE, Metrics::CONTENT_TYPE)], text)
}

pub(super) async fn page() -> impl IntoResponse {
    ([(header::CONTENT_SECURITY_POLICY, PAGE_POLICY)], Html(PAGE))
}
