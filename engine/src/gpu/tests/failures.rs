//! What goes wrong with a GPU is an error that names the cause.

use super::{
    blocks::{attention, model, span},
    *,
};
use crate::model::{Attention, Block};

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

    let model = Standalone::load(&device, &model(Block::Attention(attention(2, 1, 16)))).unwrap();
    for page in [1000, u32::MAX] {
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
fn a_value_too_large_for_the_cache_is_reported() {
    let mut block: Attention = attention(2, 1, 16);
    block.value.bias = Some(vec![1e5; 16]);
    let model = model(Block::Attention(block));
    for device in test_devices() {
        let model = Standalone::load(&device, &model).unwrap();
        for positions in [0..1, 0..40] {
            let error = model
                .logits(&Batch {
                    spans: vec![span(0, positions)],
                })
                .unwrap_err();
            assert!(
                error.to_string().contains("too large for the f16 KV cache"),
                "{error}"
            );
        }
    }
}

#[test]
fn ranks_share_a_connection_until_it_fails() {
    let Some(adapter) = crate::gpu::adapter::all().first() else {
        return;
    };
    let connect = || Connection::shared(adapter).unwrap();
    let first = connect();
    assert!(Arc::ptr_eq(&first, &connect()));
    first
        .failure
        .get_or_init(|| crate::gpu::connection::Failure::OutOfMemory);
    assert!(connect().failure.get().is_none());
}
