//! `partita status`

use std::time::Duration;

use bytesize::ByteSize;
use clap::Args;
use miette::{Result, bail, ensure, miette};
use serde::Deserialize;
use serde_json::Value;

use crate::cli::output;

const TIMEOUT: Duration = Duration::from_secs(10);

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
        let report = Report::deserialize(&json);
        let report = report.map_err(|_| miette!("{} is not a Partita server", self.server))?;
        if self.json {
            return output::json(&json);
        }
        // A rank's name or its problem must not steer the terminal.
        let print = |line: String| output::line(line.replace(char::is_control, " ").trim_end());
        report.lines().into_iter().try_for_each(print)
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
    fn lines(&self) -> Vec<String> {
        let Some(model) = &self.model else {
            return vec![
                self.loading
                    .as_ref()
                    .map_or("loading".into(), Loading::line),
            ];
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
        lines.extend(self.stages.iter().map(Stage::line));
        let width = self
            .ranks
            .iter()
            .map(|rank| rank.name.chars().count())
            .fold(4, usize::max);
        lines.push(format!(
            "{:width$}  state     share     weights  device",
            "rank"
        ));
        lines.extend(self.ranks.iter().map(|rank| rank.line(width)));
        lines.extend(self.events.iter().take(5).map(Event::line));
        lines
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
    fn line(&self, width: usize) -> String {
        format!(
            "{:width$}  {:8}  {:>4.0}%  {:>10}  {}",
            self.name,
            self.state,
            self.share * 100.0,
            ByteSize(self.weight_bytes).to_string(),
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
