//! The shared tests on the GPU, and tests of what is particular to it.

mod blocks;
mod experts;
mod failures;
mod mma;
mod sharing;

use std::sync::{Arc, OnceLock};

use super::{
    driver::{Abilities, Connection},
    runtime::Gpu,
};
use crate::{decoder::Standalone, *};

crate::conformance::suite!(super::test_devices);

#[test]
fn sparse_long_contexts() {
    let devices = [cpu()]
        .into_iter()
        .chain(test_devices().into_iter().take(1));
    crate::conformance::sparse::long_contexts_agree(&Vec::from_iter(devices));
}

/// The best adapter, or `None` after saying that the test is skipped.
fn open(memory: Option<u64>, restrict: impl FnOnce(Abilities) -> Abilities) -> Option<Gpu> {
    if adapters().is_empty() {
        assert!(
            std::env::var_os("PARTITA_REQUIRE_GPU").is_none(),
            "no GPU adapter was found"
        );
        eprintln!("GPU tests are skipped: no adapter was found");
        return None;
    }
    let connect = |adapter| Connection::new(adapter, restrict(Abilities::of(adapter)));
    Some(
        Gpu::open(
            &GpuOptions {
                index: None,
                memory,
            },
            connect,
        )
        .unwrap(),
    )
}

/// No optional feature, and banks so small that weights and rows are split.
fn poorest(abilities: Abilities) -> Abilities {
    Abilities {
        least_subgroup: None,
        cooperative_subgroup: None,
        mma: false,
        threads: 128,
        portion: 48 << 10,
        ..abilities
    }
}

/// The best adapter as it is, at its poorest, and without `mma` if it has that. Tests share them,
/// and so their kernels.
pub(crate) fn test_devices() -> Vec<Device> {
    static DEVICES: OnceLock<Vec<Device>> = OnceLock::new();
    let open_all = || {
        let best = open(None, |abilities| abilities);
        let has_mma = best.as_ref().is_some_and(|gpu| gpu.abilities.mma);
        let without = has_mma.then(|| open(None, |it| Abilities { mma: false, ..it }));
        let all = [best, open(None, poorest), without.flatten()];
        all.into_iter()
            .flatten()
            .map(|gpu| Device(Arc::new(gpu)))
            .collect()
    };
    DEVICES.get_or_init(open_all).clone()
}

/// An imagined adapter with cooperative matrices.
#[cfg(target_os = "linux")]
pub(super) fn cooperative(subgroup: u32) -> Abilities {
    Abilities {
        least_subgroup: Some(32),
        cooperative_subgroup: Some(subgroup),
        mma: false,
        timestamps: false,
        software: false,
        shares_ram: false,
        threads: 1024,
        binding: 1 << 30,
        portion: 1 << 30,
    }
}

fn cpu() -> Device {
    Device::cpu(CpuOptions::default()).unwrap()
}

fn values(seed: u64, count: usize, deviation: f32) -> Vec<f32> {
    Matrix::random(Format::F32, 1, count, seed, deviation)
        .unwrap()
        .to_values()
        .unwrap()
}

/// Keeps the size of its input.
fn linear(format: Format, seed: u64, rows: usize, columns: usize) -> Linear {
    Matrix::random(format, rows, columns, seed, (columns as f32).powf(-0.5))
        .unwrap()
        .into()
}

fn layer(format: Format, experts: u64, hidden: usize, width: usize) -> ExpertLayer {
    let expert = |index: u64| Expert {
        gate: Some(linear(format, 3 * index, width, hidden)),
        up: linear(format, 3 * index + 1, width, hidden),
        down: linear(format, 3 * index + 2, hidden, width),
    };
    ExpertLayer::new(Activation::swiglu(), (0..experts).map(expert).collect()).unwrap()
}

/// Each row's error, relative to its length, must be within what rounding to f16 explains.
#[track_caller]
fn assert_close(found: &Rows, expected: &Rows, context: &str) {
    assert_eq!(found.values().len(), expected.values().len(), "{context}");
    for (index, (found, expected)) in found.iter().zip(expected.iter()).enumerate() {
        let pairs = found
            .iter()
            .zip(expected)
            .map(|(&a, &b)| (f64::from(a), f64::from(b)));
        let (error, size) = pairs.fold((0.0, 0.0), |(e, s), (a, b)| {
            (e + (a - b).powi(2), s + b * b)
        });
        let error = (error / size).sqrt();
        assert!(error <= 3e-3, "{context}: row {index} is off by {error}");
    }
}
