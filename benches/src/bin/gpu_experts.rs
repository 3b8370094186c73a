//! One layer of experts on the GPU, host to host as a rank runs it, with fresh routes on each call.
//! `gpu_experts.py` times the same in PyTorch.
//!
//! `cargo run --release -p partita-benches --bin gpu_experts [FORMAT]`

use std::time::Instant;

use partita_benches::{chosen_format, median};
use partita_engine::*;
use rand::{SeedableRng, rngs::ChaCha8Rng};

const WARM_UP: usize = 20;
const CALLS: usize = 100;

fn main() -> Result<()> {
    let (format, shapes) = chosen_format()?;
    let (device, rng) = (
        Device::gpu(GpuOptions::default())?,
        &mut ChaCha8Rng::seed_from_u64(0),
    );
    println!("{format:?} on {device:?}, median microseconds");
    println!(
        "{:<14} {:>8} {:>8} {:>8} {:>12}",
        "", "1 row", "32 rows", "512 rows", "MB for 1 row"
    );
    for shape in shapes {
        let shard = shape.shard(format)?;
        let loaded = device.load_shard(&shard)?;
        print!("{:<14}", shape.name);
        for count in [1, 32, 512] {
            let rows = shape.rows(count)?;
            let call = |_| {
                let (routes, began) = (shape.routes(count, rng)?, Instant::now());
                loaded
                    .partial(&rows, &routes)
                    .map(|_| began.elapsed().as_secs_f64())
            };
            let mut times = (0..WARM_UP + CALLS).map(call).collect::<Result<Vec<_>>>()?;
            print!(" {:>8.0}", 1e6 * median(times.split_off(WARM_UP)));
        }
        println!(
            " {:>12.1}",
            (shape.routes * shard.bytes() / shape.experts) as f64 / 1e6
        );
    }
    Ok(())
}
