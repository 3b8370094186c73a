//! Grouped operations over ranks, with no language model around them.

use partita::{Coordinator, Health, grouped::*};
use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};

fn values(rng: &mut ChaCha8Rng, count: usize) -> Vec<f32> {
    (0..count).map(|_| rng.random_range(-1.0..1.0)).collect()
}

fn layer(rng: &mut ChaCha8Rng, gated: bool) -> ExpertLayer {
    let hidden = rng.random_range(1..50);
    let widths: Vec<usize> = (0..rng.random_range(1..6))
        .map(|_| rng.random_range(0..40))
        .collect();
    let mut linear = |rows: usize, columns: usize| Linear {
        weight: Matrix::from_values(Format::F32, rows, columns, &values(rng, rows * columns))
            .unwrap(),
        bias: rng.random_bool(0.7).then(|| values(rng, rows)),
    };
    let expert = |&width: &usize| Expert {
        gate: gated.then(|| linear(width, hidden)),
        up: linear(width, hidden),
        down: linear(hidden, width),
    };
    let activation = if gated {
        Activation::swiglu()
    } else {
        Activation::Relu2
    };
    ExpertLayer::new(activation, widths.iter().map(expert).collect()).unwrap()
}

#[tokio::test]
async fn any_shares_give_the_whole_operation_and_the_same_bits_again() {
    let device = Device::cpu(CpuOptions::new(1, false)).unwrap();
    let mut remote_exchanges = 0;
    for seed in 0..24 {
        let rng = &mut ChaCha8Rng::seed_from_u64(seed);
        let layer = layer(rng, seed % 2 == 0);
        let shares: Vec<f64> = (0..rng.random_range(1..10))
            .map(|_| rng.random_range(0.1..4.0))
            .collect();
        let builder = Coordinator::builder()
            .layers([layer.clone()])
            .shares(shares);
        let coordinator = builder.start().await.unwrap();
        for count in [0, 1, 23] {
            let experts = layer.experts().len() as u32;
            let route = |_| Route {
                expert: rng.random_range(0..experts),
                weight: rng.random(),
            };
            let routes = Routes::new(2, (0..2 * count).map(route).collect()).unwrap();
            let rows = Rows::new(layer.hidden(), values(rng, count * layer.hidden())).unwrap();
            let whole = WholeOperation::load(&device, &layer)
                .unwrap()
                .apply(&rows, &routes)
                .unwrap();
            let found = coordinator
                .apply(0, rows.clone(), routes.clone())
                .await
                .unwrap();
            let size = whole
                .values()
                .iter()
                .fold(1.0f32, |most, x| most.max(x.abs()));
            let close = |(a, b): (&f32, &f32)| (a - b).abs() <= 1e-4 * size;
            assert_eq!(found.count(), count);
            assert!(
                found.values().iter().zip(whole.values()).all(close),
                "seed {seed}"
            );
            assert_eq!(found, coordinator.apply(0, rows, routes).await.unwrap());
        }
        let status = coordinator.status();
        assert_eq!(status.covered_exchanges, 0);
        remote_exchanges += status.ranks[1..]
            .iter()
            .map(|rank| rank.exchanges)
            .sum::<u64>();
    }
    assert!(remote_exchanges > 100);
}

#[tokio::test]
async fn bad_operands_are_refused_and_cost_no_rank() {
    let layer = layer(&mut ChaCha8Rng::seed_from_u64(1), true);
    let hidden = layer.hidden();
    let coordinator = Coordinator::builder()
        .layers([layer])
        .ranks(2)
        .start()
        .await
        .unwrap();
    let stray = Routes::new(
        1,
        vec![Route {
            expert: 99,
            weight: 1.0,
        }],
    )
    .unwrap();
    for (layer, rows, routes, cause) in [
        (1, Rows::zeros(1, hidden), Routes::dense(1), "no layer 1"),
        (
            0,
            Rows::zeros(1, hidden + 1),
            Routes::dense(1),
            "width of the rows",
        ),
        (
            0,
            Rows::zeros(2, hidden),
            Routes::dense(1),
            "rows with routes",
        ),
        (0, Rows::zeros(1, hidden), stray, "expert 99"),
    ] {
        let refusal = coordinator
            .apply(layer, rows, routes)
            .await
            .unwrap_err()
            .to_string();
        assert!(refusal.contains(cause), "{refusal}");
    }
    assert!(
        coordinator
            .score(vec![1, 2])
            .await
            .unwrap_err()
            .to_string()
            .contains("no model")
    );
    assert_eq!(coordinator.status().health, Health::Healthy);
}
