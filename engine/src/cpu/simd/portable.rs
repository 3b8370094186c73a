//! Vectors as arrays, for any processor. With 16 lanes they stand in for AVX-512 in tests.

use std::array::from_fn;

use half::f16;

use super::{Simd, Token};

#[derive(Clone, Copy, Debug)]
pub(in crate::cpu) struct Portable<const N: usize>;

impl<const N: usize> Token for Portable<N> {
    const NAME: &str = if N == 4 { "portable" } else { "portable, wide" };

    fn detect() -> Option<Self> {
        Some(Self)
    }

    #[inline(never)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }
}

/// Defines methods by what they give in lane `$i`.
macro_rules! lanewise {
    ($i:ident; $(fn $name:ident($($argument:ident: $type:ty),*) -> $lane:ty $body:block)+) => {$(
        #[inline]
        fn $name(self, $($argument: $type),*) -> [$lane; N] {
            from_fn(|$i| $body)
        }
    )+};
}

// SAFETY: both vectors are arrays of `N` numbers.
unsafe impl<const N: usize> Simd for Portable<N> {
    const LANES: usize = N;
    const TILE_ROWS: usize = if N == 4 { 1 } else { 12 };
    const RUNS_AT_ONCE: usize = if N == 4 { 1 } else { 2 };
    const SIGNED_BYTES: bool = N == 4;
    const NARROW_PAIRS: bool = false;

    type Floats = [f32; N];
    type Words = [u32; N];

    lanewise! { i;
        fn add(a: [f32; N], b: [f32; N]) -> f32 { a[i] + b[i] }
        fn sub(a: [f32; N], b: [f32; N]) -> f32 { a[i] - b[i] }
        fn mul(a: [f32; N], b: [f32; N]) -> f32 { a[i] * b[i] }
        fn div(a: [f32; N], b: [f32; N]) -> f32 { a[i] / b[i] }
        fn mul_add(a: [f32; N], b: [f32; N], c: [f32; N]) -> f32 { a[i] * b[i] + c[i] }
        fn min(a: [f32; N], b: [f32; N]) -> f32 { if a[i] < b[i] { a[i] } else { b[i] } }
        fn max(a: [f32; N], b: [f32; N]) -> f32 { if a[i] > b[i] { a[i] } else { b[i] } }
        fn load_halves(bytes: &[u8]) -> f32 {
            f16::from_le_bytes(bytes.as_chunks().0[i]).to_f32_const()
        }
        fn load_bytes(bytes: &[u8]) -> u32 { bytes[i].into() }
        fn and(a: [u32; N], b: [u32; N]) -> u32 { a[i] & b[i] }
        fn or(a: [u32; N], b: [u32; N]) -> u32 { a[i] | b[i] }
        fn xor(a: [u32; N], b: [u32; N]) -> u32 { a[i] ^ b[i] }
        fn shift_left(a: [u32; N], bits: usize) -> u32 { a[i] << bits }
        fn shift_right(a: [u32; N], bits: usize) -> u32 { a[i] >> bits }
        fn to_floats(a: [u32; N]) -> f32 { a[i].cast_signed() as f32 }
        fn look_up(table: [u8; 16], bytes: [u32; N]) -> u32 {
            u32::from_le_bytes(bytes[i].to_le_bytes().map(|byte| table[usize::from(byte % 16)]))
        }
    }

    #[inline]
    fn splat(self, value: f32) -> [f32; N] {
        [value; N]
    }

    #[inline]
    fn splat_word(self, word: u32) -> [u32; N] {
        [word; N]
    }

    #[inline]
    fn store_bytes(self, words: [u32; N], bytes: &mut [i8]) {
        bytes[..N].copy_from_slice(&words.map(|word| word as i8));
    }

    #[inline]
    fn sum_lanes(self, a: [f32; N]) -> f32 {
        a.iter().sum()
    }

    #[inline]
    fn max_lane(self, a: [f32; N]) -> f32 {
        a.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }

    fn dot(self, codes: &[[u32; N]], x: &[[i8; 4]], _max: u8) -> [u32; N] {
        let mut sums = [0; N];
        for (words, x) in codes.iter().zip(x) {
            for (sum, word) in sums.iter_mut().zip(words) {
                for (code, &x) in word.to_le_bytes().into_iter().zip(x) {
                    let code: i32 = if Self::SIGNED_BYTES {
                        code.cast_signed().into()
                    } else {
                        code.into()
                    };
                    *sum += code * i32::from(x);
                }
            }
        }
        sums.map(i32::cast_unsigned)
    }
}

#[cfg(test)]
impl super::Bf16Pairs for Portable<16> {
    fn round_to_pairs(self, line: &super::Line) -> [u32; 16] {
        bytemuck::cast(line.map(half::bf16::from_f32))
    }

    fn dot_pairs(self, a: [u32; 16], b: [u32; 16], sums: [f32; 16]) -> [f32; 16] {
        let pair = |word: u32| [word << 16, word & 0xffff_0000].map(f32::from_bits);
        from_fn(|i| sums[i] + pair(a[i])[0] * pair(b[i])[0] + pair(a[i])[1] * pair(b[i])[1])
    }
}
