//! GGUF's quantised blocks, one at a time and plainly. Fast kernels are tested against these.

pub(super) mod blocks256;
pub(super) mod blocks32;
pub(crate) mod float8;
pub(crate) mod grids;
pub(super) mod quantizers;
pub(super) mod tables;

use half::f16;

/// The f16 at byte `at`.
fn half(block: &[u8], at: usize) -> f32 {
    f16::from_le_bytes([block[at], block[at + 1]]).into()
}

/// Stores `value` as the f16 at byte `at`, and returns what it was rounded to.
pub(super) fn put_half(block: &mut [u8], at: usize, value: f32) -> f32 {
    let rounded = f16::from_f32(value.clamp(f16::MIN.into(), f16::MAX.into()));
    block[at..at + 2].copy_from_slice(&rounded.to_le_bytes());
    rounded.into()
}

/// Field `index` of `BITS` bits. Fields fill the lowest bits of `RUN` bytes, then their next bits,
/// and when those bytes are full, the next `RUN` bytes.
#[inline(always)]
fn field<const BITS: usize, const RUN: usize>(bytes: &[u8], index: usize) -> u8 {
    let (plane, planes) = (index / RUN, 8 / BITS);
    (bytes[plane / planes * RUN + index % RUN] >> (plane % planes * BITS)) & ((1 << BITS) - 1)
}

/// Sets value `i` to `value(i)`.
#[inline(always)]
fn fill(values: &mut [f32], value: impl Fn(usize) -> f32) {
    values
        .iter_mut()
        .enumerate()
        .for_each(|(i, to)| *to = value(i));
}
