//! Prints a line of JSON for each weight format: how fast one row reads its weights from memory,
//! and how fast many rows are multiplied.
//!
//! Usage: `cpu_kernels [THREADS [FORMAT...]]`. By default all cores, and all formats.

use std::{error::Error, time::Instant};

use partita_engine::{CpuOptions, Device, Format, Matrix, Rows};

const COLUMNS: usize = 2048;
/// Far larger than any cache.
const STREAMED_BYTES: usize = 256 << 20;
const MANY_ROWS: usize = 480;
const TRIES: usize = 5;

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let mut options = CpuOptions::default();
    if let Some(threads) = arguments.next() {
        options.threads = threads.parse()?;
    }
    let named: Vec<Format> = arguments
        .map(|name| name.parse())
        .collect::<Result<_, _>>()?;
    let device = Device::cpu(options)?;
    for &format in if named.is_empty() {
        Format::ALL
    } else {
        &named
    } {
        let outputs = STREAMED_BYTES / format.bytes(COLUMNS);
        let read = STREAMED_BYTES as f64 / seconds(&device, format, outputs, 1)?;
        let operations = (2 * MANY_ROWS * COLUMNS * COLUMNS) as f64;
        let multiplied = operations / seconds(&device, format, COLUMNS, MANY_ROWS)?;
        println!(
            r#"{{"device": "{device:?}", "format": "{format}", "one_row_gb_per_second": {:.1}, "many_rows_gflop_per_second": {:.1}}}"#,
            read / 1e9,
            multiplied / 1e9,
        );
    }
    Ok(())
}

/// The shortest time of one product.
fn seconds(
    device: &Device,
    format: Format,
    outputs: usize,
    rows: usize,
) -> partita_engine::Result<f64> {
    let matrix = device.load_head(&Matrix::random(format, outputs, COLUMNS, 1, 0.02)?)?;
    let rows = Rows::new(
        COLUMNS,
        Matrix::random(Format::F32, rows, COLUMNS, 2, 1.0)?.to_values()?,
    )?;
    (0..TRIES).try_fold(f64::INFINITY, |best, _| {
        let start = Instant::now();
        matrix.logits(&rows)?;
        Ok(best.min(start.elapsed().as_secs_f64()))
    })
}
