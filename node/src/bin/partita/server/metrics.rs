//! What `/metrics` reports.

use std::{sync::atomic::AtomicU64, time::Duration};

use partita::{Finish, Health, RankState, RankStatus, Status};
use prometheus_client::{
    encoding::text::encode,
    metrics::{
        counter::{ConstCounter, Counter},
        family::Family,
        gauge::{ConstGauge, Gauge},
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

type Label<T> = [(&'static str, T); 1];

/// What the server counts itself. The rest is read from the cluster when it is asked for.
pub(super) struct Metrics {
    responses: Family<Label<u16>, Counter>,
    first_token: Histogram,
    decode_rate: Histogram,
    prompt_tokens: Counter,
    cached_tokens: Counter,
}

impl Metrics {
    pub(super) const CONTENT_TYPE: &str =
        "application/openmetrics-text; version=1.0.0; charset=utf-8";

    pub(super) fn new() -> Self {
        Self {
            responses: Family::default(),
            first_token: Histogram::new(exponential_buckets(0.01, 2.0, 16)),
            decode_rate: Histogram::new(exponential_buckets(0.5, 2.0, 12)),
            prompt_tokens: Counter::default(),
            cached_tokens: Counter::default(),
        }
    }

    pub(super) fn responded(&self, status: u16) {
        self.responses.get_or_create(&[("status", status)]).inc();
    }

    pub(super) fn began(&self, after: Duration) {
        self.first_token.observe(after.as_secs_f64());
    }

    pub(super) fn finished(&self, finish: &Finish) {
        self.prompt_tokens.inc_by(finish.prompt_tokens as u64);
        self.cached_tokens.inc_by(finish.cached_tokens as u64);
        if !finish.decode_time.is_zero() {
            let tokens = (finish.generated_tokens - 1) as f64;
            self.decode_rate
                .observe(tokens / finish.decode_time.as_secs_f64());
        }
    }

    pub(super) fn render(&self, status: &Status) -> String {
        let mut all = Registry::with_prefix("partita");
        all.register(
            "responses",
            "Responses to requests for an answer",
            self.responses.clone(),
        );
        let first_token = self.first_token.clone();
        all.register(
            "time_to_first_token_seconds",
            "From request to first token",
            first_token,
        );
        all.register(
            "decode_tokens_per_second",
            "Each answer's speed",
            self.decode_rate.clone(),
        );
        for (name, help, count) in [
            (
                "prompt_tokens",
                "Prompt tokens of finished answers",
                self.prompt_tokens.get(),
            ),
            (
                "cached_tokens",
                "Prompt tokens found in the KV cache",
                self.cached_tokens.get(),
            ),
            (
                "computed_tokens",
                "Tokens that went through the model",
                status.computed_tokens,
            ),
            (
                "generated_tokens",
                "Tokens sampled",
                status.generated_tokens,
            ),
            (
                "drafted_tokens",
                "Guessed tokens that the model has checked",
                status.drafted_tokens,
            ),
            (
                "accepted_tokens",
                "Guessed tokens that were right",
                status.accepted_tokens,
            ),
            (
                "pauses",
                "Requests paused because the KV cache was full",
                status.pauses,
            ),
            ("failovers", "Ranks lost", status.failovers),
        ] {
            all.register(name, help, ConstCounter::new(count));
        }
        for (name, help, level) in [
            (
                "healthy",
                "1 if every rank holds its shard",
                (status.health == Health::Healthy).into(),
            ),
            ("requests_waiting", "Requests in the queue", status.waiting),
            ("requests_running", "Requests in progress", status.running),
            (
                "kv_pages_used",
                "Pages of the KV cache that requests hold",
                status.kv_pages_used,
            ),
            (
                "kv_pages",
                "Pages that the KV cache may grow to",
                status.kv_pages,
            ),
        ] {
            all.register(name, help, ConstGauge::new(level as i64));
        }
        register_ranks(&mut all, &status.ranks);
        let mut text = String::new();
        encode(&mut text, &all).expect("a string takes any text");
        text
    }
}

fn register_ranks(all: &mut Registry, ranks: &[RankStatus]) {
    type Seconds = Family<Label<String>, Counter<f64, AtomicU64>>;
    let (compute, wait) = (Seconds::default(), Seconds::default());
    let exchanges = Family::<Label<String>, Counter>::default();
    let present = Family::<Label<String>, Gauge>::default();
    for rank in ranks {
        // The encoder writes a label as it is given.
        let name = rank
            .name
            .replace('\\', r"\\")
            .replace('"', "\\\"")
            .replace('\n', r"\n");
        let label = [("rank", name)];
        compute
            .get_or_create(&label)
            .inc_by(rank.compute_time.as_secs_f64());
        wait.get_or_create(&label)
            .inc_by(rank.wait_time.as_secs_f64());
        exchanges.get_or_create(&label).inc_by(rank.exchanges);
        present
            .get_or_create(&label)
            .set((rank.state == RankState::Present).into());
    }
    all.register("rank_compute_seconds", "Time that a rank computed", compute);
    all.register(
        "rank_wait_seconds",
        "Time that the coordinator waited for a rank",
        wait,
    );
    all.register(
        "rank_exchanges",
        "Exchanges that a rank answered",
        exchanges,
    );
    all.register("rank_present", "1 if a rank is connected", present);
}
