//! 512-bit vectors on x86-64. The tokens differ only in how they multiply bytes and bf16.

use std::arch::x86_64::*;

use super::{Bf16Pairs, LINE, Line, Simd, Token, intrinsics, products_in_16_bits, token};

token!(
    Avx512,
    "AVX-512",
    is_x86_feature_detected,
    ["avx512f", "avx512bw"]
);
token!(
    Avx512Vnni,
    "AVX-512 VNNI",
    is_x86_feature_detected,
    ["avx512f", "avx512bw", "avx512vnni"]
);
token!(
    Avx512Bf16,
    "AVX-512 bf16",
    is_x86_feature_detected,
    ["avx512f", "avx512bw", "avx512vnni", "avx512bf16"]
);

impl Avx512Vnni {
    /// Only one kernel needs this token, so it is not an instruction set of its own.
    pub(in crate::cpu) fn bf16(self) -> Option<Avx512Bf16> {
        Avx512Bf16::detect()
    }
}

/// # Safety
/// The token must prove AVX-512 F and BW, and VNNI if it says so.
pub(in crate::cpu) unsafe trait Level: Token {
    const VNNI: bool;
}

// SAFETY: see its features above.
unsafe impl Level for Avx512 {
    const VNNI: bool = false;
}

// SAFETY: see its features above.
unsafe impl Level for Avx512Vnni {
    const VNNI: bool = true;
}

// SAFETY: see its features above.
unsafe impl Level for Avx512Bf16 {
    const VNNI: bool = true;
}

// SAFETY: both vectors are sixteen 32-bit lanes.
unsafe impl<L: Level> Simd for L {
    const LANES: usize = 16;
    const TILE_ROWS: usize = 12;
    const RUNS_AT_ONCE: usize = 2;
    const SIGNED_BYTES: bool = false;
    const NARROW_PAIRS: bool = !L::VNNI;

    type Floats = __m512;
    type Words = __m512i;

    intrinsics! {
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn min(a: __m512, b: __m512) -> __m512 { _mm512_min_ps(a, b) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn sum_lanes(a: __m512) -> f32 { _mm512_reduce_add_ps(a) }
        fn max_lane(a: __m512) -> f32 { _mm512_reduce_max_ps(a) }
        fn load_halves(bytes: &[u8]) -> __m512 {
            _mm512_cvtph_ps(_mm256_loadu_si256(bytes[..32].as_ptr().cast()))
        }
        fn load_bytes(bytes: &[u8]) -> __m512i {
            _mm512_cvtepu8_epi32(_mm_loadu_si128(bytes[..16].as_ptr().cast()))
        }
        fn store_bytes(words: __m512i, bytes: &mut [i8]) {
            _mm_storeu_si128(bytes[..16].as_mut_ptr().cast(), _mm512_cvtepi32_epi8(words));
        }

        fn splat_word(word: u32) -> __m512i { _mm512_set1_epi32(word.cast_signed()) }
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn or(a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
        fn xor(a: __m512i, b: __m512i) -> __m512i { _mm512_xor_si512(a, b) }
        fn shift_left(a: __m512i, bits: usize) -> __m512i {
            _mm512_sllv_epi32(a, _mm512_set1_epi32(bits as i32))
        }
        fn shift_right(a: __m512i, bits: usize) -> __m512i {
            _mm512_srlv_epi32(a, _mm512_set1_epi32(bits as i32))
        }
        fn to_floats(a: __m512i) -> __m512 { _mm512_cvtepi32_ps(a) }
        fn look_up(table: [u8; 16], bytes: __m512i) -> __m512i {
            let table = _mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast()));
            _mm512_shuffle_epi8(table, bytes)
        }
        fn dot(codes: &[__m512i], x: &[[i8; 4]], max: u8) -> __m512i {
            let zero = _mm512_setzero_si512();
            let (mut sums, mut pairs) = (zero, zero);
            for i in 0..codes.len() {
                let (code, x) = (codes[i], _mm512_set1_epi32(bytemuck::cast(x[i])));
                if L::VNNI {
                    sums = _mm512_dpbusd_epi32(sums, code, x);
                    continue;
                }
                pairs = _mm512_add_epi16(pairs, _mm512_maddubs_epi16(code, x));
                if (i + 1) % (products_in_16_bits(max) / 2) == 0 || i + 1 == codes.len() {
                    sums = _mm512_add_epi32(sums, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
                    pairs = zero;
                }
            }
            sums
        }
    }

    /// Each permute looks through 64 entries, and the indices' higher bits then choose among the
    /// results. For the grids' sizes that takes far fewer cycles than gathers.
    #[inline(always)]
    fn look_up_pairs<const N: usize>(self, table: &[u16; N], pairs: __m512i) -> __m512i {
        let parts = table.as_chunks::<64>().0;
        // SAFETY: the token proves that the instructions exist, and each load is half of a part.
        unsafe {
            let mut found = [pairs; 32];
            for part in 0..N / 64 {
                let low = _mm512_loadu_si512(parts[part].as_ptr().cast());
                let high = _mm512_loadu_si512(parts[part][32..].as_ptr().cast());
                found[part] = _mm512_permutex2var_epi16(low, pairs, high);
            }
            for bit in 6..N.ilog2() {
                let is_set = _mm512_test_epi16_mask(pairs, _mm512_set1_epi16(1 << bit));
                for i in 0..N >> (bit + 1) {
                    found[i] = _mm512_mask_blend_epi16(is_set, found[2 * i], found[2 * i + 1]);
                }
            }
            found[0]
        }
    }
}

impl Bf16Pairs for Avx512Bf16 {
    intrinsics! {
        fn round_to_pairs(line: &Line) -> [u32; LINE / 2] {
            let [low, high] = [_mm512_loadu_ps(line.as_ptr()), _mm512_loadu_ps(line[16..].as_ptr())];
            // The second operand fills the lower half.
            std::mem::transmute::<__m512bh, [u32; LINE / 2]>(_mm512_cvtne2ps_pbh(high, low))
        }
        fn dot_pairs(a: __m512i, b: __m512i, sums: __m512) -> __m512 {
            let [a, b] = std::mem::transmute::<[__m512i; 2], [__m512bh; 2]>([a, b]);
            _mm512_dpbf16_ps(sums, a, b)
        }
    }
}
