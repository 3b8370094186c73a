//! `partita status`

use std::time::{Duration, Instant};

use bytesize::ByteSize;
use clap::Args;
use miette::{Result, bail, ensure, miette};
use serde::Deserialize;
use serde_json::Value;

use crate::cli::output;

const TIMEOUT: Duration = Duration::from_secs(10);

/// Speeds and loads are taken over this time, while requests are running.
const INTERVAL: Duration = Duration::from_secs(1);

#[derive(Args)]
pub(in crate::cli) struct Status {
    /// Where `partita serve` listens
    #[arg(long, value_name = "URL", default_value = "http://127.0.0.1:8080")]
    server: String,
    /// The server's key, if it has one
    #[arg(
        long,
        value_name = "KEY",
        env = "PARTITA_API_KEY",
        hide_env_values = true
    )]
    api_key: Option<String>,
    /// Print one JSON object instead
    #[arg(long)]
    json: bool,
}

/// What is printed of `/status`.
#[derive(Deserialize)]
struct Report {
    model: Option<String>,
    health: String,
    problem: Option<String>,
    loading: Option<Loading>,
    ranks: Vec<Rank>,
    #[serde(default)]
    stages: Vec<Stage>,
    #[serde(default)]
    running: usize,
    #[serde(default)]
    waiting: usize,
    #[serde(default)]
    events: Vec<Event>,
    #[serde(default)]
    generated_tokens: u64,
    prediction: Option<Prediction>,
}

#[derive(Deserialize)]
struct Prediction {
    decode_seconds: f64,
    alone_rank: Option<String>,
    alone_decode_seconds: Option<f64>,
}

/// An earlier report, and how long before the latest it was taken.
struct Earlier {
    report: Report,
    seconds: f64,
}

#[derive(Deserialize)]
struct Loading {
    step: String,
    done_bytes: u64,
    total_bytes: u64,
}

#[derive(Deserialize)]
struct Rank {
    name: String,
    state: String,
    share: f64,
    weight_bytes: u64,
    #[serde(default)]
    memory_bytes: u64,
    #[serde(default)]
    compute_time: Duration,
    round_trip_seconds: Option<f64>,
    link_bytes_per_second: Option<f64>,
    device: String,
    problem: Option<String>,
}

#[derive(Deserialize)]
struct Stage {
    first_layer: usize,
    layers: usize,
    split: String,
    ranks: Vec<String>,
}

#[derive(Deserialize)]
struct Event {
    time: u64,
    text: String,
}

impl Status {
    pub(in crate::cli) fn execute(self) -> Result<()> {
        let json = self.fetch()?;
        let (mut report, mut earlier) = (self.read(&json)?, None);
        if self.json {
            return output::json(&json);
        }
        if report.running > 0 {
            let first = Instant::now();
            std::thread::sleep(INTERVAL);
            earlier = Some(Earlier {
                report: std::mem::replace(&mut report, self.read(&self.fetch()?)?),
                seconds: first.elapsed().as_secs_f64(),
            });
        }
        // A rank's name or its problem must not steer the terminal.
        let print = |line: String| output::line(line.replace(char::is_control, " ").trim_end());
        report
            .lines(earlier.as_ref())
            .into_iter()
            .try_for_each(print)
    }

    fn read(&self, json: &Value) -> Result<Report> {
        Report::deserialize(json).map_err(|_| miette!("{} is not a Partita server", self.server))
    }

    fn fetch(&self) -> Result<Value> {
        let base = self.server.trim_end_matches('/').trim_end_matches("/v1");
        let host = base.strip_prefix("http://").unwrap_or(base);
        ensure!(
            !host.contains("://"),
            "the server speaks plain HTTP, so give --server as http://HOST:PORT"
        );
        let direct = ureq::Agent::config_builder().proxy(None).max_redirects(0);
        let agent: ureq::Agent = direct.timeout_global(Some(TIMEOUT)).build().into();
        let mut request = agent.get(format!("http://{host}/status"));
        if let Some(key) = &self.api_key {
            request = request.header("Authorization", format!("Bearer {}", key.trim()));
        }
        match request
            .call()
            .and_then(|response| response.into_body().read_to_vec())
        {
            Ok(body) => Ok(serde_json::from_slice(&body).unwrap_or_default()),
            Err(ureq::Error::StatusCode(401)) => {
                bail!("the API key is missing or wrong; give --api-key")
            }
            Err(cause) => bail!(
                "cannot ask {base}: {cause}; give --server the address that `partita serve` printed"
            ),
        }
    }
}

