//! 128-bit vectors on AArch64. The tokens differ only in how they multiply bytes.

use std::arch::{aarch64::*, asm};

use super::{Simd, Token, intrinsics, products_in_16_bits, token};

token!(Neon, "NEON", is_aarch64_feature_detected, ["neon"]);
token!(
    NeonDot,
    "NEON dotprod",
    is_aarch64_feature_detected,
    ["neon", "dotprod"]
);

/// # Safety
/// The token must prove NEON.
pub(in crate::cpu) unsafe trait Level: Token {
    /// [`Simd::dot`], for four words.
    fn add_dot(self, sums: int32x4_t, codes: &[uint32x4_t], x: int8x16_t, max: u8) -> int32x4_t;
}

// SAFETY: see its features above.
unsafe impl Level for Neon {
    intrinsics! {
        fn add_dot(sums: int32x4_t, codes: &[uint32x4_t], x: int8x16_t, max: u8) -> int32x4_t {
            let x = vreinterpretq_s32_s8(x);
            let x = [
                vdupq_laneq_s32::<0>(x),
                vdupq_laneq_s32::<1>(x),
                vdupq_laneq_s32::<2>(x),
                vdupq_laneq_s32::<3>(x),
            ];
            // The products of the first two lanes, and of the last two.
            let (mut narrow, mut wide) = ([vdupq_n_s16(0); 2], [vdupq_n_s32(0); 2]);
            for i in 0..4 {
                let (code, x) = (vreinterpretq_s8_u32(codes[i]), vreinterpretq_s8_s32(x[i]));
                narrow[0] = vmlal_s8(narrow[0], vget_low_s8(code), vget_low_s8(x));
                narrow[1] = vmlal_high_s8(narrow[1], code, x);
                if (i + 1) % products_in_16_bits(max) == 0 || i == 3 {
                    wide = [vpadalq_s16(wide[0], narrow[0]), vpadalq_s16(wide[1], narrow[1])];
                    narrow = [vdupq_n_s16(0); 2];
                }
            }
            vaddq_s32(sums, vpaddq_s32(wide[0], wide[1]))
        }
    }
}

// SAFETY: see its features above.
unsafe impl Level for NeonDot {
    intrinsics! {
        fn add_dot(sums: int32x4_t, codes: &[uint32x4_t], x: int8x16_t, _max: u8) -> int32x4_t {
            let sums = sdot::<1>(sdot::<0>(sums, codes[0], x), codes[1], x);
            sdot::<3>(sdot::<2>(sums, codes[2], x), codes[3], x)
        }
    }
}

/// Adds each word of `codes` times word `WORD` of `x`. Its intrinsic is not stable.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot<const WORD: usize>(mut sums: int32x4_t, codes: uint32x4_t, x: int8x16_t) -> int32x4_t {
    // SAFETY: the feature is enabled, and only registers are touched.
    unsafe {
        asm!(
            "sdot {0:v}.4s, {1:v}.16b, {2:v}.4b[{3}]",
            inout(vreg) sums, in(vreg) codes, in(vreg) x, const WORD,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

// SAFETY: both vectors are four 32-bit lanes.
unsafe impl<L: Level> Simd for L {
    const LANES: usize = 4;
    const TILE_ROWS: usize = 3;
    const RUNS_AT_ONCE: usize = 2;
    const SIGNED_BYTES: bool = true;
    const NARROW_PAIRS: bool = false;

    type Floats = float32x4_t;
    type Words = uint32x4_t;

    intrinsics! {
        fn splat(value: f32) -> float32x4_t { vdupq_n_f32(value) }
        fn add(a: float32x4_t, b: float32x4_t) -> float32x4_t { vaddq_f32(a, b) }
        fn sub(a: float32x4_t, b: float32x4_t) -> float32x4_t { vsubq_f32(a, b) }
        fn mul(a: float32x4_t, b: float32x4_t) -> float32x4_t { vmulq_f32(a, b) }
        fn div(a: float32x4_t, b: float32x4_t) -> float32x4_t { vdivq_f32(a, b) }
        fn mul_add(a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t {
            vfmaq_f32(c, a, b)
        }
        fn min(a: float32x4_t, b: float32x4_t) -> float32x4_t { vminq_f32(a, b) }
        fn max(a: float32x4_t, b: float32x4_t) -> float32x4_t { vmaxq_f32(a, b) }
        fn sum_lanes(a: float32x4_t) -> f32 { vaddvq_f32(a) }
        fn max_lane(a: float32x4_t) -> f32 { vmaxvq_f32(a) }
        fn load_halves(bytes: &[u8]) -> float32x4_t {
            let halves = vld1_u8(bytes[..8].as_ptr());
            let floats;
            asm!(
                "fcvtl {0:v}.4s, {1:v}.4h",
                lateout(vreg) floats, in(vreg) halves,
                options(pure, nomem, nostack),
            );
            floats
        }
        fn load_bytes(bytes: &[u8]) -> uint32x4_t {
            let word: u32 = bytemuck::pod_read_unaligned(&bytes[..4]);
            vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(word.into()))))
        }
        fn store_bytes(words: uint32x4_t, bytes: &mut [i8]) {
            let narrow = vmovn_u16(vcombine_u16(vmovn_u32(words), vdup_n_u16(0)));
            let word = vget_lane_u32::<0>(vreinterpret_u32_u8(narrow));
            bytes[..4].copy_from_slice(&bytemuck::cast::<u32, [i8; 4]>(word));
        }

        fn splat_word(word: u32) -> uint32x4_t { vdupq_n_u32(word) }
        fn and(a: uint32x4_t, b: uint32x4_t) -> uint32x4_t { vandq_u32(a, b) }
        fn or(a: uint32x4_t, b: uint32x4_t) -> uint32x4_t { vorrq_u32(a, b) }
        fn xor(a: uint32x4_t, b: uint32x4_t) -> uint32x4_t { veorq_u32(a, b) }
        fn shift_left(a: uint32x4_t, bits: usize) -> uint32x4_t {
            vshlq_u32(a, vdupq_n_s32(bits as i32))
        }
        fn shift_right(a: uint32x4_t, bits: usize) -> uint32x4_t {
            vshlq_u32(a, vdupq_n_s32(-(bits as i32)))
        }
        fn to_floats(a: uint32x4_t) -> float32x4_t { vcvtq_f32_s32(vreinterpretq_s32_u32(a)) }
        fn look_up(table: [u8; 16], bytes: uint32x4_t) -> uint32x4_t {
            vreinterpretq_u32_u8(vqtbl1q_u8(vld1q_u8(table.as_ptr()), vreinterpretq_u8_u32(bytes)))
        }
    }

    #[inline(always)]
    fn dot(self, codes: &[uint32x4_t], x: &[[i8; 4]], max: u8) -> uint32x4_t {
        // SAFETY: the token proves NEON, and each load is of a slice cut to 16 bytes.
        unsafe {
            let mut sums = vdupq_n_s32(0);
            for i in 0..codes.len() / 4 {
                let x = vld1q_s8(x[4 * i..][..4].as_ptr().cast());
                sums = self.add_dot(sums, &codes[4 * i..], x, max);
            }
            vreinterpretq_u32_s32(sums)
        }
    }
}
