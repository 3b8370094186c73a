//! Blocks of 32 integers with one f16 scale, and in the `_1` formats an f16 offset. Q2_0 has 64.

use super::{field, fill, half};

pub(crate) fn q8_0(block: &[u8; 34], values: &mut [f32; 32]) {
    let scale = half(block, 0);
    fill(values, |i| scale * f32::from(block[2 + i] as i8));
}

pub(crate) fn q4_0(block: &[u8; 18], values: &mut [f32; 32]) {
    let scale = half(block, 0);
    fill(values, |i| {
        scale * (f32::from(field::<4, 16>(&block[2..], i)) - 8.0)
    });
}

pub(crate) fn q4_1(block: &[u8; 20], values: &mut [f32; 32]) {
    let (scale, offset) = (half(block, 0), half(block, 2));
    fill(values, |i| {
        scale * f32::from(field::<4, 16>(&block[4..], i)) + offset
    });
}

pub(crate) fn q5_0(block: &[u8; 22], values: &mut [f32; 32]) {
    let scale = half(block, 0);
    fill(values, |i| scale * (five_bits(&block[2..], i) - 16.0));
}

pub(crate) fn q5_1(block: &[u8; 24], values: &mut [f32; 32]) {
    let (scale, offset) = (half(block, 0), half(block, 2));
    fill(values, |i| scale * five_bits(&block[4..], i) + offset);
}

pub(crate) fn q2_0(block: &[u8; 18], values: &mut [f32; 64]) {
    let scale = half(block, 0);
    fill(values, |i| {
        scale * (f32::from(field::<2, 1>(&block[2..], i)) - 1.0)
    });
}

/// Four bytes of top bits come before the nibbles.
fn five_bits(bytes: &[u8], i: usize) -> f32 {
    f32::from(field::<1, 1>(bytes, i) << 4 | field::<4, 16>(&bytes[4..], i))
}
