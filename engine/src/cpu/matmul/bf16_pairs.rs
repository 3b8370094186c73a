//! The weight-stationary kernel for BF16 on processors that multiply it in pairs. The input is
//! rounded to bf16 too.
#![cfg_attr(
    not(target_arch = "x86_64"),
    allow(unused, reason = "only x86-64 has such pairs")
)]

use super::{
    Strip,
    float::{Block, Tile, blocks},
    float_formats::BF16,
};
use crate::cpu::simd::{Bf16Pairs, Isa, LINE, Line};

/// Each line holds two columns: the even one in the low half of each word, the odd in the high.
type Paired = [Line; LINE / 2];

/// Adds `strip * x` to `sums`, if the processor can, and says whether it did.
pub(super) fn try_multiply(isa: Isa, strip: Strip<'_>, x: &[Line], sums: &mut [Line]) -> bool {
    match isa {
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512Vnni(simd) => simd
            .bf16()
            .map(|simd| multiply(simd, strip, x, sums))
            .is_some(),
        #[cfg(test)]
        Isa::PortableWide(simd) => {
            multiply(simd, strip, x, sums);
            true
        }
        _ => false,
    }
}

fn multiply<S: Bf16Pairs>(simd: S, strip: Strip<'_>, x: &[Line], sums: &mut [Line]) {
    simd.enter(
        #[inline(always)]
        || {
            let (size, mut paired) = (size_of::<Block<BF16>>(), [Line::ZERO; LINE / 2]);
            let blocks = blocks::<BF16>(strip).iter().zip(x.chunks(sums.len()));
            for (index, (block, x)) in blocks.enumerate() {
                strip.prefetch(index * size, size);
                pair(simd, block, &mut paired);
                let rest = tiles::<S, 12>(simd, &paired, (x, &mut *sums));
                let rest = tiles::<S, 4>(simd, &paired, rest);
                tiles::<S, 1>(simd, &paired, rest);
            }
        },
    );
}

#[inline(always)]
fn pair<S: Bf16Pairs>(simd: S, block: &Block<BF16>, paired: &mut Paired) {
    let (low, high) = (simd.splat_word(0xffff), simd.splat_word(0xffff_0000));
    for ([even, odd], line) in block.as_chunks().0.iter().zip(paired) {
        for v in 0..S::VECTORS / 2 {
            let even = simd.load_words(&even[4 * S::LANES * v..]);
            let odd = simd.load_words(&odd[4 * S::LANES * v..]);
            let first_rows = simd.or(simd.and(even, low), simd.shift_left(odd, 16));
            let last_rows = simd.or(simd.shift_right(even, 16), simd.and(odd, high));
            line.set(simd, v, simd.as_floats(first_rows));
            line.set(simd, v + S::VECTORS / 2, simd.as_floats(last_rows));
        }
    }
}

/// Multiplies `ROWS` rows at a time, and returns those left over.
#[inline(always)]
fn tiles<'a, S: Bf16Pairs, const ROWS: usize>(
    simd: S,
    paired: &Paired,
    (x, sums): (&'a [Line], &'a mut [Line]),
) -> (&'a [Line], &'a mut [Line]) {
    let ((x, x_left), (sums, sums_left)) = (x.as_chunks::<ROWS>(), sums.as_chunks_mut::<ROWS>());
    let mut pairs = [[0; LINE / 2]; ROWS];
    for (x, sums) in x.iter().zip(sums) {
        for row in 0..ROWS {
            pairs[row] = simd.round_to_pairs(&x[row]);
        }
        let mut tile = Tile::<S, ROWS>::load(simd, sums);
        for (k, line) in paired.iter().enumerate() {
            for row in 0..ROWS {
                for v in 0..S::VECTORS {
                    let (weights, x) = (simd.as_words(line.get(simd, v)), pairs[row][k]);
                    tile.0[row][v] = simd.dot_pairs(weights, simd.splat_word(x), tile.0[row][v]);
                }
            }
        }
        tile.store(simd, sums);
    }
    (x_left, sums_left)
}
