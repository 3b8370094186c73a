//! One layer of experts on the GPU, host to host as a rank runs it, with fresh routes on each call.
//! `gpu_experts.py` times the same in PyTorch.
//!
//! `cargo run --release -p partita-benches --bin gpu_experts [FORMAT]`

use std::time::{Duration, Instant};

use partita_engine::*;
use rand::{SeedableRng, rngs::ChaCha8Rng, seq::index::sample};

/// Name, hidden size, intermediate size, experts and routes per row.
const SHAPES: [(&str, usize, usize, usize, usize); 4] = [
    ("Granite", 1024, 512, 32, 8),
    ("Qwen3-30B-A3B", 2048, 768, 128, 8),
    ("gpt-oss-20b", 2880, 2880, 32, 4),
    ("Mixtral", 4096, 14336, 8, 2),
];
const WARM_UP: usize = 20;
const CALLS: usize = 100;

fn layer(format: Format, hidden: usize, width: usize, experts: usize) -> Result<ExpertLayer> {
    let linear = |seed: usize, rows, columns: usize| {
        let deviation = (columns as f32).powf(-0.5);
        Matrix::random(format, rows, columns, seed as u64, deviation).map(Linear::from)
    };
    let expert = |index: usize| {
        Ok(Expert {
            gate: Some(linear(3 * index, width, hidden)?),
            up: linear(3 * index + 1, width, hidden)?,
            down: linear(3 * index + 2, hidden, width)?,
        })
    };
    ExpertLayer::new(Activation::swiglu(), (0..experts).map(expert).collect::<Result<_>>()?)
}

fn median_time(parcel: &LoadedParcel, rows: &Rows, experts: usize, top: usize) -> Result<Duration> {
    let rng = &mut ChaCha8Rng::seed_from_u64(0);
    let mut times = Vec::new();
    for _ in 0..WARM_UP + CALLS {
        let chosen = (0..rows.count()).flat_map(|_| sample(rng, experts, top));
        let routes = chosen.map(|expert| Route { expert: expert as u32, weight: 1.0 / top as f32 });
        let routes = Routes::new(top, routes.collect())?;
        let began = Instant::now();
        let _partial = parcel.partial(rows, &routes)?;
        times.push(began.elapsed());
    }
    Ok(*times[WARM_UP..].select_nth_unstable(CALLS / 2).1)
}

fn main() -> Result<()> {
    let name = std::env::args().nth(1).unwrap_or("BF16".into());
    let format =
        Format::ALL.iter().find(|format| format!("{format:?}").eq_ignore_ascii_case(&name));
    let &format = format.ok_or_else(|| Error::Input(format!("{name} is not a format")))?;
    let device = Device::gpu(GpuOptions::default())?;
    println!("{format:?} on {device:?}, median microseconds");
    println!("{:<14} {:>8} {:>8} {:>8} {:>12}", "", "1 row", "32 rows", "512 rows", "MB for 1 row");
    for (name, hidden, width, experts, top) in SHAPES {
        if hidden % format.block_values() != 0 {
            continue;
        }
        let layer = layer(format, hidden, width, experts)?;
        let parcel = device.load_parcel(&layer.parcel(&layer.pieces())?)?;
        print!("{name:<14}");
        for count in [1, 32, 512] {
            let values = Matrix::random(Format::F32, count, hidden, 0, 1.0)?.to_values()?;
            let time = median_time(&parcel, &Rows::new(hidden, values)?, experts, top)?;
            print!(" {:>8}", time.as_micros());
        }
        println!(" {:>12.1}", (top * layer.experts()[0].bytes()) as f64 / 1e6);
    }
    Ok(())
}
