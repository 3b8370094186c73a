//! Loops that the compiler vectorises, for the widest vectors that the processor has.
//!
//! The lanes are the same everywhere and nothing is fused, so the width never changes a bit.

#![allow(unsafe_code)]

/// Independent accumulators: enough to hide the latency of an addition, few enough for registers.
const LANES: usize = 32;

/// Combines all the values, in an order that depends only on how many there are.
pub(super) fn fold(values: &[f32], start: f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let (rows, rest) = values.as_chunks::<LANES>();
    let mut lanes = widest(
        #[inline(always)]
        || {
            let mut lanes = [start; LANES];
            for row in rows {
                for (lane, &x) in lanes.iter_mut().zip(row) {
                    *lane = combine(*lane, x);
                }
            }
            lanes
        },
    );
    for width in [16, 8, 4, 2, 1] {
        for lane in 0..width {
            lanes[lane] = combine(lanes[lane], lanes[lane + width]);
        }
    }
    rest.iter().fold(lanes[0], |all, &x| combine(all, x))
}

/// Runs a loop, which must be inlined to be compiled for each width.
pub(super) fn widest<T>(pass: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx512f")]
        fn avx512<T>(pass: impl FnOnce() -> T) -> T {
            pass()
        }
        #[target_feature(enable = "avx2")]
        fn avx2<T>(pass: impl FnOnce() -> T) -> T {
            pass()
        }
        if is_x86_feature_detected!("avx512f") {
            // SAFETY: the processor has AVX-512.
            return unsafe { avx512(pass) };
        }
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the processor has AVX2.
            return unsafe { avx2(pass) };
        }
    }
    pass()
}
