//! How a core reads weights from memory fastest, which depends on who made it.

use std::sync::LazyLock;

#[derive(Clone, Copy)]
pub(super) struct Reading {
    /// How many distant strips one row meets side by side, at most.
    pub streams: usize,
    /// How many bytes a thread has on their way from memory, over all its streams.
    pub in_flight: usize,
}

/// A block is not read in order, so a stream is fetched at least this far beyond the present one.
const LEAST_LEAD: usize = 768;

impl Reading {
    /// Its cores wait long for memory, and hide that behind more streams.
    const INTEL: Self = Self { streams: 4, in_flight: 4096 };
    /// Its cores keep one stream fullest.
    const AMD: Self = Self { streams: 1, in_flight: 8192 };
    const OTHER: Self = Self { streams: 2, in_flight: 4096 };

    pub(super) fn here() -> Self {
        // In a virtual machine, asking takes microseconds.
        static HERE: LazyLock<Reading> = LazyLock::new(|| match &maker() {
            b"Genu" => Reading::INTEL,
            b"Auth" => Reading::AMD,
            _ => Reading::OTHER,
        });
        // What four streams leave over goes to two and to one, so tests reach every kernel.
        if cfg!(test) { Self::INTEL } else { *HERE }
    }

    /// How far ahead each of `streams` is fetched.
    pub(super) fn lead(self, streams: usize, block_bytes: usize) -> usize {
        (self.in_flight / streams).max(block_bytes + LEAST_LEAD)
    }
}

/// The start of the maker's name.
fn maker() -> [u8; 4] {
    #[cfg(target_arch = "x86_64")]
    return std::arch::x86_64::__cpuid(0).ebx.to_le_bytes();
    #[cfg(not(target_arch = "x86_64"))]
    [0; 4]
}
