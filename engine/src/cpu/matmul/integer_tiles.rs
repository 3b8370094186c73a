//! The weight-stationary kernel for quantised weights on AVX2, whose 16 registers cannot keep a
//! strip's run. The run lies unpacked in the cache instead, and two rows share each load of it.

use super::{
    Strip,
    integer::{Lanes, Quantized, Run},
    operand::ByteLine,
};
use crate::cpu::simd::{Avx2, Line, Simd, Token};

/// From this many rows on, storing the unpacked weights pays.
pub(super) const LEAST_ROWS: usize = 12;

/// Adds `strip * x` to `sums`.
pub(super) fn multiply<Q: Quantized>(
    simd: Avx2,
    strip: Strip<'_>,
    x: &[ByteLine],
    sums: &mut [Line],
) {
    let (rows, run_bytes) = (sums.len(), Q::BYTES / Q::RUNS);
    for (index, x) in x.chunks_exact(rows).enumerate() {
        let block = &strip.bytes[index / Q::RUNS * Q::BYTES..][..Q::BYTES];
        simd.enter(
            #[inline(always)]
            || {
                strip.prefetch(index * run_bytes, run_bytes);
                let mut runs = [Run::zero(simd); Avx2::VECTORS];
                for v in 0..Avx2::VECTORS {
                    runs[v] = Q::unpack(simd, Lanes::new::<Q>(simd, block, v), index % Q::RUNS);
                }
                let (x_pairs, x_last) = x.as_chunks::<2>();
                let (pairs, last) = sums.as_chunks_mut::<2>();
                for (x, sums) in x_pairs.iter().zip(pairs) {
                    add_tile::<Q, 2>(simd, &runs, x, sums);
                }
                for (x, sums) in x_last.as_chunks().0.iter().zip(last.as_chunks_mut().0) {
                    add_tile::<Q, 1>(simd, &runs, x, sums);
                }
            },
        );
    }
}

#[inline(always)]
fn add_tile<Q: Quantized, const ROWS: usize>(
    simd: Avx2,
    runs: &[Run<Avx2>; Avx2::VECTORS],
    x: &[ByteLine; ROWS],
    sums: &mut [Line; ROWS],
) {
    let codes = [
        &runs[0].codes,
        &runs[1].codes,
        &runs[2].codes,
        &runs[3].codes,
    ];
    let x_codes = std::array::from_fn::<_, ROWS, _>(|row| &x[row].codes);
    let (low, high) = if Q::HALVES {
        (
            simd.dots(codes, x_codes, 0..4, Q::MAX_CODE),
            simd.dots(codes, x_codes, 4..8, Q::MAX_CODE),
        )
    } else {
        let all = simd.dots(codes, x_codes, 0..8, Q::MAX_CODE);
        (all, all)
    };
    for row in 0..ROWS {
        let mut new = [simd.splat(0.0); Avx2::VECTORS];
        for v in 0..Avx2::VECTORS {
            let dots = [low[row][v], high[row][v]];
            new[v] = runs[v].add_dots::<Q>(simd, dots, &x[row], sums[row].get(simd, v));
        }
        for v in 0..Avx2::VECTORS {
            sums[row].set(simd, v, new[v]);
        }
    }
}
