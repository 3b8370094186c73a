//! `partita doctor`

use bytesize::ByteSize;
use clap::Args;
use miette::{IntoDiagnostic, Result, ensure};
use partita::RankCheckup;

use super::{load::Load, output};

#[derive(Args)]
pub(super) struct Doctor {
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    load: Load,
}

impl Doctor {
    pub(super) async fn execute(self) -> Result<()> {
        let ranks = self.load.builder()?.check().await.into_diagnostic()?;
        let unusable = ranks.iter().filter(|rank| rank.problem.is_some());
        let unusable: Vec<_> = unusable.map(|rank| rank.name.as_str()).collect();
        if self.json {
            output::json(&serde_json::json!({ "healthy": unusable.is_empty(), "ranks": ranks }))?;
        } else {
            ranks
                .iter()
                .try_for_each(|rank| output::line(&describe(rank)))?;
        }
        ensure!(
            unusable.is_empty(),
            "these ranks cannot be used: {}",
            unusable.join(", ")
        );
        Ok(())
    }
}

fn in_words((round_trip, bytes_per_second): (f64, f64)) -> String {
    format!(
        "{:.2} ms round trip, {:.0} Mbit/s",
        1e3 * round_trip,
        8.0 * bytes_per_second / 1e6
    )
}

fn describe(rank: &RankCheckup) -> String {
    let link = rank.round_trip_seconds.zip(rank.link_bytes_per_second);
    let findings = [
        (rank.running_job.as_ref()).map(|job| format!("serves   {job}")),
        rank.version
            .as_ref()
            .map(|version| format!("version  {version}")),
        rank.device
            .as_ref()
            .map(|device| format!("device   {device}")),
        rank.free_memory
            .map(|bytes| format!("memory   {} free", ByteSize(bytes))),
        rank.weight_bytes_per_second
            .map(|rate| format!("speed    {:.1} GB/s of weights", rate / 1e9)),
        link.map(|link| format!("link     {}", in_words(link))),
    ];
    let peers = rank.peers.iter().map(|peer| {
        let link = peer.round_trip_seconds.zip(peer.link_bytes_per_second);
        format!(
            "link     to {}: {}",
            peer.name,
            link.map_or("none".into(), in_words)
        )
    });
    let advice = rank
        .advice
        .iter()
        .map(|advice| format!("advice   {advice}"));
    let lines: Vec<_> = findings
        .into_iter()
        .flatten()
        .chain(peers)
        .chain(advice)
        .collect();
    let verdict = format!("{}: {}", rank.name, rank.problem.as_deref().unwrap_or("ok"));
    [vec![verdict], lines].concat().join("\n  ")
}