impl Report {
    fn lines(&self, earlier: Option<&Earlier>) -> Vec<String> {
        let Some(model) = &self.model else {
            let step = self
                .problem
                .clone()
                .or(self.loading.as_ref().map(Loading::line));
            return vec![step.unwrap_or("loading".into())];
        };
        let Self {
            health,
            running,
            waiting,
            ..
        } = self;
        let mut lines = vec![format!(
            "{model}: {health}; {running} running, {waiting} waiting"
        )];
        lines.extend(self.problem.clone());
        lines.extend(earlier.map(|earlier| {
            let tokens = self
                .generated_tokens
                .saturating_sub(earlier.report.generated_tokens);
            format!("generating {:.1} tokens/s", tokens as f64 / earlier.seconds)
        }));
        lines.extend(self.prediction.as_ref().map(Prediction::line));
        lines.extend(self.stages.iter().map(Stage::line));
        let width = self
            .ranks
            .iter()
            .map(|rank| rank.name.chars().count())
            .fold(4, usize::max);
        lines.push(format!(
            "{:width$}  state     share     weights      memory  busy  {:22}  device",
            "rank", "link"
        ));
        lines.extend(self.ranks.iter().map(|rank| rank.line(width, earlier)));
        lines.extend(self.events.iter().take(5).map(Event::line));
        lines
    }
}

impl Prediction {
    fn line(&self) -> String {
        let alone = match self.alone_rank.as_ref().zip(self.alone_decode_seconds) {
            Some((rank, seconds)) => format!("{:.1} on {rank} alone", 1.0 / seconds),
            None => "no single machine has room".into(),
        };
        let together = 1.0 / self.decode_seconds;
        format!("predicted for one answer: {together:.1} tokens/s; {alone}")
    }
}

impl Loading {
    fn line(&self) -> String {
        let [done, total] = [self.done_bytes, self.total_bytes].map(ByteSize);
        format!("{}: {done} of {total}", self.step)
    }
}

impl Stage {
    fn line(&self) -> String {
        let last = (self.first_layer + self.layers).saturating_sub(1);
        let ranks = self.ranks.join(", ");
        format!(
            "layers {}-{last}, split by {}: {ranks}",
            self.first_layer, self.split
        )
    }
}

impl Rank {
    /// The part of the time since `earlier` that it has computed for others.
    fn load(&self, earlier: &Earlier) -> Option<f64> {
        let before = earlier
            .report
            .ranks
            .iter()
            .find(|it| it.name == self.name)?;
        let busy = self.compute_time.saturating_sub(before.compute_time);
        (!self.compute_time.is_zero()).then(|| (busy.as_secs_f64() / earlier.seconds).min(1.0))
    }

    fn line(&self, width: usize, earlier: Option<&Earlier>) -> String {
        let load = earlier.and_then(|earlier| self.load(earlier));
        let link = self.round_trip_seconds.zip(self.link_bytes_per_second);
        let in_words = |(trip, bytes): (f64, f64)| {
            format!("{:.2} ms, {:.0} Mbit/s", 1e3 * trip, 8.0 * bytes / 1e6)
        };
        format!(
            "{:width$}  {:8}  {:>4.0}%  {:>10}  {:>10}  {:>4}  {:22}  {}",
            self.name,
            self.state,
            self.share * 100.0,
            ByteSize(self.weight_bytes).to_string(),
            ByteSize(self.memory_bytes).to_string(),
            load.map_or("-".into(), |load| format!("{:.0}%", 100.0 * load)),
            link.map_or("-".into(), in_words),
            self.problem.as_ref().unwrap_or(&self.device),
        )
    }
}

impl Event {
    fn line(&self) -> String {
        let age = crate::server::api::now().saturating_sub(self.time);
        format!("{age} s ago: {}", self.text)
    }
}
