//! `partita batch`

mod input;
mod journal;
mod state;

use std::{
    num::NonZero,
    path::{Path, PathBuf},
    sync::Arc,
};

use clap::Args;
use futures::{StreamExt, TryStreamExt, stream};
use miette::{IntoDiagnostic, Result, WrapErr, ensure};
use serde_json::Value;

use self::{
    input::{Input, Line, Shard},
    journal::Journal,
    state::State,
};
use crate::{
    cli::{
        load::{Load, with_coordinator},
        output, terminal,
    },
    server::openai::{ApiError, Service},
};

const DEFAULT_CONCURRENCY: usize = 64;

/// The most that the library puts in one step. Any more wait in its queue.
const MAX_SEQUENCES: usize = 128;

#[derive(Args)]
pub(in crate::cli) struct Batch {
    /// The requests, in OpenAI's batch format: one JSON object on each line
    #[arg(long, value_name = "FILE")]
    input: PathBuf,
    /// Where the results go; the same command resumes an unfinished one
    #[arg(long, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    flags: BatchFlags,
    #[command(flatten)]
    load: Load,
}

#[derive(Args)]
#[command(next_help_heading = "Batches")]
pub(super) struct BatchFlags {
    /// Requests in progress at once [default: 64]
    #[arg(long, value_name = "N")]
    pub concurrency: Option<NonZero<usize>>,
    /// Take only every Nth request, from the Ith on: 1/3, 2/3 and 3/3 cover a file
    #[arg(long, value_name = "I/N")]
    pub shard: Option<Shard>,
}

impl Batch {
    pub(in crate::cli) async fn execute(self) -> Result<()> {
        self.flags.work(&self.input, &self.output, &self.load).await
    }
}

impl BatchFlags {
    pub(super) async fn work(self, input: &Path, results: &Path, load: &Load) -> Result<()> {
        let concurrency = self.concurrency.map_or(DEFAULT_CONCURRENCY, NonZero::get);
        let shard = self.shard.unwrap_or(Shard::WHOLE);
        let builder = load
            .builder()?
            .max_sequences(concurrency.min(MAX_SEQUENCES))
            .max_queue(usize::MAX);
        let input = Input::open(input, shard)?;
        let mut journal = Journal::open(results)?;
        let earlier = State::read(results, journal.is_empty())?;
        with_coordinator(builder, async |coordinator| {
            let service = Service::new(coordinator).into_diagnostic()?;
            let model = &coordinator.model().into_diagnostic()?.name;
            State::new(model, load, &input, shard)?.take_over(earlier, results)?;
            let done = journal.resume()?;
            let bar = terminal::bar("{pos}/{len}").with_message("answering");
            bar.set_length(input.requests as u64);
            bar.set_position(done.len() as u64);
            bar.reset_eta();
            let left = input
                .lines()?
                .filter(|line| !line.as_ref().is_ok_and(|line| done.contains(&line.number)));
            let mut answered = stream::iter(left)
                .map(async |line| answer(&service, line?).await)
                .buffer_unordered(concurrency);
            while let Some(outcome) = answered.try_next().await? {
                if let Err(problem) = &outcome.result {
                    tracing::warn!("line {}: {problem}", outcome.number);
                }
                journal.record(outcome)?;
                bar.inc(1);
            }
            bar.finish_and_clear();
            ensure!(
                input.is_unchanged()?,
                "{} was changed while it was read",
                input.name()
            );
            journal.sync()?;
            output::line(&format!(
                "{} answered and {} failed in {}, of which {} in earlier runs",
                journal.answered,
                journal.failed,
                results.display(),
                done.len(),
            ))
        })
        .await
    }
}

struct Outcome {
    number: usize,
    custom_id: Option<String>,
    result: Result<Value, ApiError>,
}

/// A fault of the cluster's is not the request's result: it ends the run, and the next tries again.
async fn answer(service: &Arc<Service>, line: Line) -> Result<Outcome> {
    let Line {
        number,
        custom_id,
        request,
    } = line;
    let result = async {
        let (endpoint, body) = request?;
        service.ask(endpoint, body).await?.whole().await
    };
    match result.await {
        Err(fault) if fault.status.is_server_error() => Err(fault).into_diagnostic().wrap_err(
            format!("stopped at line {number}; the same command resumes"),
        ),
        result => Ok(Outcome {
            number,
            custom_id,
            result,
        }),
    }
}
