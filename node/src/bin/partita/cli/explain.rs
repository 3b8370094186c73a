//! `--explain` and `--trace`

use std::{fs::File, io::BufWriter, path::PathBuf};

use clap::Args;
use miette::{IntoDiagnostic, Result, miette};
use partita::{Coordinator, Explanation, Placement, Recording, Wait};
use serde_json::{Value, json};

use super::output;

#[derive(Args)]
#[command(next_help_heading = "Where the time goes")]
pub(super) struct Explain {
    /// Afterwards, show what ran on which device of each rank, why, and for how long
    #[arg(long)]
    explain: bool,
    /// Write a timeline of all ranks, which ui.perfetto.dev opens
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
}

impl Explain {
    /// Refuses a trace that cannot be written, before any time is spent. An old one stays for now.
    pub(super) fn check(&self) -> Result<()> {
        let open = |path| {
            File::options()
                .create(true)
                .append(true)
                .open(path)
                .map(drop)
        };
        self.trace
            .iter()
            .try_for_each(|path| open(path).map_err(|cause| self.unwritable(&cause)))
    }

    /// Starts the account afresh.
    pub(super) async fn begin(&self, coordinator: &Coordinator) -> Result<()> {
        let recording = match (self.explain, &self.trace) {
            (_, Some(_)) => Recording::Timeline,
            (true, None) => Recording::Totals,
            (false, None) => return Ok(()),
        };
        coordinator.record(recording).await.into_diagnostic()
    }

    /// Writes the trace, and prints `object` with the explanation in it, or else that as a table.
    pub(super) async fn finish(
        &self,
        coordinator: &Coordinator,
        mut object: Option<Value>,
    ) -> Result<()> {
        let explanation = coordinator.explain().await.into_diagnostic()?;
        if let Some(object) = &mut object {
            if self.explain {
                object["placement"] = json!(explanation.placement);
                object["network_wait"] = json!(explanation.waits);
            }
            output::json(object)?;
        } else if self.explain {
            output::text(&table(&explanation))?;
            let status = coordinator.status();
            output::line(&format!(
                "Speculation: {} tokens drafted, {} accepted.",
                status.drafted_tokens, status.accepted_tokens
            ))?;
        }
        let write = |path| explanation.write_trace(BufWriter::new(File::create(path)?));
        self.trace
            .iter()
            .try_for_each(|path| write(path).map_err(|cause| self.unwritable(&cause)))
    }

    fn unwritable(&self, cause: &std::io::Error) -> miette::Report {
        miette!(
            "cannot write the trace to {}: {cause}",
            self.trace.clone().unwrap_or_default().display()
        )
    }
}

fn table(
    Explanation {
        placement, waits, ..
    }: &Explanation,
) -> String {
    let width = placement
        .iter()
        .map(|row| row.rank.chars().count())
        .fold(4, usize::max);
    let line = |[
        rank,
        family,
        device,
        dataflow,
        reason,
        calls,
        predicted,
        measured,
    ]: [&str; 8]| {
        format!(
            "{rank:width$}  {family:16}{device:8}{dataflow:18}{reason:16}{calls:>7}{predicted:>12}{measured:>12}\n"
        )
    };
    let time = |seconds: f64| format!("{:.1} ms", seconds * 1e3);
    let heading = line([
        "rank",
        "family",
        "device",
        "dataflow",
        "reason",
        "calls",
        "predicted",
        "measured",
    ]);
    let mut text = format!("\n{heading}");
    for Placement { rank, tally, .. } in placement {
        text += &line([
            rank,
            &format!("{:?}", tally.family),
            &format!("{:?}", tally.device).to_lowercase(),
            &format!("{:?}", tally.dataflow),
            &format!("{:?}", tally.reason),
            &tally.calls.to_string(),
            &tally.predicted_seconds.map_or("-".into(), time),
            &time(tally.measured_seconds),
        ]);
    }
    for Wait { rank, seconds, .. } in waits {
        text += &line([rank, "network wait", "", "", "", "", "", &time(*seconds)]);
    }
    if placement
        .iter()
        .any(|row| row.tally.predicted_seconds.is_none())
    {
        text += "Predictions need a profile, which is made now or by `partita calibrate`.\n";
    }
    text
}
