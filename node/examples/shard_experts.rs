//! Shards a program's own expert weights over three unequal ranks, and applies one grouped
//! operation to them.
//!
//! `cargo run --example shard_experts`

use partita::{Coordinator, grouped::*};

const HIDDEN: usize = 64;
const WIDTH: usize = 96;

fn wave(count: usize, phase: usize) -> Vec<f32> {
    (0..count)
        .map(|i| ((i * i + phase) as f32).sin() / 4.0)
        .collect()
}

fn linear(outputs: usize, inputs: usize, phase: usize) -> Result<Linear, partita::EngineError> {
    let weight = Matrix::from_values(Format::F32, outputs, inputs, &wave(outputs * inputs, phase))?;
    Ok(Linear {
        weight,
        bias: Some(wave(outputs, phase)),
    })
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> partita::Result<()> {
    let mut experts = Vec::new();
    for phase in [0, 3, 6, 9] {
        experts.push(Expert {
            gate: Some(linear(WIDTH, HIDDEN, phase)?),
            up: linear(WIDTH, HIDDEN, phase + 1)?,
            down: linear(HIDDEN, WIDTH, phase + 2)?,
        });
    }
    let layer = ExpertLayer::new(Activation::swiglu(), experts)?;

    // Two rows, each routed to two experts.
    let rows = Rows::new(HIDDEN, wave(2 * HIDDEN, 99))?;
    let routes = [(0, 0.7), (2, 0.3), (3, 0.5), (1, 0.5)];
    let routes = Routes::new(
        2,
        routes
            .map(|(expert, weight)| Route { expert, weight })
            .into(),
    )?;

    let builder = Coordinator::builder()
        .layers([layer.clone()])
        .shares([1.0, 2.0, 3.0]);
    let coordinator = builder.start().await?;
    let sharded = coordinator.apply(0, rows.clone(), routes.clone()).await?;
    for rank in coordinator.status().ranks {
        println!("rank {} holds {} bytes", rank.name, rank.shard_bytes);
    }

    let device = Device::cpu(CpuOptions::default())?;
    let whole = WholeOperation::load(&device, &layer)?.apply(&rows, &routes)?;
    let differences = sharded
        .values()
        .iter()
        .zip(whole.values())
        .map(|(a, b)| (a - b).abs());
    let largest = differences.fold(0.0, f32::max);
    println!("the largest difference from the whole operation is {largest:e}");
    assert!(largest < 1e-4);
    Ok(())
}
