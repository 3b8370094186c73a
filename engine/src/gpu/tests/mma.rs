//! The kernels that are built on `mma.wgsl`, on a software adapter that emulates it. That compiles
//! slowly, so the cases are few. On a card that has it, all other tests run those kernels too.

use super::{
    blocks::{attention, model_of, span},
    experts::{exact, routes},
    *,
};
use crate::model::Attention;

fn device() -> Option<Device> {
    let emulate = |it: Abilities| Abilities {
        mma: it.mma || it.software,
        ..it
    };
    let gpu = open(None, emulate)?;
    let wanted = gpu.abilities.software || (**gpu).abilities.mma;
    assert_eq!(gpu.abilities.mma, wanted, "the probe has failed");
    wanted.then(|| Device(Arc::new(gpu)))
}

#[test]
fn products_agree_with_the_cpu() {
    let Some(device) = device() else { return };
    // The down product has several strides, which warps share out.
    let (layer, count) = (layer(Format::Q4_K, 8, 256, 768), 33);
    let rows = Rows::new(256, values(9, count * 256, 1.0)).unwrap();
    let routes = routes(count, 1, 8);
    let found = WholeOperation::load(&device, &layer)
        .unwrap()
        .apply(&rows, &routes);
    assert_close(
        &found.unwrap(),
        &exact(&layer).apply(&rows, &routes).unwrap(),
        "Q4_K",
    );
}

#[test]
fn attention_agrees_with_the_cpu() {
    let Some(device) = device() else { return };
    let model = model_of(Attention {
        window: Some(70),
        sinks: Some(values(11, 6, 3.0)),
        ..attention(6, 2, 22)
    });
    let steps = [vec![span(0, 0..90)], vec![span(1, 0..17), span(0, 90..97)]];
    let [found, expected] = [device, cpu()].map(|it| Standalone::load(&it, &model).unwrap());
    for (step, spans) in steps.into_iter().enumerate() {
        let batch = Batch { spans };
        let logits = [&found, &expected].map(|it| it.logits(&batch).unwrap());
        assert_close(&logits[0], &logits[1], &format!("step {step}"));
    }
}
