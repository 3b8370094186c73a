//! What more machines do for a model. The figures are modelled: the real actors, protocol and QUIC
//! run over shaped links, while each device waits the time that it would take.
//!
//!     cargo run --release -p partita-benches --bin modelled -- benches/configs/qwen3-32b --quantize q4_k

use std::time::Duration;

use clap::Parser;
use partita::{
    Coordinator, Cost, Format, Split,
    simulation::{ModelledCluster, ModelledRun},
};

#[derive(Parser)]
struct Arguments {
    /// A folder with a config.json
    model: String,
    #[arg(long)]
    quantize: Option<Format>,
    #[arg(long, value_delimiter = ',', default_value = "2,4,8")]
    machines: Vec<usize>,
    /// Each as its round trip in microseconds and its Gbit/s
    #[arg(long, value_delimiter = ',', default_value = "50:10,200:1,4000:0.3", value_parser = link)]
    links: Vec<Link>,
    /// What QUIC adds to a round trip, in microseconds; see the `round_trip` benchmark
    #[arg(long, default_value_t = 25)]
    quic: u64,
    /// The GB/s that a machine reads
    #[arg(long, default_value_t = 60.0)]
    read: f64,
    /// The GFLOP/s at which it multiplies
    #[arg(long, default_value_t = 1000.0)]
    multiply: f64,
    #[arg(long, default_value_t)]
    split: Split,
    #[arg(long, default_value_t = 32)]
    prompt_tokens: usize,
    #[arg(long, default_value_t = 16)]
    new_tokens: usize,
}

#[derive(Clone, Copy)]
struct Link {
    microseconds: u64,
    gigabits: f64,
}

fn link(text: &str) -> Result<Link, &'static str> {
    let parts = text
        .split_once(':')
        .and_then(|(time, rate)| time.parse().ok().zip(rate.parse().ok()));
    parts
        .map(|(microseconds, gigabits)| Link {
            microseconds,
            gigabits,
        })
        .ok_or("give a link such as 50:10")
}

impl Arguments {
    fn run(&self, machines: usize, link: Link) -> partita::Result<ModelledRun> {
        let builder = Coordinator::builder()
            .model(&self.model)
            .random_weights()
            .split(self.split);
        let builder = self
            .quantize
            .into_iter()
            .fold(builder, |builder, format| builder.quantize(format));
        let cost = Cost {
            fixed: 0.0,
            per_byte: 1e-9 / self.read,
            per_operation: 1e-9 / self.multiply,
        };
        let round_trip = Duration::from_micros(link.microseconds + self.quic);
        ModelledCluster::new(machines, cost, round_trip, link.gigabits * 125e6).run(
            builder,
            self.prompt_tokens,
            self.new_tokens,
        )
    }
}

fn main() -> partita::Result<()> {
    let arguments = Arguments::parse();
    let alone = arguments.run(1, arguments.links[0])?;
    let prefill = arguments.prompt_tokens as f64 / alone.prefill_seconds;
    println!(
        "Modelled. One machine: {prefill:.1} tokens/s of prefill, {:.2} of decode.",
        1.0 / alone.decode_seconds
    );
    println!(
        "Speeds as multiples of those, and the planner's predicted speeds as multiples of these:"
    );
    println!("    Gbit/s  machines   prefill predicted    decode predicted  plan");
    for &link in &arguments.links {
        for &machines in &arguments.machines {
            let run = arguments.run(machines, link)?;
            let stages = run
                .stages
                .iter()
                .map(|stage| format!("{} of {}", stage.split, stage.ranks.len()));
            println!(
                "{:10}{machines:10}{:10.2}{:10.2}{:10.2}{:10.2}  {}",
                link.gigabits,
                alone.prefill_seconds / run.prefill_seconds,
                run.prefill_seconds / run.predicted_prefill_seconds,
                alone.decode_seconds / run.decode_seconds,
                run.decode_seconds / run.predicted_decode_seconds,
                Vec::from_iter(stages).join(", ")
            );
        }
    }
    Ok(())
}
