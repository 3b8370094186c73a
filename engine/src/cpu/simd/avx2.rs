//! 256-bit vectors on x86-64.

use std::{
    arch::{asm, x86_64::*},
    ops::Range,
};

use super::{LINE, Simd, intrinsics, products_in_16_bits, token};

token!(
    Avx2,
    "AVX2",
    is_x86_feature_detected,
    ["avx2", "fma", "f16c"]
);

// SAFETY: both vectors are eight 32-bit lanes.
unsafe impl Simd for Avx2 {
    const LANES: usize = 8;
    const TILE_ROWS: usize = 3;
    const RUNS_AT_ONCE: usize = 1;
    const SIGNED_BYTES: bool = false;
    const NARROW_PAIRS: bool = true;

    type Floats = __m256;
    type Words = __m256i;

    intrinsics! {
        fn splat(value: f32) -> __m256 { _mm256_set1_ps(value) }
        fn add(a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
        fn sub(a: __m256, b: __m256) -> __m256 { _mm256_sub_ps(a, b) }
        fn mul(a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn div(a: __m256, b: __m256) -> __m256 { _mm256_div_ps(a, b) }
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }
        fn min(a: __m256, b: __m256) -> __m256 { _mm256_min_ps(a, b) }
        fn max(a: __m256, b: __m256) -> __m256 { _mm256_max_ps(a, b) }
        fn sum_lanes(a: __m256) -> f32 {
            let four = _mm_add_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps::<1>(a));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
        fn max_lane(a: __m256) -> f32 {
            let four = _mm_max_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps::<1>(a));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
        fn load_halves(bytes: &[u8]) -> __m256 {
            _mm256_cvtph_ps(_mm_loadu_si128(bytes[..16].as_ptr().cast()))
        }
        fn load_bytes(bytes: &[u8]) -> __m256i {
            _mm256_cvtepu8_epi32(_mm_loadl_epi64(bytes[..8].as_ptr().cast()))
        }
        fn store_bytes(words: __m256i, bytes: &mut [i8]) {
            let halves = _mm256_shuffle_epi8(words, _mm256_set1_epi32(0x0c08_0400));
            let high = _mm256_extracti128_si256::<1>(halves);
            let joined = _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), high);
            _mm_storel_epi64(bytes[..8].as_mut_ptr().cast(), joined);
        }

        fn splat_word(word: u32) -> __m256i { _mm256_set1_epi32(word.cast_signed()) }
        fn and(a: __m256i, b: __m256i) -> __m256i { _mm256_and_si256(a, b) }
        fn or(a: __m256i, b: __m256i) -> __m256i { _mm256_or_si256(a, b) }
        fn xor(a: __m256i, b: __m256i) -> __m256i { _mm256_xor_si256(a, b) }
        fn shift_left(a: __m256i, bits: usize) -> __m256i {
            _mm256_sll_epi32(a, _mm_cvtsi32_si128(bits as i32))
        }
        fn shift_right(a: __m256i, bits: usize) -> __m256i {
            _mm256_srl_epi32(a, _mm_cvtsi32_si128(bits as i32))
        }
        fn to_floats(a: __m256i) -> __m256 { _mm256_cvtepi32_ps(a) }
        fn look_up(table: [u8; 16], bytes: __m256i) -> __m256i {
            let table = _mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast()));
            _mm256_shuffle_epi8(table, bytes)
        }
        fn dot(codes: &[__m256i], x: &[[i8; 4]], max: u8) -> __m256i {
            let (mut sums, mut pairs) = (_mm256_setzero_si256(), _mm256_setzero_si256());
            for i in 0..codes.len() {
                let (code, x) = (codes[i], _mm256_set1_epi32(bytemuck::cast(x[i])));
                pairs = _mm256_add_epi16(pairs, _mm256_maddubs_epi16(code, x));
                if (i + 1) % (products_in_16_bits(max) / 2) == 0 || i + 1 == codes.len() {
                    sums = _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
                    pairs = _mm256_setzero_si256();
                }
            }
            sums
        }
    }
}

impl Avx2 {
    /// The [`Simd::dot`] of some `words` of each row with those of each of four runs.
    ///
    /// It goes word by word, so that only the sums need registers. Left to itself, the compiler
    /// would go sum by sum, and load everything again for each.
    #[inline(always)]
    pub(in crate::cpu) fn dots<const ROWS: usize>(
        self,
        runs: [&[__m256i; 8]; 4],
        rows: [&[i8; LINE]; ROWS],
        words: Range<usize>,
        max: u8,
    ) -> [[__m256i; 4]; ROWS] {
        let (zero, narrow_words) = (self.splat_word(0), products_in_16_bits(max) / 2);
        let (mut sums, mut pairs) = ([[zero; 4]; ROWS], [[zero; 4]; ROWS]);
        macro_rules! unrolled {
            ($($i:literal)+) => {$(if $i < words.len() {
                let word = words.start + $i;
                let widens = ($i + 1) % narrow_words == 0 || word + 1 == words.end;
                let mut x = [zero; ROWS];
                for row in 0..ROWS {
                    x[row] = self.splat_word(bytemuck::cast(rows[row].as_chunks::<4>().0[word]));
                }
                for v in 0..4 {
                    // SAFETY: the token proves that the instructions exist, and the pointer is a
                    // reference.
                    unsafe {
                        let codes = std::ptr::read_volatile(&runs[v][word]);
                        for row in 0..ROWS {
                            let (sum, pair) = (&mut sums[row][v], &mut pairs[row][v]);
                            *pair = _mm256_add_epi16(*pair, _mm256_maddubs_epi16(codes, x[row]));
                            if widens {
                                let wide = _mm256_madd_epi16(*pair, _mm256_set1_epi16(1));
                                (*sum, *pair) = (in_order(_mm256_add_epi32(*sum, wide)), zero);
                            } else {
                                *pair = in_order(*pair);
                            }
                        }
                    }
                }
            })+};
        }
        unrolled!(0 1 2 3 4 5 6 7);
        sums
    }
}

/// Makes the compiler compute `value` here.
#[inline]
#[target_feature(enable = "avx2")]
fn in_order(mut value: __m256i) -> __m256i {
    // SAFETY: it is no instruction.
    unsafe { asm!("/* {0} */", inout(ymm_reg) value, options(nomem, nostack, preserves_flags)) };
    value
}
