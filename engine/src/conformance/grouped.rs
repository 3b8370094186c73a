//! Seeded property tests of the grouped operations against the naive f64 version.

use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng, seq::IndexedRandom};

use crate::{grouped::naive, *};

const FLOATS: &[Format] = &[Format::F32, Format::F16, Format::BF16];

struct Case {
    layer: ExpertLayer,
    rows: Rows,
    routes: Routes,
}

/// Odd sizes, empty experts, repeated routes and no rows all come up. Each matrix has its own
/// format, one of `formats`.
fn case(seed: u64, formats: &[Format]) -> Case {
    let rng = &mut ChaCha8Rng::seed_from_u64(seed);
    let block = formats
        .iter()
        .map(|format| format.block_values())
        .max()
        .unwrap();
    let size = |rng: &mut ChaCha8Rng, least: usize| match (block, rng.random_range(0..3)) {
        (1, 0) => rng.random_range(least..6),
        (1, 1) => rng.random_range(least..100),
        _ => block.max(32) * rng.random_range(1..=if block > 32 { 2 } else { 5 }),
    };
    let gated = |gate, limit, offset| {
        Activation::GatedProduct(GatedProduct {
            gate,
            limit,
            offset,
        })
    };
    let activation = [
        Activation::swiglu(),
        Activation::Relu2,
        gated(Gate::Swish { alpha: 1.702 }, Some(0.9), 1.0),
        gated(Gate::GeluTanh, None, 0.0),
    ][seed as usize % 4];
    let hidden = size(rng, 1);
    let mut experts = Vec::new();
    for _ in 0..rng.random_range(1..6) {
        let width = size(rng, 0);
        experts.push(Expert {
            gate: (activation != Activation::Relu2).then(|| linear(rng, formats, width, hidden)),
            up: linear(rng, formats, width, hidden),
            down: linear(rng, formats, hidden, width),
        });
    }
    let count = [1, 2, 37, 5, 0, 1, if block > 32 { 19 } else { 130 }][seed as usize % 7];
    let per_row = rng.random_range(1..4);
    let route = |_| Route {
        expert: rng.random_range(0..experts.len() as u32),
        weight: rng.random_range(0.1..1.0),
    };
    Case {
        routes: Routes::new(per_row, (0..count * per_row).map(route).collect()).unwrap(),
        rows: Rows::new(hidden, values(rng, count * hidden)).unwrap(),
        layer: ExpertLayer::new(activation, experts).unwrap(),
    }
}

fn values(rng: &mut ChaCha8Rng, count: usize) -> Vec<f32> {
    (0..count).map(|_| rng.random_range(-1.7..1.7)).collect()
}

fn linear(rng: &mut ChaCha8Rng, formats: &[Format], rows: usize, columns: usize) -> Linear {
    let (format, deviation) = (
        *formats.choose(rng).unwrap(),
        (columns.max(1) as f32).powf(-0.5),
    );
    let lazy = Matrix::random(format, rows, columns, rng.random(), deviation).unwrap();
    let weight = Matrix::from_bytes(format, rows, columns, lazy.read().unwrap()).unwrap();
    Linear {
        weight,
        bias: rng.random_bool(0.5).then(|| values(rng, rows)),
    }
}

/// Devices may round activations to the weights' own precision: 16 bits for floats, and 8 beside
/// quantised weights. Inputs and weights are scaled so that outputs are near 1.
fn tolerance(formats: &[Format]) -> f64 {
    match formats {
        [Format::F32] => 2e-3,
        _ if formats.iter().all(|format| FLOATS.contains(format)) => 1e-2,
        _ => 2e-2,
    }
}

#[track_caller]
fn assert_close(found: &Rows, expected: &[f64], tolerance: f64, context: &str) {
    assert_eq!(found.values().len(), expected.len(), "{context}");
    let length = |row: &mut dyn Iterator<Item = f64>| row.map(|x| x * x).sum::<f64>().sqrt();
    for (index, (found, expected)) in found.iter().zip(expected.chunks(found.width())).enumerate() {
        let error = length(&mut found.iter().zip(expected).map(|(&a, b)| f64::from(a) - b));
        let size = length(&mut expected.iter().copied()).max((expected.len() as f64).sqrt());
        assert!(
            error <= tolerance * size,
            "{context}: row {index} is off by {}",
            error / size
        );
    }
}

