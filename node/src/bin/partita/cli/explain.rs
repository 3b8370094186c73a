//! `--explain` and `--trace`

use std::{fs::File, io::BufWriter, path::PathBuf};

use clap::Args;
use miette::{IntoDiagnostic, Result, miette};
use partita::{
    Coordinator, Explanation, Placement, Processor, ProviderOperationFamily, Recording, Wait,
};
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
            output::text(&format!(
                "\n{}\n{}",
                summary(&explanation),
                table(&explanation)
            ))?;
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

/// In plain words: who was busiest and with what, how much ran on a GPU, and what waiting cost.
fn summary(
    Explanation {
        placement, waits, ..
    }: &Explanation,
) -> String {
    let seconds = |counts: &dyn Fn(&Placement) -> bool| -> f64 {
        let rows = placement.iter().filter(|row| counts(row));
        rows.map(|row| row.tally.measured_seconds).sum()
    };
    let total = seconds(&|_| true);
    let percent = |part: f64| format!("{:.0}%", 100.0 * part.abs() / total);
    let of_rank = |row: &&Placement| seconds(&|it| it.rank == row.rank);
    let of_family = |row: &&Placement| seconds(&|it| it.tally.family == row.tally.family);
    let busiest = placement
        .iter()
        .max_by(|a, b| of_rank(a).total_cmp(&of_rank(b)));
    let costliest = placement
        .iter()
        .max_by(|a, b| of_family(a).total_cmp(&of_family(b)));
    let Some((busiest, costliest)) = busiest.zip(costliest).filter(|_| total > 0.0) else {
        return "Nothing was computed.".into();
    };
    let mut sentences = vec![format!(
        "Computing took {total:.2} s in all, {} of it for {}.",
        percent(of_family(&costliest)),
        in_words(costliest.tally.family)
    )];
    sentences.push(match seconds(&|it| it.tally.device == Processor::Gpu) {
        on_gpu if on_gpu > 0.0 => format!("GPUs did {} of it.", percent(on_gpu)),
        _ => "No GPU took part.".into(),
    });
    if placement.iter().any(|row| row.rank != busiest.rank) {
        let (rank, part) = (&busiest.rank, percent(of_rank(&busiest)));
        sentences.push(format!("Rank {rank} was the busiest, with {part}."));
    }
    if let Some(Wait { rank, .. }) = waits.iter().max_by(|a, b| a.seconds.total_cmp(&b.seconds)) {
        let idle: f64 = waits.iter().map(|wait| wait.seconds).sum();
        sentences.push(format!(
            "The coordinator stood idle for {idle:.2} s, above all for rank {rank} and its link."
        ));
    }
    sentences.join(" ")
}

fn in_words(family: ProviderOperationFamily) -> &'static str {
    use ProviderOperationFamily::*;
    match family {
        Upload => "copying to the GPU",
        Download => "copying from the GPU",
        Elementwise => "small steps on each value",
        Reduction => "norms and sums",
        MatrixMultiply => "multiplying by the weights",
        Library => "attention and its like",
        Fusion => "fused kernels",
        Graph => "whole steps on the GPU",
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
