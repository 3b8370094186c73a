//! Vector instructions, chosen at run time.
//!
//! A kernel is written once, over any [`Simd`] token, and entered through [`vectorized`]. A token
//! exists only if the processor has its instructions, which is what makes its methods safe.
//! Everything that takes a token must be `#[inline(always)]`, or it is compiled without them.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod line;
mod math;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

#[cfg(target_arch = "x86_64")]
pub(super) use avx2::Avx2;
pub(super) use line::{HalfLine, LINE, Line, MAX_VECTORS, add_lines};
pub(super) use math::sigmoid;

/// Proof that the processor has some instructions.
pub(super) trait Token: Copy {
    const NAME: &str;

    fn detect() -> Option<Self>;

    /// Calls `kernel`, which is compiled with the instructions if it is inlined.
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;
}

/// Operations on vectors of 32-bit lanes.
///
/// # Safety
/// `Floats` and `Words` must be plain data of `LANES` lanes.
pub(super) unsafe trait Simd: Token {
    /// 4, 8 or 16.
    const LANES: usize;
    /// Vectors in a [`Line`].
    const VECTORS: usize = LINE / Self::LANES;
    /// Lines of sums that fit in registers beside their operands.
    const TILE_ROWS: usize;
    /// How many vectors of quantised weights share each load of their input. Divides `VECTORS`.
    const RUNS_AT_ONCE: usize;
    /// Whether [`Simd::dot`] takes codes that fill a byte as signed.
    const SIGNED_BYTES: bool;
    /// Whether [`Simd::dot`] sums each two neighbouring products in 16 bits. Beside codes that fill
    /// a byte, two neighbours of its input must then add up to no more than 128.
    const NARROW_PAIRS: bool;

    type Floats: Copy;
    type Words: Copy;

    fn splat(self, value: f32) -> Self::Floats;
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn div(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// NaN if `b` is.
    fn min(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// NaN if `b` is.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sum_lanes(self, a: Self::Floats) -> f32;
    fn max_lane(self, a: Self::Floats) -> f32;
    /// Widens the first `LANES` f16.
    fn load_halves(self, bytes: &[u8]) -> Self::Floats;
    /// Widens the first `LANES` bytes, as unsigned.
    fn load_bytes(self, bytes: &[u8]) -> Self::Words;
    /// Overwrites the first `LANES` bytes with the low byte of each word.
    fn store_bytes(self, words: Self::Words, bytes: &mut [i8]);

    fn splat_word(self, word: u32) -> Self::Words;
    fn and(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn or(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn xor(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn shift_left(self, a: Self::Words, bits: usize) -> Self::Words;
    fn shift_right(self, a: Self::Words, bits: usize) -> Self::Words;
    /// Converts signed integers.
    fn to_floats(self, a: Self::Words) -> Self::Floats;
    /// Replaces each byte, which must be under 16, by its entry in `table`.
    fn look_up(self, table: [u8; 16], bytes: Self::Words) -> Self::Words;
    /// In each lane, the sum over `i` of the four bytes of `codes[i]` times those of `x[i]`.
    ///
    /// No code exceeds `max`, which is under 128 or is 255, and no `x` is -128. There are 4 or 8
    /// of each.
    fn dot(self, codes: &[Self::Words], x: &[[i8; 4]], max: u8) -> Self::Words;

    /// Replaces each half of each word by its entry in `table`. `N` is a power of two from 64 to
    /// 2,048, and higher bits of an index are ignored.
    #[inline(always)]
    fn look_up_pairs<const N: usize>(self, table: &[u16; N], pairs: Self::Words) -> Self::Words {
        let mut lanes = [0.0; LINE];
        self.store(self.as_floats(pairs), &mut lanes);
        for half in bytemuck::cast_slice_mut::<f32, u16>(&mut lanes[..Self::LANES]) {
            *half = table[usize::from(*half) % N];
        }
        self.as_words(self.load(&lanes))
    }

    /// The first `LANES` values.
    #[inline(always)]
    fn load(self, values: &[f32]) -> Self::Floats {
        // SAFETY: the slice is as long as the vector, which is plain data.
        unsafe {
            values[..Self::LANES]
                .as_ptr()
                .cast::<Self::Floats>()
                .read_unaligned()
        }
    }

    /// The first `LANES` words.
    #[inline(always)]
    fn load_words(self, bytes: &[u8]) -> Self::Words {
        // SAFETY: the slice is as long as the vector, which is plain data.
        unsafe {
            bytes[..4 * Self::LANES]
                .as_ptr()
                .cast::<Self::Words>()
                .read_unaligned()
        }
    }

    /// Overwrites the first `LANES` values.
    #[inline(always)]
    fn store(self, vector: Self::Floats, values: &mut [f32]) {
        // SAFETY: the slice is as long as the vector, which is plain data.
        unsafe {
            values[..Self::LANES]
                .as_mut_ptr()
                .cast::<Self::Floats>()
                .write_unaligned(vector)
        }
    }

    #[inline(always)]
    fn as_words(self, a: Self::Floats) -> Self::Words {
        // SAFETY: both are plain data of one size.
        unsafe { std::mem::transmute_copy(&a) }
    }

    #[inline(always)]
    fn as_floats(self, a: Self::Words) -> Self::Floats {
        // SAFETY: both are plain data of one size.
        unsafe { std::mem::transmute_copy(&a) }
    }
}

/// Multiplies bf16 values that lie two to a word, the first in the low half.
#[cfg_attr(
    not(target_arch = "x86_64"),
    allow(unused, reason = "only x86-64 has such pairs")
)]
pub(super) trait Bf16Pairs: Simd {
    fn round_to_pairs(self, line: &Line) -> [u32; LINE / 2];

    /// Adds both products of each lane to `sums`.
    fn dot_pairs(self, a: Self::Words, b: Self::Words, sums: Self::Floats) -> Self::Floats;
}

/// How many products of [`Simd::dot`] can be summed before they must be widened.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[inline(always)]
fn products_in_16_bits(max_code: u8) -> usize {
    i16::MAX as usize / (127 * usize::from(max_code.min(128)))
}

/// The bytes that one prefetch brings.
pub(super) const CACHE_LINE: usize = 64;

/// One of a core's own caches.
#[derive(Clone, Copy)]
pub(super) enum Cache {
    First,
    Second,
}

/// Asks for the memory at `address`, which need not be valid.
#[inline(always)]
pub(super) fn prefetch(address: *const u8, into: Cache) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has the instruction, and it never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        match into {
            Cache::First => _mm_prefetch::<_MM_HINT_T0>(address.cast()),
            Cache::Second => _mm_prefetch::<_MM_HINT_T1>(address.cast()),
        }
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: every AArch64 has the instruction, and it never faults.
    unsafe {
        use std::arch::asm;
        match into {
            Cache::First => {
                asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
            }
            Cache::Second => {
                asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
            }
        }
    }
    let _ = (address, into);
}

/// Defines a [`Token`], whose detection and compilation both come from one list of features.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! token {
    ($token:ident, $name:literal, $detected:ident, [$($feature:tt),+]) => {
        #[derive(Clone, Copy, Debug)]
        pub(in crate::cpu) struct $token(());

        impl super::Token for $token {
            const NAME: &str = $name;

            fn detect() -> Option<Self> {
                ($(std::arch::$detected!($feature))&&+).then_some(Self(()))
            }

            #[inline(always)]
            fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
                $(#[target_feature(enable = $feature)])+
                fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
                    kernel()
                }
                // SAFETY: the token exists, so these features were detected.
                unsafe { enabled(kernel) }
            }
        }
    };
}

