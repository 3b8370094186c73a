//! Whether `auto` chooses well: one layer of experts, resident on the GPU and not, beside the same
//! layer forced onto each device. The three take turns, host to host, with fresh routes.
//!
//! `cargo run --release -p partita-benches --bin placement [FORMAT]`

use std::time::{Duration, Instant};

use partita_benches::{LayerShape, chosen_format, median};
use partita_engine::*;
use rand::{SeedableRng, rngs::ChaCha8Rng};

const ROWS: [usize; 8] = [1, 4, 16, 32, 64, 128, 512, 2048];

/// The choices take turns this often, each for a stretch of calls, as a model's layers would come.
const TURNS: usize = 5;
const STRETCH: Duration = Duration::from_millis(60);

/// For compiling kernels and correcting the profile.
const WARM_UP: Duration = Duration::from_millis(600);

/// A choice that is this many times slower than `auto` gets no further turn.
const HOPELESS: f64 = 3.0;

struct Outcome {
    /// Median seconds of auto, the CPU and the GPU.
    seconds: [f64; 3],
    chosen: Tally,
    /// Predicted over measured time: from calibration alone, and after the corrections.
    predictions: [f64; 2],
}

fn predicted(placer: &Placer) -> f64 {
    placer
        .trace()
        .tallies
        .iter()
        .flat_map(|tally| tally.predicted_seconds)
        .sum()
}

fn compare(
    auto: &Placer,
    shards: [&LoadedShard; 3],
    shape: LayerShape,
    count: usize,
) -> Result<Outcome> {
    let (rows, rng) = (shape.rows(count)?, &mut ChaCha8Rng::seed_from_u64(0));
    let mut stretch = |shard: &LoadedShard, duration| {
        let (began, mut times) = (Instant::now(), Vec::new());
        while times.is_empty() || began.elapsed() < duration {
            let (routes, start) = (shape.routes(count, rng)?, Instant::now());
            times.push(
                shard
                    .partial(&rows, &routes)
                    .map(|_| start.elapsed().as_secs_f64())?,
            );
        }
        Ok::<_, Error>(median(times))
    };
    auto.record(Recording::Totals);
    stretch(shards[0], Duration::ZERO)?;
    let first = predicted(auto);
    stretch(shards[2], STRETCH)?;
    stretch(shards[0], WARM_UP)?;
    auto.record(Recording::Totals);
    let mut times = [const { Vec::new() }; 3];
    for turn in 0..TURNS {
        for index in (turn..turn + 3).map(|index| index % 3) {
            if turn == 0 || times[index][0] < HOPELESS * times[0][0] {
                times[index].push(stretch(shards[index], STRETCH)?);
            }
        }
    }
    let mut products = auto.trace().tallies;
    products.retain(|tally| tally.family == ProviderOperationFamily::MatrixMultiply);
    let calls: u64 = products.iter().map(|tally| tally.calls).sum();
    let seconds = times.map(median);
    let predictions = [first, predicted(auto) / calls as f64].map(|it| it / seconds[0]);
    let chosen = products
        .into_iter()
        .max_by_key(|tally| tally.calls)
        .expect("auto has computed");
    Ok(Outcome {
        seconds,
        chosen,
        predictions,
    })
}

fn main() -> Result<()> {
    let (format, shapes) = chosen_format()?;
    let (cpu, gpu) = (
        Device::cpu(CpuOptions::default())?,
        Device::gpu(GpuOptions::default())?,
    );
    println!("{format:?} on {cpu:?} and {gpu:?}; median microseconds");
    println!(
        "{:14} weights   rows     auto      cpu      gpu  ratio  predicted/measured",
        ""
    );
    let placer = |experts| {
        Placer::new(
            cpu.clone(),
            PlacerOptions {
                gpu: Some(gpu.clone()),
                experts,
                profiles: None,
            },
        )
    };
    let (mut ratios, mut errors) = (Vec::new(), [Vec::new(), Vec::new()]);
    for shape in shapes {
        let shard = shape.shard(format)?;
        let on_cpu = placer(ExpertsOn::Cpu).load_shard(&shard, &Offload::default())?;
        for (place, spill) in [
            ("GPU", Offload::default()),
            ("RAM", Offload::of(0..shape.experts)),
        ] {
            let auto = placer(ExpertsOn::Auto);
            for processor in [Processor::Cpu, Processor::Gpu] {
                auto.calibrate(processor, &[format], Duration::MAX)?;
            }
            let placed = auto.load_shard(&shard, &spill)?;
            let on_gpu = placer(ExpertsOn::Gpu).load_shard(&shard, &spill)?;
            for count in ROWS {
                let Outcome {
                    seconds,
                    chosen,
                    predictions,
                } = compare(&auto, [&placed, &on_cpu, &on_gpu], shape, count)?;
                let [auto, cpu, gpu] = seconds.map(|seconds| 1e6 * seconds);
                let ratio = auto / cpu.min(gpu);
                println!(
                    "{:14} {place:7} {count:6} {auto:8.0} {cpu:8.0} {gpu:8.0} {ratio:6.2}  {predictions:.2?} {:?} {:?}",
                    shape.name, chosen.device, chosen.reason
                );
                ratios.push(ratio);
                errors
                    .iter_mut()
                    .zip(predictions)
                    .for_each(|(all, it)| all.push(100.0 * (it - 1.0).abs()));
            }
        }
    }
    let (worst, [first, corrected]) = (
        ratios.iter().copied().fold(0.0, f64::max),
        errors.map(median),
    );
    println!(
        "auto over the better forced choice: median {:.2}, worst {worst:.2}",
        median(ratios)
    );
    println!(
        "median error of predictions: {first:.0}% from calibration, {corrected:.0}% corrected"
    );
    Ok(())
}
