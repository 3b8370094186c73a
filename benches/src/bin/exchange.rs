//! Times one layer's exchange with a rank on loopback, with next to no arithmetic in it.

use partita::{Coordinator, grouped::*};

const HIDDEN: usize = 1024;

/// The median microseconds that the coordinator waits for an expert of one column.
async fn time(rows: usize, calls: usize) -> partita::Result<f64> {
    let matrix = |rows, columns| Matrix::from_values(Format::F32, rows, columns, &[0.01; HIDDEN]);
    let expert =
        Expert { gate: None, up: matrix(1, HIDDEN)?.into(), down: matrix(HIDDEN, 1)?.into() };
    let layer = ExpertLayer::new(Activation::Relu2, vec![expert])?;
    let coordinator =
        Coordinator::builder().layers([layer]).shares([0.0, 1.0]).threads(2).start().await?;
    let mut waits = Vec::new();
    for _ in 0..calls {
        let before = coordinator.status().ranks[1].wait_time;
        coordinator.apply(0, Rows::zeros(rows, HIDDEN), Routes::dense(rows)).await?;
        let waited = coordinator.status().ranks[1].wait_time - before;
        waits.push(waited.as_secs_f64() * 1e6);
    }
    waits.sort_by(f64::total_cmp);
    Ok(waits[calls / 2])
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> partita::Result<()> {
    for (rows, calls) in [(1, 5000), (16, 1000), (512, 50)] {
        let microseconds = time(rows, calls).await?;
        println!("{rows:4} rows of {HIDDEN}: the coordinator waits {microseconds:.0} us");
    }
    Ok(())
}
