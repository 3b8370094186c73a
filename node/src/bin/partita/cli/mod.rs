//! The command line. Results go to standard output; progress, logs and errors to standard error.

mod bench;
mod calibrate;
mod chat;
mod devices;
mod doctor;
mod editor;
mod explain;
mod init;
#[cfg(feature = "server")]
mod jobs;
mod join;
mod lend;
mod load;
mod output;
mod ping;
mod plan;
mod rank;
mod reply;
mod run;
mod sampling;
mod score;
mod signals;
mod size;
mod terminal;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use miette::{IntoDiagnostic, Result};

/// Runs large language models across the machines that you already have.
#[derive(Parser)]
#[command(name = "partita", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Stream one answer.
    Run(run::Run),
    /// Hold a conversation in the terminal.
    Chat(chat::Chat),
    /// Serve OpenAI's and Anthropic's APIs.
    #[cfg(feature = "server")]
    Serve(jobs::serve::Serve),
    /// Work through a file of OpenAI requests.
    #[cfg(feature = "server")]
    Batch(jobs::batch::Batch),
    /// Start the ranks of a cluster file and run its job.
    #[cfg(feature = "server")]
    Launch(jobs::launch::Launch),
    /// Show how a running server and its ranks are doing.
    #[cfg(feature = "server")]
    Status(jobs::status::Status),
    /// Print a text's log-probabilities and perplexity.
    Score(score::Score),
    /// Measure prefill and decode speed.
    Bench(bench::Bench),
    /// Lend this machine to the coordinator that has invited it.
    Join(join::Join),
    /// Print a new line for `join`, for the job that is running on this machine.
    Invite(join::Invite),
    /// Shut out a machine that has joined.
    Revoke(join::Revoke),
    /// Lend this machine to the coordinators whose cluster file has its address.
    Rank(rank::Rank),
    /// Write a cluster file and the cluster's keys.
    Init(init::Init),
    /// Show who would hold what, without loading any weights.
    Plan(plan::Plan),
    /// Check every rank and link.
    Doctor(doctor::Doctor),
    /// Check that a listening rank answers, without disturbing its job.
    Ping(ping::Ping),
    /// List what this machine can compute on.
    Devices(devices::Devices),
    /// Measure what this machine's devices cost, for placing work on them.
    Calibrate(calibrate::Calibrate),
}

impl Command {
    async fn execute(self) -> Result<()> {
        match self {
            Self::Run(run) => run.execute().await,
            Self::Chat(chat) => chat.execute().await,
            #[cfg(feature = "server")]
            Self::Serve(serve) => serve.execute().await,
            #[cfg(feature = "server")]
            Self::Batch(batch) => batch.execute().await,
            #[cfg(feature = "server")]
            Self::Launch(launch) => launch.execute().await,
            #[cfg(feature = "server")]
            Self::Status(status) => status.execute(),
            Self::Score(score) => score.execute().await,
            Self::Bench(bench) => bench.execute().await,
            Self::Join(join) => join.execute().await,
            Self::Invite(invite) => invite.execute(),
            Self::Revoke(revoke) => revoke.execute(),
            Self::Rank(rank) => rank.execute().await,
            Self::Init(init) => init.execute(),
            Self::Plan(plan) => plan.execute().await,
            Self::Doctor(doctor) => doctor.execute().await,
            Self::Ping(ping) => ping.execute().await,
            Self::Devices(devices) => devices.execute(),
            Self::Calibrate(calibrate) => calibrate.execute(),
        }
    }
}

pub(crate) fn main() -> ExitCode {
    quieten_mesa();
    let Arguments { command } = Arguments::parse();
    match &command {
        Command::Rank(rank) => rank.install_log(),
        Command::Join(_) => lend::install_log(true),
        #[cfg(feature = "server")]
        Command::Serve(_) | Command::Launch(_) => terminal::install_timed(),
        _ => terminal::install(),
    }
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    let outcome = runtime.into_diagnostic().and_then(|runtime| {
        let outcome = runtime.block_on(command.execute());
        // A thread that waits for standard input must not hold up the exit.
        runtime.shutdown_background();
        outcome
    });
    match outcome {
        Err(report) if !report.is::<output::ReaderGone>() => {
            terminal::report(&report);
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

/// Mesa looks for a display to order its adapters by, and on a server complains that there is none.
#[allow(unsafe_code)]
fn quieten_mesa() {
    if std::env::var_os("XDG_RUNTIME_DIR").is_none() {
        // SAFETY: this is the first thing that the process does, so it has no other thread.
        unsafe { std::env::set_var("NODEVICE_SELECT", "1") };
    }
}
