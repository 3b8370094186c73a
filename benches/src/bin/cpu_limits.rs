//! Prints, as JSON, how fast this machine reads memory and multiplies, on one thread and on all.
//!
//! Usage: `cpu_limits [THREADS]`. Each figure is the best of several tries and methods.
#![allow(unsafe_code)]

use std::{
    error::Error,
    hint::black_box,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
    thread,
    time::Instant,
};

use memmap2::MmapMut;

/// Far larger than any cache.
const BYTES: usize = 1 << 30;
const TRIES: usize = 6;
/// Bytes that are fetched ahead: into the first cache, or into the second.
const NEAR: usize = 2048;
const FAR: usize = 8192;
/// Independent sums, enough to keep every multiplier busy.
const CHAINS: usize = 12;
const STEPS: usize = 20_000_000;

fn main() -> Result<(), Box<dyn Error>> {
    let threads = match std::env::args().nth(1) {
        Some(threads) => threads.parse()?,
        None => thread::available_parallelism()?,
    }
    .get();
    let mut memory = MmapMut::map_anon(BYTES)?;
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    memory.fill(1);

    let bandwidth = |threads: usize| {
        let part =
            |thread: usize| &memory[thread * (BYTES / threads / 64 * 64)..][..BYTES / threads];
        let methods = [
            read::<1, 0>,
            read::<1, NEAR>,
            read::<2, NEAR>,
            read::<4, NEAR>,
            read::<1, FAR>,
            read::<2, FAR>,
        ];
        let rates = methods.map(|read| best_rate(threads, |thread| read(part(thread))));
        rates.into_iter().fold(0.0, f64::max)
    };
    let peak = |threads| best_rate(threads, |_| multiply());
    println!(
        r#"{{"threads": {threads}, "read_gb_per_second": {{"one": {:.1}, "all": {:.1}}}, "f32_gflop_per_second": {{"one": {:.1}, "all": {:.1}}}}}"#,
        bandwidth(1),
        bandwidth(threads),
        peak(1),
        peak(threads),
    );
    Ok(())
}

/// Billions per second of whatever `work` counts.
fn best_rate(threads: usize, work: impl Fn(usize) -> usize + Sync) -> f64 {
    // The same threads make every try and never sleep, or the system may put two on one core.
    let arrivals = AtomicUsize::new(0);
    let together = || {
        let all = (arrivals.fetch_add(1, SeqCst) / threads + 1) * threads;
        while arrivals.load(SeqCst) < all {
            thread::yield_now();
        }
    };
    let tries = |thread| {
        let timed = |_| {
            together();
            let (start, count) = (Instant::now(), work(thread));
            together();
            (threads * count) as f64 / start.elapsed().as_secs_f64() / 1e9
        };
        (0..TRIES).map(timed).collect::<Vec<_>>()
    };
    let rates: Vec<_> = thread::scope(|scope| {
        let threads: Vec<_> = (0..threads)
            .map(|t| scope.spawn(move || tries(t)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    });
    let slowest = |index: usize| {
        rates
            .iter()
            .map(|rates| rates[index])
            .fold(f64::MAX, f64::min)
    };
    (0..TRIES).map(slowest).fold(0.0, f64::max)
}

/// Reads a word of every cache line, in some streams side by side, and counts the bytes fetched.
fn read<const STREAMS: usize, const AHEAD: usize>(bytes: &[u8]) -> usize {
    let lines = bytes.as_chunks::<64>().0;
    // Odd, so that the streams do not meet in the same sets of a cache or banks of memory.
    let length = (lines.len() / STREAMS - 64) | 33;
    let mut sum = 0;
    for index in 0..length {
        for stream in 0..STREAMS {
            let line = &lines[stream * length + index];
            #[cfg(target_arch = "x86_64")]
            // SAFETY: every x86-64 has the instruction, and it never faults.
            unsafe {
                use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
                let ahead = line.as_ptr().wrapping_add(AHEAD / STREAMS).cast();
                match AHEAD {
                    NEAR => _mm_prefetch::<_MM_HINT_T0>(ahead),
                    FAR => _mm_prefetch::<_MM_HINT_T1>(ahead),
                    _ => {}
                }
            }
            sum ^= u64::from_le_bytes(line.as_chunks().0[0]);
        }
    }
    black_box(sum);
    length * STREAMS * 64
}

/// Runs chains of `$step` on vectors of `$lanes`, and counts the operations.
macro_rules! chains {
    ($lanes:literal, $splat:expr, $step:expr) => {{
        let (factor, mut sums) = (black_box($splat(0.5)), black_box([$splat(1.0); CHAINS]));
        for _ in 0..STEPS {
            for sum in &mut sums {
                *sum = $step(factor, factor, *sum);
            }
        }
        black_box(sums);
        STEPS * CHAINS * $lanes * 2
    }};
}

/// Fused multiply-adds on the widest vectors there are.
fn multiply() -> usize {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::*;
        #[target_feature(enable = "avx512f")]
        fn avx512() -> usize {
            chains!(16, _mm512_set1_ps, _mm512_fmadd_ps)
        }
        #[target_feature(enable = "fma")]
        fn fma() -> usize {
            chains!(8, _mm256_set1_ps, _mm256_fmadd_ps)
        }
        if is_x86_feature_detected!("avx512f") {
            // SAFETY: the feature was just detected.
            return unsafe { avx512() };
        } else if is_x86_feature_detected!("fma") {
            // SAFETY: the feature was just detected.
            return unsafe { fma() };
        }
    }
    let step = |a: [f32; 4], _, sum: [f32; 4]| std::array::from_fn(|i| a[i].mul_add(a[i], sum[i]));
    chains!(4, |x| [x; 4], step)
}
