//! Formats against the gguf Python package, and views against the matrices that they stand for.

use std::ops::Range;

use proptest::prelude::*;
use safetensors::SafeTensors;

use super::{Format, Matrix};
use crate::checkpoint::tests::{fixtures, seeded};

fn root_mean_square(values: impl ExactSizeIterator<Item = f32>) -> f32 {
    let count = values.len() as f64;
    (values.map(|x| f64::from(x).powi(2)).sum::<f64>() / count).sqrt() as f32
}

fn normal(rows: usize, columns: usize) -> Matrix {
    Matrix::random(Format::F32, rows, columns, 7, 1.0).unwrap()
}

fn rounded(format: Format, values: &[f32]) -> Vec<f32> {
    Matrix::from_values(format, 1, values.len(), values)
        .unwrap()
        .to_values()
        .unwrap()
}

#[test]
fn blocks_decode_as_in_the_gguf_package() {
    let bytes = std::fs::read(fixtures().join("formats/blocks.safetensors")).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    for format in Format::ALL.iter().filter(|format| !format.is_float()) {
        let [found, expected] =
            [("blocks", *format), ("values", Format::F32)].map(|(part, kind)| {
                let bytes = file
                    .tensor(&format!("{format}.{part}"))
                    .unwrap()
                    .data()
                    .to_vec();
                Matrix::from_bytes(kind, 1, 1024, bytes)
                    .unwrap()
                    .to_values()
                    .unwrap()
            });
        assert!(found == expected, "{format}");
    }
}

#[test]
fn names_are_read_in_either_case() {
    for format in Format::ALL {
        assert_eq!(
            format.to_string().to_lowercase().parse::<Format>().unwrap(),
            *format
        );
    }
    assert!(
        "q4_k_m"
            .parse::<Format>()
            .unwrap_err()
            .to_string()
            .contains("\"q4_k_m\" is not")
    );
}

#[test]
fn quantizers_beat_rounding_over_the_whole_range() {
    let values = normal(16, 1024).to_values().unwrap();
    // Rounding each run of 32 to `levels` even steps between its extremes, or for a format
    // without a minimum, between its peak and the opposite.
    let plain = |levels: f32, has_minimum: bool| {
        let errors = values.chunks(32).flat_map(|run| {
            let (low, high) = run
                .iter()
                .fold((0f32, 0f32), |(a, b), x| (a.min(*x), b.max(*x)));
            let (low, range) = if has_minimum {
                (low, high - low)
            } else {
                (0.0, 2.0 * high.max(-low))
            };
            run.iter()
                .map(move |x| (x - low) - ((x - low) * levels / range).round() * range / levels)
        });
        root_mean_square(errors.collect::<Vec<_>>().into_iter())
    };
    let bounds = [
        (Format::Q8_0, plain(254.0, false) * 1.01),
        (Format::Q4_0, plain(16.0, false)),
        (Format::Q4_K, plain(15.0, true) * 0.95),
    ];
    for (format, bound) in bounds {
        let error = root_mean_square(
            rounded(format, &values)
                .iter()
                .zip(&values)
                .map(|(a, b)| a - b),
        );
        assert!(error < bound, "{format}: {error} against {bound}");
    }
}

#[test]
fn quantizers_keep_flat_and_lopsided_blocks() {
    let shapes: [fn(usize) -> f32; 6] = [
        |_| 0.0,
        |_| 0.5,
        |_| -0.5,
        |i| if i == 77 { -0.5 } else { 0.0 },
        |i| 0.4 + (i % 32) as f32 / 320.0,
        |i| 1e-30 * i as f32,
    ];
    for format in [Format::Q8_0, Format::Q4_0, Format::Q4_K] {
        for (index, shape) in shapes.iter().enumerate() {
            let values: Vec<f32> = (0..256).map(shape).collect();
            let close = rounded(format, &values)
                .iter()
                .zip(&values)
                .all(|(a, b)| (a - b).abs() < 0.04);
            assert!(close, "{format}, shape {index}");
        }
    }
}

#[test]
fn random_values_have_the_deviation_and_no_two_rows_are_equal() {
    for format in Format::ALL {
        for deviation in [0.005, 1.0] {
            let matrix = Matrix::random(*format, 64, 2048, 3, deviation).unwrap();
            let values = matrix.to_values().unwrap();
            let mean = values.iter().sum::<f32>() / values.len() as f32 / deviation;
            let spread = root_mean_square(values.iter().copied()) / deviation;
            assert!(
                mean.abs() < 0.02 && (spread - 1.0).abs() < 0.1,
                "{format}: {mean}, {spread}"
            );
            let rows: Vec<_> = values.chunks(2048).collect();
            assert!(
                (1..64).all(|row| !rows[..row].contains(&rows[row])),
                "{format}"
            );
            let other = Matrix::random(*format, 64, 2048, 4, deviation).unwrap();
            assert!(other.read().unwrap() != matrix.read().unwrap(), "{format}");
        }
    }
}

#[test]
fn views_move_values_where_they_say() {
    let (stored, at) = (normal(70, 45), |row: usize, column: usize| {
        row * 45 + column
    });
    for stored in [stored.clone(), stored.converted(Format::BF16)] {
        let values = stored.to_values().unwrap();
        let turned = stored.clone().transposed().to_values().unwrap();
        assert!((0..70 * 45).all(|i| turned[i] == values[at(i % 70, i / 70)]));
        let odd = stored
            .pick_rows(35, |row| 69 - 2 * row)
            .to_values()
            .unwrap();
        assert!((0..35 * 45).all(|i| odd[i] == values[at(69 - 2 * (i / 45), i % 45)]));
    }
    // Large enough to be shared among threads.
    let large = normal(301, 768);
    let whole = Matrix::from_values(Format::Q4_K, 301, 768, &large.to_values().unwrap()).unwrap();
    assert!(large.converted(Format::Q4_K).read().unwrap() == whole.read().unwrap());
}

/// Some of `0..length`, cut at multiples of `step`.
fn part(length: usize, step: usize, cuts: [usize; 2]) -> Range<usize> {
    let [a, b] = cuts.map(|cut| cut % (length / step + 1) * step);
    a.min(b)..a.max(b)
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn a_rectangle_of_any_source_is_that_rectangle_of_the_whole(
        format in proptest::sample::select(Format::ALL),
        view in 0..5,
        (rows, columns) in any::<([usize; 2], [usize; 2])>(),
    ) {
        let random = Matrix::random(format, 9, 1280, 1, 1.0).unwrap();
        let matrix = match view {
            0 => random,
            1 => random.pick_rows(9, |row| row * 2 % 9),
            4 => random.decoded(),
            2 => normal(1280, 9).transposed(),
            _ => normal(9, 1280).converted(Format::Q4_0),
        };
        let format = matrix.format();
        let whole = Matrix::from_bytes(format, 9, 1280, matrix.read().unwrap()).unwrap();
        let (rows, columns) = (part(9, 1, rows), part(1280, format.block_values(), columns));
        let cut = |matrix: Matrix| matrix.slice_rows(rows.clone()).slice_columns(columns.clone());
        prop_assert!(cut(matrix).read().unwrap() == cut(whole).read().unwrap());
    }
}
