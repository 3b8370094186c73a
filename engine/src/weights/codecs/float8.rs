//! Formats with 8-bit floats, as their weights or as their scales.

use super::{field, fill, tables::FLOAT4};

/// A float with a sign, four bits of exponent and three of mantissa. It has NaN, but no infinity.
pub(crate) fn e4m3(byte: u8) -> f32 {
    let (exponent, mantissa) = (byte >> 3 & 15, byte & 7);
    let size = match (exponent, mantissa) {
        (15, 7) => f32::NAN,
        (0, _) => f32::from(mantissa) / 512.0,
        _ => f32::from(8 + mantissa) * (1u32 << exponent) as f32 / 1024.0,
    };
    if byte < 128 { size } else { -size }
}

pub(crate) fn fp8(block: &[u8; 132], values: &mut [f32; 128]) {
    let scale = leading_scale(block);
    fill(values, |i| scale * e4m3(block[4 + i]));
}

pub(crate) fn nvfp4(block: &[u8; 36], values: &mut [f32; 64]) {
    four_groups(block, 1.0, values);
}

pub(crate) fn nvfp4_scaled(block: &[u8; 40], values: &mut [f32; 64]) {
    four_groups(&block[4..], leading_scale(block), values);
}

/// Four scales without a sign, of which NaN counts as 0, then sixteen 4-bit floats for each.
fn four_groups(block: &[u8], factor: f32, values: &mut [f32; 64]) {
    for (group, values) in values.chunks_mut(16).enumerate() {
        let scale = 0.5 * factor * e4m3(block[group] & 127).max(0.0);
        let code = |i| field::<4, 8>(&block[4..], group * 16 + i);
        fill(values, |i| scale * f32::from(FLOAT4[usize::from(code(i))]));
    }
}

fn leading_scale(block: &[u8]) -> f32 {
    f32::from_le_bytes(block.as_chunks().0[0])
}