fn check_whole(devices: &[Device], seed: u64, formats: &[Format]) {
    let Case {
        layer,
        rows,
        routes,
    } = case(seed, formats);
    let expected = naive::whole(&layer, &rows, &routes);
    for device in devices {
        let context = format!("{device:?}, {formats:?}, seed {seed}");
        let operation = WholeOperation::load(device, &layer).unwrap();
        let found = operation.apply(&rows, &routes).unwrap();
        assert_close(&found, &expected, tolerance(formats), &context);
        assert_eq!(
            found,
            operation.apply(&rows, &routes).unwrap(),
            "{context}: bits changed"
        );
    }
}

pub(crate) fn float_experts_equal_the_naive_operation(devices: &[Device]) {
    for (index, formats) in FLOATS.chunks(1).chain([FLOATS]).enumerate() {
        (0..14).for_each(|seed| check_whole(devices, 14 * index as u64 + seed, formats));
    }
}

pub(crate) fn quantised_experts_equal_the_naive_operation(devices: &[Device]) {
    for (index, &format) in Format::ALL
        .iter()
        .enumerate()
        .filter(|(_, f)| !FLOATS.contains(f))
    {
        for seed in [0, 2, 3, 6] {
            check_whole(devices, 7 * index as u64 + seed, &[format]);
        }
    }
    for seed in 0..3 {
        check_whole(
            devices,
            seed,
            &[Format::Q4_K, Format::Q6_K, Format::Q5_0, Format::BF16],
        );
    }
}

/// Pieces are cut at random and dealt to random ranks, of which there may be more than columns.
pub(crate) fn reduced_partials_equal_the_whole(devices: &[Device]) {
    for (seed, device) in (100..128).zip(devices.iter().cycle()) {
        let formats = if seed % 3 == 0 {
            &[Format::Q8_0]
        } else {
            &[Format::F32]
        };
        let Case {
            layer,
            rows,
            routes,
        } = case(seed, formats);
        let rng = &mut ChaCha8Rng::seed_from_u64(seed);
        let mut shards = vec![Vec::new(); rng.random_range(1..9)];
        for Piece {
            expert,
            mut columns,
        } in layer.pieces()
        {
            let block = formats[0].block_values();
            while !columns.is_empty() {
                let end = columns.start + block * rng.random_range(1..=columns.len() / block);
                let rank = rng.random_range(0..shards.len());
                shards[rank].push(Piece::new(expert, columns.start..end));
                columns.start = end;
            }
        }
        let partials = shards.iter().map(|pieces| {
            ShardOperation::load(device, &layer, pieces)
                .unwrap()
                .partial(&rows, &routes)
                .unwrap()
        });
        let found = reduce(partials, layer.post_reduce(&routes).unwrap()).unwrap();
        let expected = naive::whole(&layer, &rows, &routes);
        assert_close(
            &found,
            &expected,
            tolerance(formats),
            &format!("{device:?}, seed {seed}"),
        );
    }
}

pub(crate) fn heads_equal_the_naive_product(devices: &[Device]) {
    let rng = &mut ChaCha8Rng::seed_from_u64(0);
    for formats in [
        Format::F32,
        Format::F16,
        Format::BF16,
        Format::Q8_0,
        Format::Q6_K,
    ]
    .chunks(1)
    {
        for count in [1, 3, 40] {
            let (tokens, hidden) = (rng.random_range(1..300), formats[0].block_values().max(96));
            let head = Linear {
                bias: None,
                ..linear(rng, formats, tokens, hidden)
            };
            let rows = Rows::new(hidden, values(rng, count * hidden)).unwrap();
            let wide = |row: &[f32]| row.iter().map(|&x| f64::from(x)).collect::<Vec<_>>();
            let expected: Vec<_> = rows
                .iter()
                .flat_map(|x| naive::linear(&head, &wide(x)))
                .collect();
            for device in devices {
                let found = device
                    .load_head(&head.weight)
                    .unwrap()
                    .logits(&rows)
                    .unwrap();
                let context = format!("{device:?}, {:?}, {count} rows", head.weight);
                assert_close(&found, &expected, tolerance(formats), &context);
            }
        }
    }
}
