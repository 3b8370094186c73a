//! `partita plan`

use bytesize::ByteSize;
use clap::Args;
use miette::{IntoDiagnostic, Result};
use partita::{Cost, PlanPreview, ScalePreview, Split, StageInfo};
use serde_json::json;

use super::{load::Load, output, size::size, terminal};

#[derive(Args)]
pub(super) struct Plan {
    /// Plan from the model's config.json alone, without downloading its weights
    #[arg(long)]
    random_weights: bool,
    /// Instead, predict 1 to 64 machines with this one's processor, on four kinds of network
    #[arg(long, conflicts_with_all = ["cluster", "ranks", "shares"])]
    scale: bool,
    /// Machines that read and multiply so fast instead, in GB/s and GFLOP/s, such as 60,1000
    #[arg(long, value_name = "READ,MULTIPLY", requires = "scale", value_parser = machine)]
    machine: Option<Cost>,
    /// Machines with so much memory instead, such as 64GiB [default: what is free here]
    #[arg(long, value_name = "SIZE", requires = "scale", value_parser = size)]
    machine_memory: Option<ByteSize>,
    /// Print the plan as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    load: Load,
}

impl Plan {
    pub(super) async fn execute(self) -> Result<()> {
        let builder = self.load.builder()?;
        let builder = if self.random_weights {
            builder.random_weights()
        } else {
            builder
        };
        let bar = terminal::bar("{binary_bytes}/{binary_total_bytes}");
        let shown = bar.clone();
        let builder = builder.on_progress(move |progress| terminal::show(&shown, progress));
        let described = match self.scale {
            true => builder
                .predict_scale_with(self.machine, self.machine_memory.map(|size| size.0))
                .await
                .map(|it| (tabulate(&it), json!({"scale": it}))),
            false => builder
                .plan()
                .await
                .map(|plan| (describe(&plan), json!(plan))),
        };
        bar.finish_and_clear();
        let (lines, object) = described.into_diagnostic()?;
        if self.json {
            output::json(&object)
        } else {
            output::line(&lines.join("\n"))
        }
    }
}

fn machine(text: &str) -> Result<Cost, &'static str> {
    let seconds = |rate: &str| {
        rate.trim()
            .parse()
            .ok()
            .filter(|it: &f64| it.is_normal() && *it > 0.0)
            .map(|it| 1e-9 / it)
    };
    let rates = text
        .split_once(',')
        .and_then(|(read, multiply)| seconds(read).zip(seconds(multiply)));
    let (per_byte, per_operation) = rates.ok_or("give two positive numbers, such as 60,1000")?;
    Ok(Cost {
        fixed: 0.0,
        per_byte,
        per_operation,
    })
}

/// A row for each network, and a column for each number of machines.
fn tabulate(previews: &[ScalePreview]) -> Vec<String> {
    let networks: Vec<_> = previews.chunk_by(|a, b| a.network == b.network).collect();
    let row = |name: &str, cells: &[ScalePreview], cell: fn(&ScalePreview) -> String| {
        format!(
            "{name:10}{}",
            String::from_iter(cells.iter().map(|it| format!("{:>14}", cell(it))))
        )
    };
    let mut lines =
        vec!["Predicted tokens/s (prefill / decode), and the split that gives them".into()];
    lines.push(row("machines", networks[0], |it| it.ranks.to_string()));
    for cells in networks {
        lines.extend([row(&cells[0].network, cells, speeds), row("", cells, split)]);
    }
    lines
}

fn speeds(cell: &ScalePreview) -> String {
    match cell.fits {
        true => format!(
            "{:.0} / {:.1}",
            cell.prefill_tokens_per_second, cell.decode_tokens_per_second
        ),
        false => "does not fit".into(),
    }
}

/// Such as `tensor of 4`, or `2 x tensor` for two stages.
fn split(cell: &ScalePreview) -> String {
    match cell.split {
        None => String::new(),
        Some(_) if cell.used_ranks == 1 => "alone".into(),
        Some(split) if cell.stages == 1 || split == Split::Layers => {
            format!("{split} of {}", cell.used_ranks)
        }
        Some(split) => format!("{} x {split}", cell.stages),
    }
}

fn describe_stage((index, stage): (usize, &StageInfo)) -> String {
    let (first, last) = (stage.first_layer, stage.first_layer + stage.layers - 1);
    let how = match stage.split {
        Split::Experts => ", which divide the experts",
        Split::Tensor => ", which divide the heads and the experts",
        _ => "",
    };
    format!(
        "Stage {index}: layers {first} to {last} on {}{how}",
        stage.ranks.join(", ")
    )
}

fn describe(plan: &PlanPreview) -> Vec<String> {
    let width = plan
        .ranks
        .iter()
        .map(|rank| rank.name.chars().count())
        .fold(4, usize::max);
    let row = |[name, share, shard, memory, decode, prefill, device]: [String; 7]| {
        format!(
            "{name:width$} {share:>7} {shard:>11} {memory:>11} {decode:>11} {prefill:>11}  {device}"
        )
    };
    let header = [
        "rank",
        "share",
        "holds",
        "room",
        "per token",
        "per prompt",
        "device",
    ];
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
    lines.push(String::new());
    lines.extend(plan.stages.iter().enumerate().map(describe_stage));
    lines.push(format!(
        "\nThe ranks hold {} of experts and output head{}.\n\
         Attention takes {} more, and up to {} of KV cache for a context of {} tokens.\n\
         Predicted: {:.1} tokens/s of decode, and {:.2} s for a prompt of 512 tokens.\n{}",
        ByteSize(plan.sharded_bytes),
        if plan.whole_experts {
            ", each expert whole"
        } else {
            ""
        },
        ByteSize(plan.decoder_bytes),
        ByteSize(plan.kv_bytes),
        plan.context,
        1.0 / plan.decode_seconds,
        plan.prefill_seconds,
        plan.gain,
    ));
    if let Some(job) = &plan.running_job {
        lines.push(format!(
            "These ranks are at work for {job}. Their room counts as it was before that."
        ));
    }
    let roomy = plan
        .ranks
        .iter()
        .filter(|rank| rank.fits_whole_model)
        .count();
    if roomy > 1 {
        lines.push(format!(
            "The whole model fits on each of {roomy} ranks. For a file of requests, one \
             `partita batch --shard` on each machine beats sharding the model."
        ));
    }
    lines
}
