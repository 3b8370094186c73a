//! What goes wrong with a GPU is an error that names the cause.

use super::{
    blocks::{attention, model_of, span},
    *,
};

#[test]
fn a_missing_adapter_is_named() {
    let options = GpuOptions {
        index: Some(adapters().len()),
        memory: None,
    };
    let error = Device::gpu(options).unwrap_err();
    assert!(
        matches!(error, Error::Device { .. }) && error.to_string().contains("adapter"),
        "{error}"
    );
}

#[test]
fn memory_is_bounded_and_given_back() {
    let Some(gpu) = open(Some(1 << 20), |abilities| abilities) else {
        return;
    };
    let device = Device(Arc::new(gpu));
    let layer = layer(Format::BF16, 4, 128, 192);
    let first = WholeOperation::load(&device, &layer).unwrap();
    let error = WholeOperation::load(&device, &layer).err().unwrap();
    assert!(matches!(error, Error::OutOfMemory { .. }), "{error}");
    assert!(
        error.to_string().contains("weights would take 0.6 MiB"),
        "{error}"
    );
    drop(first);
    drop(WholeOperation::load(&device, &layer).unwrap());

    let model = Standalone::load(&device, &model_of(attention(2, 1, 16))).unwrap();
    for page in [1000, MAX_PAGES as u32 - 1] {
        let far = Span {
            pages: vec![page],
            ..span(0, 0..1)
        };
        let error = model.logits(&Batch { spans: vec![far] }).unwrap_err();
        assert!(matches!(error, Error::OutOfMemory { .. }), "{error}");
        assert!(error.to_string().contains("KV cache"), "{error}");
    }
    model
        .logits(&Batch {
            spans: vec![span(0, 0..3)],
        })
        .unwrap();
}

#[test]
fn a_lost_device_fails_every_call() {
    let Some(gpu) = open(None, |abilities| abilities) else {
        return;
    };
    let device = Device(Arc::new(gpu.clone()));
    let layer = layer(Format::BF16, 1, 32, 32);
    let operation = WholeOperation::load(&device, &layer).unwrap();
    let apply = || operation.apply(&Rows::zeros(1, 32), &Routes::dense(1));
    apply().unwrap();
    gpu.device.destroy();
    let load = || WholeOperation::load(&device, &layer);
    for error in [apply().err(), apply().err(), load().err()].map(Option::unwrap) {
        assert!(
            matches!(error, Error::Device { .. }) && error.to_string().contains("lost"),
            "{error}"
        );
    }
}

#[test]
fn a_value_too_large_for_the_cache_is_clamped_as_on_the_cpu() {
    let mut block = attention(2, 1, 16);
    let biases = (0..16).map(|index| [1e5, -3e38, 3e4, -5e4][index % 4]);
    block.value.bias = Some(biases.collect());
    let model = model_of(block);
    let run = |device: &Device| {
        let model = Standalone::load(device, &model).unwrap();
        [0..40, 40..41].map(|positions| {
            let spans = vec![span(0, positions)];
            model.logits(&Batch { spans }).unwrap()
        })
    };
    let expected = run(&cpu());
    for found in test_devices().iter().map(run) {
        for (found, expected) in found.iter().zip(&expected) {
            assert_close(found, expected, "clamped");
        }
    }
}

#[test]
fn one_sequences_huge_or_missing_numbers_do_not_reach_another() {
    let model = model_of(attention(2, 1, 16));
    for device in test_devices() {
        let loaded = Standalone::load(&device, &model).unwrap();
        let beside = |value: f32| {
            let batch = Batch {
                spans: vec![span(0, 0..20), span(1, 0..20)],
            };
            let mut rows = model.embed(&batch).unwrap();
            let width = rows.width();
            rows.values_mut()[..20 * width].fill(value);
            let mut step = loaded.decoder().begin(&batch, rows).unwrap();
            assert_eq!(step.advance().unwrap(), Stop::Head);
            step.final_rows().unwrap().slice(20..40)
        };
        let expected = beside(1.0);
        assert!(
            [1e30, f32::INFINITY, f32::NAN]
                .map(beside)
                .iter()
                .all(|it| *it == expected)
        );
    }
}

#[test]
fn ranks_share_a_connection_until_it_fails() {
    let Some(adapter) = crate::gpu::driver::all_adapters().first() else {
        return;
    };
    let connect = || Connection::shared(adapter).unwrap();
    let first = connect();
    assert!(Arc::ptr_eq(&first, &connect()));
    first
        .failure
        .get_or_init(|| crate::gpu::driver::Failure::OutOfMemory);
    assert!(connect().failure.get().is_none());
}
