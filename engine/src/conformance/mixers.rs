//! Mixers with shapes and settings that no tiny checkpoint has.

use std::sync::Arc;

use super::checkpoints::check_cuts;
use crate::{
    model::{Block, DeltaRule, Mixer, Norm},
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
            gate: matrix(Format::F32, 2, inner, hidden),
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
