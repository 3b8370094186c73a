//! `partita plan`

use bytesize::ByteSize;
use clap::Args;
use miette::{IntoDiagnostic, Result};
use partita::PlanPreview;

use super::{load::Load, output, terminal};

#[derive(Args)]
pub(super) struct Plan {
    /// Plan from the model's config.json alone, without downloading its weights
    #[arg(long)]
    random_weights: bool,
    /// Print the plan as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    load: Load,
}

impl Plan {
    pub(super) async fn execute(self) -> Result<()> {
        let builder = self.load.builder()?;
        let builder = if self.random_weights { builder.random_weights() } else { builder };
        let bar = terminal::bar("{binary_bytes}/{binary_total_bytes}");
        let shown = bar.clone();
        let plan =
            builder.on_progress(move |progress| terminal::show(&shown, progress)).plan().await;
        bar.finish_and_clear();
        let plan = plan.into_diagnostic()?;
        if self.json { output::json(&plan) } else { output::line(&describe(&plan).join("\n")) }
    }
}

fn describe(plan: &PlanPreview) -> Vec<String> {
    let width = plan.ranks.iter().map(|rank| rank.name.chars().count()).fold(4, usize::max);
    let row = |[name, share, shard, memory, decode, prefill, device]: [String; 7]| {
        format!(
            "{name:width$} {share:>7} {shard:>11} {memory:>11} {decode:>11} {prefill:>11}  {device}"
        )
    };
    let header = ["rank", "share", "holds", "room", "per token", "per prompt", "device"];
    let mut lines = vec![row(header.map(String::from))];
    lines.extend(plan.ranks.iter().map(|rank| match &rank.problem {
        Some(problem) => format!("{:width$} absent: {problem}", rank.name),
        None => row([
            rank.name.clone(),
            format!("{:.1}%", 100.0 * rank.share),
            ByteSize(rank.shard_bytes).to_string(),
            ByteSize(rank.memory_bytes).to_string(),
            format!("{:.2} ms", 1e3 * rank.decode_seconds),
            format!("{:.0} ms", 1e3 * rank.prefill_seconds),
            rank.device.clone().unwrap_or_default(),
        ]),
    }));
    lines.push(format!(
        "\nThe ranks divide {} as {}.\n\
         The coordinator keeps {} of weights, and up to {} of KV cache for a context of {} tokens.\n\
         Predicted: {:.1} tokens/s of decode, and {:.2} s for a prompt of 512 tokens.",
        ByteSize(plan.sharded_bytes),
        if plan.whole_experts { "whole experts" } else { "slices of every expert" },
        ByteSize(plan.decoder_bytes),
        ByteSize(plan.kv_bytes),
        plan.context,
        1.0 / plan.decode_seconds,
        plan.prefill_seconds,
    ));
    let roomy = plan.ranks.iter().filter(|rank| rank.fits_whole_model).count();
    if roomy > 1 {
        lines.push(format!(
            "The whole model fits on each of {roomy} ranks. For a file of requests, one \
             `partita batch --shard` on each machine beats sharding the model."
        ));
    }
    lines
}
