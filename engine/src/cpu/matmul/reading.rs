//! How a core reads weights from memory fastest, which depends on its design.

use std::sync::LazyLock;

use crate::cpu::simd::Cache::{self, First, Second};

#[derive(Clone, Copy)]
pub(super) struct Reading {
    /// How many distant strips one row meets side by side, at most.
    pub streams: usize,
    /// How many bytes a thread has on their way from memory, over all its streams.
    pub in_flight: usize,
    /// Where they arrive.
    pub cache: Cache,
}

/// A block is not read in order, so a stream is fetched at least this far beyond the present one.
const LEAST_LEAD: usize = 768;

impl Reading {
    /// Its cores wait long for memory, and hide that behind more streams.
    const INTEL: Self = Self {
        streams: 4,
        in_flight: 4096,
        cache: Second,
    };
    /// Up to Zen 3, a core's own prefetcher reads most from several streams.
    const ZEN_3: Self = Self {
        streams: 4,
        in_flight: 2048,
        cache: Second,
    };
    /// Later ones keep one stream fullest. Asking for the first cache slows Zen 4 down.
    const ZEN_4: Self = Self {
        streams: 1,
        in_flight: 8192,
        cache: Second,
    };
    const ZEN_5: Self = Self {
        streams: 1,
        in_flight: 4096,
        cache: First,
    };
    const OTHER: Self = Self {
        streams: 2,
        in_flight: 4096,
        cache: First,
    };

    pub(super) fn here() -> Self {
        // In a virtual machine, asking takes microseconds.
        static HERE: LazyLock<Reading> = LazyLock::new(|| {
            let (maker, family) = maker_and_family();
            match (&maker, family) {
                (b"Genu", _) => Reading::INTEL,
                // Zen 3 and Zen 4 share a family.
                (b"Auth", ..0x1a) if has_avx512() => Reading::ZEN_4,
                (b"Auth", ..0x1a) => Reading::ZEN_3,
                (b"Auth", _) => Reading::ZEN_5,
                _ => Reading::OTHER,
            }
        });
        // What four streams leave over goes to two and to one, so tests reach every kernel.
        if cfg!(test) { Self::INTEL } else { *HERE }
    }

    /// How far ahead each of `streams` is fetched.
    pub(super) fn lead(self, streams: usize, block_bytes: usize) -> usize {
        (self.in_flight / streams).max(block_bytes + LEAST_LEAD)
    }
}

/// The start of the maker's name, and the processor's family.
fn maker_and_family() -> ([u8; 4], u32) {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::__cpuid;
        let version = __cpuid(1).eax;
        (
            __cpuid(0).ebx.to_le_bytes(),
            (version >> 8 & 0xf) + (version >> 20 & 0xff),
        )
    }
    #[cfg(not(target_arch = "x86_64"))]
    ([0; 4], 0)
}

fn has_avx512() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx512f");
    #[cfg(not(target_arch = "x86_64"))]
    false
}
