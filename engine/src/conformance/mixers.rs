//! Mixers with shapes and settings that no tiny checkpoint has.

use std::sync::Arc;

use super::checkpoints::{check_cuts, relative_error, some_logits};
use crate::{
    decoder::Standalone,
    model::{Attention, Block, DeltaRule, Mixer, Norm},
    *,
};

fn matrix(format: Format, seed: u64, rows: usize, columns: usize) -> Linear {
    Matrix::random(format, rows, columns, seed, (columns as f32).powf(-0.5))
        .unwrap()
        .into()
}

/// `count` values that are spread over `least` to `most`.
fn spread(count: usize, least: f32, most: f32) -> Vec<f32> {
    (0..count)
        .map(|index| least + (most - least) * (index as f32 * 0.618).fract())
        .collect()
}

struct DeltaShape {
    heads: usize,
    head_size: usize,
    key_heads: usize,
    key_size: usize,
    run: usize,
    per_channel: bool,
}

impl DeltaShape {
    fn block(self, hidden: usize) -> DeltaRule {
        let Self {
            heads,
            head_size,
            key_heads,
            key_size,
            run,
            per_channel,
        } = self;
        let (inner, decays) = (
            heads * head_size,
            if per_channel { heads * key_size } else { heads },
        );
        let channels = inner + 2 * key_heads * key_size;
        let norm = |size| Norm {
            gain: spread(size, 0.5, 1.5),
            epsilon: 1e-5,
        };
        DeltaRule {
            norm: norm(hidden),
            input: matrix(Format::F32, 1, channels, hidden),
            key: None,
            value: None,
            gate: matrix(Format::F32, 2, inner, hidden),
            low_rank: None,
            rates: matrix(Format::F32, 3, heads + decays, hidden),
            convolution: matrix(Format::F32, 4, channels, 4),
            heads,
            head_size,
            key_heads,
            key_size,
            run,
            step_bias: spread(decays, 1.0, -2.0),
            // From forgetting nearly nothing to forgetting all.
            decay: spread(decays, -5.0, 3.5)
                .iter()
                .map(|it| -it.exp())
                .collect(),
            decay_floor: None,
            sigmoid_gate: false,
            gated_norm: norm(head_size),
            output: matrix(Format::F32, 5, hidden, inner),
        }
    }
}

/// Heads beside their key head and heads in turn, with a decay for each head and for each channel.
pub(crate) fn delta_rules(hidden: usize) -> [DeltaRule; 2] {
    let grouped = DeltaShape {
        heads: 4,
        head_size: 40,
        key_heads: 2,
        key_size: 72,
        run: 2,
        per_channel: false,
    };
    let in_turn = DeltaShape {
        heads: 6,
        head_size: 5,
        key_heads: 3,
        key_size: 36,
        run: 1,
        per_channel: true,
    };
    [grouped, in_turn].map(|shape| shape.block(hidden))
}

pub(crate) fn delta_rules_divide_by_key_heads(devices: &[Device]) {
    let mut model = Model::tiny(64, 0).unwrap();
    let hidden = model.hidden();
    // A block of its output matrix spans two heads, which read different key heads.
    let shape = DeltaShape {
        heads: 8,
        head_size: 16,
        key_heads: 4,
        key_size: 8,
        run: 1,
        per_channel: false,
    };
    let quantised = DeltaRule {
        output: matrix(Format::Q8_0, 6, hidden, 128),
        ..shape.block(hidden)
    };
    let [_, per_channel] = delta_rules(hidden);
    for (block, units, device) in [
        (quantised, 2, &devices[0]),
        (per_channel, 3, &devices[devices.len() - 1]),
    ] {
        model.blocks = vec![vec![Block::Mixer(Mixer::DeltaRule(block))]];
        assert_eq!(model.head_units(), units);
        check_cuts(device, &Arc::new(model.clone()), &[(1, &[1.0, 2.0])], 2e-3);
    }
}

pub(crate) fn q8_caches_are_small_and_close_to_f16(devices: &[Device]) {
    let mut model = Model::tiny(64, 0).unwrap();
    // The first head needs two vectors of scales on a GPU, and ends inside a block on the CPU.
    for (device, head_size) in devices.iter().zip([136, 32].into_iter().cycle()) {
        let (hidden, queries, keys) = (model.hidden(), 4 * head_size, 2 * head_size);
        let sizes = [
            (1, queries, hidden),
            (2, keys, hidden),
            (3, keys, hidden),
            (4, hidden, queries),
        ];
        let linears = sizes.map(|(seed, rows, columns)| matrix(Format::F32, seed, rows, columns));
        let norm = Norm {
            gain: spread(hidden, 0.5, 1.5),
            epsilon: 1e-5,
        };
        let mut block = Attention::new(norm, linears, head_size);
        // Blocks of unlike size show a scale that is taken from the wrong place.
        block.value.bias = Some((0..keys).map(|at| (at / 16 % 5) as f32).collect());
        model.blocks = vec![vec![Block::Mixer(Mixer::Attention(block))]];
        let small = model.clone().with_kv_format(KvFormat::Q8);
        assert!(small.page_bytes() * 100 <= model.page_bytes() * 63);
        let [exact, found] = [model.clone(), small]
            .map(|model| some_logits(&Standalone::load(device, &Arc::new(model)).unwrap()));
        // One step of a code is 1/127 of its block's largest value.
        let error = relative_error(&found, &exact);
        assert!(
            error > 0.0 && error < 1.0 / 127.0,
            "{device:?}: off by {error}"
        );
    }
}
