//! Standard output.

use std::io::{ErrorKind, Write, stdout};

use miette::{IntoDiagnostic, Result, miette};

/// Whoever read the output has had enough, as `head` does. That is no failure.
#[derive(Debug, thiserror::Error, miette::Diagnostic)]
#[error("standard output was closed")]
pub(super) struct ReaderGone;

/// Shows `text` at once.
pub(super) fn text(text: &str) -> Result<()> {
    match stdout()
        .write_all(text.as_bytes())
        .and_then(|()| stdout().flush())
    {
        Err(cause) if cause.kind() == ErrorKind::BrokenPipe => Err(ReaderGone.into()),
        written => written.map_err(|cause| miette!("cannot write to standard output: {cause}")),
    }
}

pub(super) fn line(line: &str) -> Result<()> {
    text(&format!("{line}\n"))
}

pub(super) fn json(value: &impl serde::Serialize) -> Result<()> {
    line(&serde_json::to_string(value).into_diagnostic()?)
}

/// What each rank held and did, for a command's JSON object.
pub(super) fn ranks(coordinator: &partita::Coordinator) -> serde_json::Value {
    let row = |rank: partita::RankStatus| {
        serde_json::json!({
            "name": rank.name,
            "state": rank.state,
            "device": rank.device,
            "shard_bytes": rank.shard_bytes,
            "backbone_bytes": rank.backbone_bytes,
            "shipped_bytes": rank.shipped_bytes,
            "exchanges": rank.exchanges,
            "compute_seconds": rank.compute_time.as_secs_f64(),
            "wait_seconds": rank.wait_time.as_secs_f64(),
        })
    };
    coordinator.status().ranks.into_iter().map(row).collect()
}
