//! What computing experts costs on a device.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::{
    device::{Device, LoadedParcel},
    error::Result,
    grouped::{Activation, Expert, Parcel, Route, Routes, Rows},
    weights::{Format, Matrix},
};

/// Seconds per call, per byte read and per arithmetic operation.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cost {
    /// For a call that does next to nothing.
    pub fixed: f64,
    /// For each byte of weights, when memory is the limit.
    pub per_byte: f64,
    /// For each multiplication or addition, when arithmetic is the limit.
    pub per_operation: f64,
}

const HIDDEN: usize = 1024;
const WIDTH: usize = 512;

/// Larger than most caches, so that weights come from memory as a model's do.
const SAMPLE_BYTES: usize = 96 << 20;

/// Longer than a scheduler's slices, so that a device which is shared or throttled shows it.
const SAMPLE_TIME: Duration = Duration::from_millis(120);

impl Cost {
    /// The time of one call. Reading and arithmetic overlap, so the slower one decides.
    pub fn seconds(&self, bytes: f64, operations: f64) -> f64 {
        self.fixed + (bytes * self.per_byte).max(operations * self.per_operation)
    }

    /// Times a layer of random experts in `format`, host to host, in about half a second.
    pub fn measure(device: &Device, format: Format) -> Result<Self> {
        let matrix = |rows, columns| Matrix::random(format, rows, columns, 0, 0.02).map(Into::into);
        let (gate, up) = (Some(matrix(WIDTH, HIDDEN)?), matrix(WIDTH, HIDDEN)?);
        let expert = Expert { gate, up, down: matrix(HIDDEN, WIDTH)? };
        let experts = SAMPLE_BYTES / expert.bytes();
        let pieces = (0..experts).map(|index| (index, expert.clone())).collect();
        let parcel = Parcel::new(Activation::swiglu(), HIDDEN, experts + 1, pieces)?;
        let loaded = device.load_parcel(&parcel)?;

        let fixed = time(&loaded, 1, experts..experts + 1, SAMPLE_TIME / 20)?;
        let beyond_fixed = |seconds: f64| (seconds - fixed).max(seconds / 10.0);
        let reading = beyond_fixed(time(&loaded, 1, 0..experts, SAMPLE_TIME)?);
        let (rows, routes) = (64, 8);
        let computing = beyond_fixed(time(&loaded, rows, 0..routes, SAMPLE_TIME)?);
        Ok(Self {
            fixed,
            per_byte: reading / parcel.bytes() as f64,
            per_operation: computing / (rows * routes * 2 * 3 * HIDDEN * WIDTH) as f64,
        })
    }
}

/// The mean seconds, after a warm-up, that `rows` rows take through all of `experts`.
fn time(
    parcel: &LoadedParcel,
    rows: usize,
    experts: std::ops::Range<usize>,
    duration: Duration,
) -> Result<f64> {
    let row = experts.map(|expert| Route { expert: expert as u32, weight: 0.1 });
    let routes = Routes::new(row.len(), row.collect::<Vec<_>>().repeat(rows))?;
    let rows = Rows::new(HIDDEN, vec![0.5; rows * HIDDEN])?;
    let _warm_up = parcel.partial(&rows, &routes)?;
    let (start, mut calls) = (Instant::now(), 0);
    while calls == 0 || start.elapsed() < duration {
        let _sample = parcel.partial(&rows, &routes)?;
        calls += 1;
    }
    Ok(start.elapsed().as_secs_f64() / f64::from(calls))
}
