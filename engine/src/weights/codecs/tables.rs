//! Formats whose nibbles index a table of sixteen values.

use super::{field, fill, half};

const NON_LINEAR: [i8; 16] = [
    -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113,
];
/// The values of a 4-bit float, doubled.
pub(super) const FLOAT4: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

pub(crate) fn iq4_nl(block: &[u8; 18], values: &mut [f32; 32]) {
    look_up(&NON_LINEAR, half(block, 0), &block[2..], values);
}

pub(crate) fn iq4_xs(block: &[u8; 136], values: &mut [f32; 256]) {
    for (group, values) in values.chunks_mut(32).enumerate() {
        let steps = field::<2, 1>(&block[2..], group) << 4 | field::<4, 1>(&block[4..], group);
        let scale = half(block, 0) * (f32::from(steps) - 32.0);
        look_up(&NON_LINEAR, scale, &block[8 + group * 16..], values);
    }
}

pub(crate) fn mxfp4(block: &[u8; 17], values: &mut [f32; 32]) {
    // 2^(exponent - 128), which is subnormal for the two lowest.
    let exponent = u32::from(block[0]);
    let bits = if exponent < 2 {
        1 << (21 + exponent)
    } else {
        (exponent - 1) << 23
    };
    look_up(&FLOAT4, f32::from_bits(bits), &block[1..], values);
}

fn look_up(table: &[i8; 16], scale: f32, nibbles: &[u8], values: &mut [f32]) {
    fill(values, |i| {
        scale * f32::from(table[usize::from(field::<4, 16>(nibbles, i))])
    });
}
