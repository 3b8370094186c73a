//! The K formats: 256 integers in groups, each group with a small integer scale (and in some a
//! minimum) that multiplies the block's f16 one.

use super::{field, fill, half};

pub(crate) fn q2_k(block: &[u8; 84], values: &mut [f32; 256]) {
    for (group, values) in values.chunks_mut(16).enumerate() {
        let scale = half(block, 80) * f32::from(block[group] & 15);
        let minimum = half(block, 82) * f32::from(block[group] >> 4);
        fill(values, |i| {
            scale * f32::from(field::<2, 32>(&block[16..], group * 16 + i)) - minimum
        });
    }
}

pub(crate) fn q3_k(block: &[u8; 110], values: &mut [f32; 256]) {
    for (group, values) in values.chunks_mut(16).enumerate() {
        let steps = field::<2, 4>(&block[104..], group) << 4 | field::<4, 8>(&block[96..], group);
        let scale = half(block, 108) * (f32::from(steps) - 32.0);
        let code = |i| field::<1, 32>(block, i) << 2 | field::<2, 32>(&block[32..], i);
        fill(values, |i| scale * (f32::from(code(group * 16 + i)) - 4.0));
    }
}

pub(crate) fn q4_k(block: &[u8; 144], values: &mut [f32; 256]) {
    groups_of_32(block, values, |i| field::<4, 32>(&block[16..], i));
}

pub(crate) fn q5_k(block: &[u8; 176], values: &mut [f32; 256]) {
    let code = |i| field::<1, 32>(&block[16..], i) << 4 | field::<4, 32>(&block[48..], i);
    groups_of_32(block, values, code);
}

pub(crate) fn q6_k(block: &[u8; 210], values: &mut [f32; 256]) {
    for (group, values) in values.chunks_mut(16).enumerate() {
        let scale = half(block, 208) * f32::from(block[192 + group] as i8);
        let code = |i| field::<2, 32>(&block[128..], i) << 4 | field::<4, 64>(block, i);
        fill(values, |i| scale * (f32::from(code(group * 16 + i)) - 32.0));
    }
}

/// Q4_K and Q5_K open alike: two f16, then eight 6-bit scales and minimums in twelve bytes.
fn groups_of_32(block: &[u8], values: &mut [f32; 256], code: impl Fn(usize) -> u8) {
    let packed = &block[4..16];
    for (group, values) in values.chunks_mut(32).enumerate() {
        let [scale, minimum] = [0, 1].map(|which| {
            let byte = packed[which * 4 + group % 4];
            let low = field::<4, 4>(&packed[8..], which * 4 + group % 4);
            let steps = if group < 4 {
                byte & 63
            } else {
                byte >> 6 << 4 | low
            };
            half(block, which * 2) * f32::from(steps)
        });
        fill(values, |i| {
            scale * f32::from(code(group * 32 + i)) - minimum
        });
    }
}