/// Defines methods of a token whose bodies are its intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $output:ty)? $body:block)+) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) $(-> $output)? {
            // SAFETY: the token proves that the instructions exist, and each pointer comes from a
            // slice that is cut to the length used.
            unsafe { $body }
        }
    )+};
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use {intrinsics, token};

/// Defines [`Isa`] and [`vectorized`] from one list of tokens. `$d` is a dollar sign.
macro_rules! instruction_sets {
    ($d:tt $($(#[$only:meta])? $variant:ident($token:ty),)+) => {
        /// An instruction set that this processor has.
        #[derive(Clone, Copy, Debug)]
        pub(super) enum Isa {
            $($(#[$only])? $variant($token),)+
        }

        impl Isa {
            /// All that this processor has, the best first.
            pub(super) fn supported() -> Vec<Self> {
                let detected = [$($(#[$only])? <$token>::detect().map(Self::$variant),)+];
                detected.into_iter().flatten().collect()
            }

            pub(super) fn name(self) -> &'static str {
                match self {
                    $($(#[$only])? Self::$variant(_) => <$token>::NAME,)+
                }
            }
        }

        /// `vectorized!(isa, |simd| body)` compiles `body` for every instruction set and runs it
        /// with the token of `isa`.
        macro_rules! vectorized {
            ($d isa:expr, |$d simd:pat_param| $d body:expr) => {
                match $d isa {
                    $($(#[$only])? crate::cpu::simd::Isa::$variant(token) => {
                        crate::cpu::simd::Token::enter(token, #[inline(always)] || {
                            let $d simd = token;
                            $d body
                        })
                    })+
                }
            };
        }
        pub(super) use vectorized;
    };
}

instruction_sets! {$
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni(avx512::Avx512Vnni),
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    #[cfg(target_arch = "aarch64")]
    NeonDot(neon::NeonDot),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon),
    Portable(portable::Portable<4>),
    #[cfg(test)]
    PortableWide(portable::Portable<16>),
}
