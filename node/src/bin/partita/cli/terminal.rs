//! Standard error: logs, progress bars and the final error.

use std::{
    io::{IsTerminal, Write, stderr},
    sync::LazyLock,
};

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use partita::Progress;
use tracing_subscriber::{EnvFilter, fmt::format::FmtSpan};

/// The graphics libraries warn of drivers that they only probed.
const DEFAULT_LOG: &str = "off,partita=warn";

/// Also what the job has loaded, and which ranks return.
const TIMED_LOG: &str = "off,partita=warn,partita::cli=info";

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Writes between the redraws of any bar.
struct Log;

impl Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        BARS.suspend(|| stderr().write_all(bytes))
            .map(|()| bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        stderr().flush()
    }
}

pub(super) fn install() {
    install_log(false);
}

/// For a job that runs for days.
#[cfg(feature = "server")]
pub(super) fn install_timed() {
    install_log(true);
}

fn install_log(timed: bool) {
    let log = tracing_subscriber::fmt()
        .with_writer(|| Log)
        .with_ansi(stderr().is_terminal());
    match EnvFilter::try_from_default_env() {
        Ok(filter) => log
            .with_env_filter(filter)
            .with_span_events(FmtSpan::CLOSE)
            .init(),
        Err(_) if timed => log.with_env_filter(TIMED_LOG).with_target(false).init(),
        Err(_) => log
            .with_env_filter(DEFAULT_LOG)
            .without_time()
            .with_target(false)
            .init(),
    }
    // Wrapped lines would cut paths and defeat searching.
    let handler = |_: &_| Box::new(miette::MietteHandlerOpts::new().wrap_lines(false).build()) as _;
    let _ = miette::set_hook(Box::new(handler));
}

/// A line for the user that is neither a result nor a part of the log.
pub(super) fn say(line: &str) {
    let _ = Log.write_all(format!("{line}\n").as_bytes());
}

pub(super) fn report(report: &miette::Report) {
    let _ = match report.labels() {
        Some(_) => writeln!(Log, "{report:?}"),
        None => writeln!(Log, "error: {report:#}"),
    };
}

/// A bar that logs do not tear. It shows only on a terminal, and only once it has a length.
pub(super) fn bar(counts: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(&format!("{{msg}} {{wide_bar}} {counts} {{eta}}"));
    BARS.add(ProgressBar::no_length())
        .with_style(style.unwrap_or(ProgressStyle::default_bar()))
}

pub(super) fn show(bar: &ProgressBar, progress: Progress) {
    let (message, done, total) = match progress {
        Progress::Downloading { file, done, total } => (format!("downloading {file}"), done, total),
        Progress::Loading { done, total } => ("loading".into(), done, total),
        _ => return,
    };
    if bar.message() != message {
        if bar.is_hidden() && matches!(progress, Progress::Downloading { .. }) {
            let _ = writeln!(Log, "{message} ({})", indicatif::BinaryBytes(total));
        }
        bar.update(|state| (state.set_len(total), state.set_pos(done)).0);
        bar.reset_eta();
        bar.set_message(message);
    }
    bar.set_position(done);
}
