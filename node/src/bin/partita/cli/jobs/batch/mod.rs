//! `partita batch`

mod input;
mod journal;
mod state;

use std::{
    num::NonZero,
    path::{Path, PathBuf},
    sync::Arc,
};

use axum::http::StatusCode;
use clap::Args;
use futures::{StreamExt, TryStreamExt, future::OptionFuture, stream};
use miette::{IntoDiagnostic, Result, WrapErr, ensure};
use partita::{Coordinator, Health};

use self::{
    input::{Input, Line, Request, Shard},
    journal::Journal,
    state::State,
};
use super::{reload::reload_at_each, served::ServedFlags};
use crate::{
    cli::{
        load::{Load, with_coordinator},
        output,
        signals::Hangups,
        terminal,
    },
    server::{api::Service, error::ApiError},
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
    served: ServedFlags,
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
    /// Run the lines that failed again; they may have been corrected since
    #[arg(long)]
    retry_failed: bool,
}

impl Batch {
    pub(in crate::cli) async fn execute(self) -> Result<()> {
        self.flags
            .work(&self.input, &self.output, self.served, &self.load)
            .await
    }
}

impl BatchFlags {
    pub(super) async fn work(
        self,
        input: &Path,
        results: &Path,
        served: ServedFlags,
        load: &Load,
    ) -> Result<()> {
        let concurrency = self.concurrency.map_or(DEFAULT_CONCURRENCY, NonZero::get);
        let shard = self.shard.unwrap_or(Shard::WHOLE);
        let builder = load
            .builder()?
            .long_running()
            .max_sequences(concurrency.min(MAX_SEQUENCES))
            .max_queue(usize::MAX);
        let overrides = served.read()?;
        let input = Input::open(input, shard)?;
        let mut journal = Journal::open(results)?;
        let earlier = State::read(results, journal.is_empty())?;
        // Without a file to read again, a hangup ends the run as it ends any command.
        let hangups = load
            .cluster()?
            .map(|_| Hangups::new())
            .transpose()
            .into_diagnostic()?;
        let work = async |coordinator: &Coordinator| {
            let model = coordinator.model().into_diagnostic()?;
            let state = State::new(model, &overrides, &input, shard)?;
            let service = Service::new(coordinator, overrides).into_diagnostic()?;
            if let Some(earlier) = &earlier {
                state.check_same_job(earlier, results, self.retry_failed)?;
            }
            if self.retry_failed {
                journal.forget_failures(&input)?;
            }
            if earlier.as_ref() != Some(&state) {
                state.write(results)?;
            }
            let done = journal.resume()?;
            let bar = terminal::bar("{pos}/{len}").with_message("answering");
            bar.set_length(input.requests as u64);
            bar.set_position(done.len() as u64);
            bar.reset_eta();
            let left = input
                .lines()?
                .filter(|line| !line.as_ref().is_ok_and(|line| done.contains(&line.number)));
            let mut answered = stream::iter(left)
                .map(async |line| answer(coordinator, &service, line?).await)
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
        };
        with_coordinator(builder, async |coordinator| {
            let reloading = hangups.map(|it| reload_at_each(it, coordinator, load));
            tokio::select! {
                outcome = work(coordinator) => outcome,
                Some(never) = OptionFuture::from(reloading) => match never {},
            }
        })
        .await
    }
}

struct Outcome {
    number: usize,
    custom_id: Option<String>,
    /// The reply's JSON.
    result: Result<String, ApiError>,
}

/// A fault of the cluster's is not the request's result: it ends the run, and the next tries again.
async fn answer(coordinator: &Coordinator, service: &Arc<Service>, line: Line) -> Result<Outcome> {
    let Line {
        number,
        custom_id,
        request,
    } = line;
    let result = async {
        let Request { endpoint, body } = request?;
        let admitted = service.admit(endpoint, body).await?;
        service.start(admitted).await?.whole().await
    };
    let is_the_clusters = |fault: &ApiError| {
        let is_down = coordinator.status().health == Health::Unavailable;
        fault.status == StatusCode::SERVICE_UNAVAILABLE
            || (fault.status.is_server_error() && is_down)
    };
    match result.await {
        Err(fault) if is_the_clusters(&fault) => Err(fault).into_diagnostic().wrap_err(format!(
            "stopped at line {number}; the same command resumes"
        )),
        result => Ok(Outcome {
            number,
            custom_id,
            result,
        }),
    }
}
