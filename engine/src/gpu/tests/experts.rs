//! Expert layers at sizes and magnitudes that the shared tests do not reach.

use super::*;

pub(super) fn routes(rows: usize, per_row: usize, experts: usize) -> Routes {
    // Squares make some experts far busier than others.
    let route = |slot: usize| Route {
        expert: ((slot * 37 % 101).pow(2) * experts / 101_usize.pow(2)) as u32,
        weight: 0.3 + (slot % 5) as f32 / 8.0,
    };
    Routes::new(per_row, (0..rows * per_row).map(route).collect()).unwrap()
}

/// The same layer as F32, for which the CPU device rounds nothing.
pub(super) fn exact(layer: &ExpertLayer) -> WholeOperation {
    let widen = |Linear { weight, .. }: &Linear| -> Linear {
        let values = weight.to_values().unwrap();
        Matrix::from_values(Format::F32, weight.rows(), weight.columns(), &values)
            .unwrap()
            .into()
    };
    let expert = |expert: &Expert| Expert {
        gate: expert.gate.as_ref().map(widen),
        up: widen(&expert.up),
        down: widen(&expert.down),
    };
    let experts = layer.experts().iter().map(expert).collect();
    WholeOperation::load(
        &cpu(),
        &ExpertLayer::new(layer.activation(), experts).unwrap(),
    )
    .unwrap()
}

#[test]
fn every_shape_of_workgroup_agrees_with_the_cpu() {
    let Some(device) = test_devices().into_iter().next() else {
        return;
    };
    // The widest tiles are chosen only for work that fills a real card.
    let (experts, hidden, width, counts): (_, _, _, &[usize]) = match adapters()[0].software {
        true => (4, 512, 256, &[1, 40]),
        false => (32, 2048, 768, &[1, 2, 9, 20, 33, 90, 192, 384, 960]),
    };
    let formats = [Format::BF16, Format::Q4_K, Format::Q4_0, Format::Q5_K];
    for format in formats.into_iter().take(if experts == 4 { 2 } else { 4 }) {
        let layer = layer(format, experts, hidden, width);
        let (operation, exact) = (
            WholeOperation::load(&device, &layer).unwrap(),
            exact(&layer),
        );
        for &count in counts {
            let rows = Rows::new(hidden, values(9, count * hidden, 1.0)).unwrap();
            let routes = routes(count, 4, experts as usize);
            let found = operation.apply(&rows, &routes).unwrap();
            let context = format!("{format:?}, {count} rows");
            assert_close(&found, &exact.apply(&rows, &routes).unwrap(), &context);
            assert_eq!(
                found,
                operation.apply(&rows, &routes).unwrap(),
                "{context}: bits changed"
            );
        }
    }
}

#[test]
fn values_beyond_f16_neither_overflow_nor_vanish() {
    let sized = |seed, deviation| {
        Matrix::random(Format::BF16, 64, 64, seed, deviation)
            .unwrap()
            .into()
    };
    for (input, up, down) in [(1e6, 0.1, 0.1), (1e-3, 1e7, 1e-9), (1e-7, 1e-3, 1e12)] {
        let expert = Expert {
            gate: None,
            up: sized(1, up),
            down: sized(2, down),
        };
        let layer = ExpertLayer::new(Activation::Relu2, vec![expert]).unwrap();
        for (device, count) in test_devices()
            .iter()
            .flat_map(|device| [(device, 1), (device, 40)])
        {
            let rows = Rows::new(64, values(3, count * 64, input)).unwrap();
            let routes = Routes::dense(count);
            let found = WholeOperation::load(device, &layer)
                .unwrap()
                .apply(&rows, &routes)
                .unwrap();
            let context = format!("{count} rows near {input}, weights near {up} and {down}");
            assert_close(
                &found,
                &exact(&layer).apply(&rows, &routes).unwrap(),
                &context,
            );
        }
    }
}

#[test]
fn threads_load_and_compute_on_one_device_at_once() {
    let Some(device) = test_devices().into_iter().next() else {
        return;
    };
    let work = |width: usize| {
        let layer = layer(Format::BF16, 4, 64, width);
        for count in [1, 30, 2, 50] {
            let operation = WholeOperation::load(&device, &layer).unwrap();
            let rows = Rows::new(64, values(width as u64, count * 64, 1.0)).unwrap();
            let routes = routes(count, 2, 4);
            let expected = exact(&layer).apply(&rows, &routes).unwrap();
            assert_close(
                &operation.apply(&rows, &routes).unwrap(),
                &expected,
                "beside others",
            );
        }
    };
    let before = device.progress();
    std::thread::scope(|scope| {
        [32, 64, 96]
            .map(|width| scope.spawn(move || work(width)))
            .len()
    });
    assert!(device.progress() > before);
}

#[test]
fn zeros_with_a_large_scale_stay_zeros() {
    // MXFP4 blocks of an exponent and 32 zeros, as dead rows have.
    let block = [[127].as_slice(), &[0; 16]].concat();
    let zeros = Matrix::from_bytes(Format::MXFP4, 64, 64, block.repeat(128)).unwrap();
    let expert = Expert {
        gate: None,
        up: linear(Format::MXFP4, 1, 64, 64),
        down: zeros.into(),
    };
    let layer = ExpertLayer::new(Activation::Relu2, vec![expert]).unwrap();
    let rows = Rows::new(64, values(3, 40 * 64, 1.0)).unwrap();
    for device in test_devices() {
        let found = WholeOperation::load(&device, &layer)
            .unwrap()
            .apply(&rows, &Routes::dense(40));
        assert_eq!(found.unwrap(), Rows::zeros(40, 64));
    }
}
