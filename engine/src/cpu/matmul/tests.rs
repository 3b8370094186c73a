//! Every kernel of every instruction set against the naive product of the decoded weights.

use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};

use super::{Form, Input, Product, pack};
use crate::{
    cpu::{simd::LINE, test_cpus},
    grouped::naive,
    weights::{Format, Linear, Matrix},
};

/// Integers up to 127, which bf16 holds exactly. Each line reaches 127, and no two neighbours' sum
/// goes beyond, so 8 bits hold them too, and any error is the kernel's own.
fn exact_input(rng: &mut ChaCha8Rng, columns: usize) -> Vec<f32> {
    let mut before: i16 = 0;
    let value = |column| {
        before = match column % LINE {
            4 => 127,
            _ if column % 2 == 0 => rng.random_range(-127..=127),
            _ => rng.random_range(-127 - before.min(0)..=127 - before.max(0)),
        };
        f32::from(before) / 64.0
    };
    (0..columns).map(value).collect()
}

fn check(linear: &Linear, x: &[f32]) {
    let (outputs, columns) = (linear.weight.rows(), linear.weight.columns());
    let wide = |row: &[f32]| row.iter().map(|&x| x.into()).collect::<Vec<f64>>();
    let expected: Vec<_> = x
        .chunks(columns)
        .map(|x| naive::linear(linear, &wide(x)))
        .collect();
    let size = expected
        .iter()
        .flatten()
        .fold(1.0, |size: f64, y| size.max(y.abs()));
    for cpu in test_cpus() {
        let (packed, mut product) = (pack([linear].into_iter(), 1).unwrap(), Product::default());
        product.compute(&mut cpu.workspace().team, &packed, Input::new(x, columns));
        for (row, expected) in expected.iter().enumerate() {
            let mut found = vec![0.0; outputs];
            product.copy_row(0, row, &mut found);
            for (found, expected) in found.into_iter().zip(expected) {
                assert!(
                    (f64::from(found) - expected).abs() <= 2e-5 * size,
                    "{:?}, {:?}, row {row}: {found} is not {expected}",
                    cpu.isa,
                    linear.weight,
                );
            }
        }
    }
}

#[test]
fn kernels_equal_the_naive_product() {
    let rng = &mut ChaCha8Rng::seed_from_u64(0);
    for &format in Format::ALL {
        // Both dataflows, every height of tile, and more than one slab.
        for rows in [1, 2, 3, 4, 5, 6, 7, 8, 15, 35, 99] {
            let outputs = if rows == 99 {
                3
            } else if rows == 1 {
                400
            } else {
                rng.random_range(33..70)
            };
            let block = format.block_values();
            let columns = if block == 1 {
                rng.random_range(1..100)
            } else {
                2 * block
            };
            let weight = Matrix::random(format, outputs, columns, rng.random(), 0.1).unwrap();
            let bias = (rows % 7 != 0).then(|| exact_input(rng, outputs));
            let x: Vec<_> = (0..rows).flat_map(|_| exact_input(rng, columns)).collect();
            check(&Linear { weight, bias }, &x);
        }
    }
}

#[test]
fn the_largest_codes_do_not_overflow() {
    let one = half::f16::ONE.to_le_bytes();
    let blocks = [
        (Format::Q8_0, [&one[..], &[0x80; 32]].concat()),
        (Format::Q8_0, [&one[..], &[0x7f; 32]].concat()),
        (Format::Q4_0, [&one[..], &[0xff; 16]].concat()),
        (Format::Q5_0, [&one[..], &[0xff; 20]].concat()),
        (Format::IQ4_NL, [&one[..], &[0; 16]].concat()),
        (Format::Q3_K, [&[0xff; 108][..], &one].concat()),
        (Format::MXFP4, [&[127][..], &[0x77; 16]].concat()),
        (
            Format::NVFP4,
            [&[0x7e, 0x7f, 0x01, 0][..], &[0x77; 32]].concat(),
        ),
        (Format::Q4_K, [&one[..], &one, &[0xff; 140]].concat()),
        (Format::Q5_K, [&one[..], &one, &[0xff; 172]].concat()),
        (Format::Q6_K, [&[0xff; 192][..], &[0x80; 16], &one].concat()),
    ];
    for (format, block) in blocks {
        let columns = format.block_values();
        let linear = Matrix::from_bytes(format, 1, columns, block)
            .unwrap()
            .into();
        let pair = match pack([&linear].into_iter(), 1).unwrap()[0].form() {
            Form::BytePairs => [127.0, 0.0],
            _ => [127.0, 127.0],
        };
        for (rows, sign) in [(1, 1.0), (2, -1.0), (17, 1.0), (17, -1.0)] {
            check(&linear, &pair.map(|x| sign * x).repeat(rows * columns / 2));
        }
    }
}

#[test]
fn equal_neighbours_do_not_saturate_beside_the_largest_codes() {
    let block = [&half::f16::ONE.to_le_bytes()[..], &[0x7f; 32]].concat();
    let weight = Matrix::from_bytes(Format::Q8_0, 1, LINE, block).unwrap();
    let packed = pack([&weight.into()].into_iter(), 1).unwrap();
    for cpu in test_cpus() {
        for (rows, value) in [(1, 1.0), (2, -1.0), (17, 1.0), (17, -1.0)] {
            let (x, mut product) = (vec![value; rows * LINE], Product::default());
            product.compute(&mut cpu.workspace().team, &packed, Input::new(&x, LINE));
            let share = product.row(0, 0).next().unwrap()[0] / (127.0 * 32.0 * value);
            // Each of a pair is 63.5 steps, and is rounded by half of one.
            assert!((share - 1.0).abs() < 0.501 / 63.5, "{:?}: {share}", cpu.isa);
        }
    }
}
