//! The kernels for weights that are floats. A strip of them is one column after another.

use bytemuck::Pod;

use super::{Strip, float_formats::F32};
use crate::cpu::simd::{Isa, LINE, Line, MAX_VECTORS, Simd, vectorized};

/// From this many rows on, widening a block of weights once is cheaper than in every tile.
const ROWS_TO_WIDEN: usize = 24;

/// A format that stores each weight by itself.
pub(in crate::cpu) trait Float {
    /// The bits of one weight.
    type Value: Pod;
    /// One weight of each row of a strip.
    type Column: Pod;

    /// Whether this is BF16, which some processors multiply in pairs.
    const PAIRS: bool = false;

    /// Where in a column the weight of `row` lies.
    fn slot(row: usize) -> usize {
        row
    }

    fn widen<S: Simd>(simd: S, column: &Self::Column, vector: usize) -> S::Floats;
}

/// The columns that one line of input multiplies.
pub(super) type Block<F> = [<F as Float>::Column; LINE];

pub(super) fn blocks<F: Float>(strip: Strip<'_>) -> &[Block<F>] {
    bytemuck::cast_slice(strip.bytes).as_chunks().0
}

pub(super) fn output_stationary<F: Float, const N: usize>(
    isa: Isa,
    strips: &[Strip<'_>; N],
    x: &[Line],
    sums: &mut [Line; N],
) {
    vectorized!(isa, |simd| pass_strips::<_, F, N>(simd, strips, x, sums));
}

/// Adds `strip * x` to `sums`.
pub(in crate::cpu) fn weight_stationary<F: Float>(
    isa: Isa,
    strip: Strip<'_>,
    x: &[Line],
    sums: &mut [Line],
) {
    let in_one_tile = match sums.len() {
        2 => try_one_tile::<F, 2>(isa, strip, x, sums),
        3 => try_one_tile::<F, 3>(isa, strip, x, sums),
        4 => try_one_tile::<F, 4>(isa, strip, x, sums),
        5 => try_one_tile::<F, 5>(isa, strip, x, sums),
        6 => try_one_tile::<F, 6>(isa, strip, x, sums),
        7 => try_one_tile::<F, 7>(isa, strip, x, sums),
        8 => try_one_tile::<F, 8>(isa, strip, x, sums),
        _ => false,
    };
    if in_one_tile {
        return;
    }
    if sums.len() < ROWS_TO_WIDEN {
        vectorized!(isa, |simd| pass_few_rows::<_, F>(simd, strip, x, sums));
    } else if !(F::PAIRS && super::bf16_pairs::try_multiply(isa, strip, x, sums)) {
        pass_many_rows::<F>(isa, strip, x, sums);
    }
}

#[inline(always)]
fn pass_strips<S: Simd, F: Float, const N: usize>(
    simd: S,
    strips: &[Strip<'_>; N],
    x: &[Line],
    sums: &mut [Line; N],
) {
    let (mut tile, size) = (Tile::<S, N>::load(simd, sums), size_of::<F::Column>());
    let all_blocks = strips.map(|strip| &blocks::<F>(strip)[..x.len()]);
    for (index, x) in x.iter().enumerate() {
        for k in 0..LINE {
            for n in 0..N {
                strips[n].prefetch((index * LINE + k) * size, size);
                for v in 0..S::VECTORS {
                    tile.add(
                        simd,
                        [n, v],
                        F::widen(simd, &all_blocks[n][index][k], v),
                        x[k],
                    );
                }
            }
        }
    }
    tile.store(simd, sums);
}

fn try_one_tile<F: Float, const ROWS: usize>(
    isa: Isa,
    strip: Strip<'_>,
    x: &[Line],
    sums: &mut [Line],
) -> bool {
    vectorized!(isa, |simd| pass_one_tile::<_, F, ROWS>(
        simd, strip, x, sums
    ))
}

/// Keeps the sums of all rows in registers while the strip passes, so that each weight is widened
/// once and memory is read evenly. Says `false`, and does nothing, if they do not fit.
#[inline(always)]
fn pass_one_tile<S: Simd, F: Float, const ROWS: usize>(
    simd: S,
    strip: Strip<'_>,
    x: &[Line],
    sums: &mut [Line],
) -> bool {
    if const { ROWS > S::TILE_ROWS } {
        return false;
    }
    let (mut tile, size) = (Tile::<S, ROWS>::load(simd, sums), size_of::<F::Column>());
    for (index, (block, x)) in blocks::<F>(strip).iter().zip(x.as_chunks().0).enumerate() {
        for (k, column) in block.iter().enumerate() {
            strip.prefetch((index * LINE + k) * size, size);
            tile.add_column::<F>(simd, column, x, k);
        }
    }
    tile.store(simd, sums);
    true
}

/// Passes a few rows at a time by each block as it is stored.
#[inline(always)]
fn pass_few_rows<S: Simd, F: Float>(simd: S, strip: Strip<'_>, x: &[Line], sums: &mut [Line]) {
    let size = size_of::<Block<F>>();
    for (index, (block, x)) in blocks::<F>(strip)
        .iter()
        .zip(x.chunks(sums.len()))
        .enumerate()
    {
        strip.prefetch(index * size, size);
        let rest = tiles::<_, F, 4>(simd, block, (x, &mut *sums));
        let rest = tiles::<_, F, 2>(simd, block, rest);
        tiles::<_, F, 1>(simd, block, rest);
    }
}

/// Widens each block once, which frees registers for taller tiles.
#[inline(never)]
fn pass_many_rows<F: Float>(isa: Isa, strip: Strip<'_>, x: &[Line], sums: &mut [Line]) {
    let mut widened = [Line::ZERO; LINE];
    for (index, (block, x)) in blocks::<F>(strip)
        .iter()
        .zip(x.chunks(sums.len()))
        .enumerate()
    {
        vectorized!(isa, |simd| widen::<_, F>(
            simd,
            block,
            &mut widened,
            strip,
            index
        ));
        multiply_block(isa, &widened, x, sums);
    }
}

#[inline(always)]
fn widen<S: Simd, F: Float>(
    simd: S,
    block: &Block<F>,
    widened: &mut Block<F32>,
    strip: Strip<'_>,
    index: usize,
) {
    for (k, (column, line)) in block.iter().zip(widened).enumerate() {
        strip.prefetch(
            (index * LINE + k) * size_of_val(column),
            size_of_val(column),
        );
        for v in 0..S::VECTORS {
            line.set(simd, v, F::widen(simd, column, v));
        }
    }
}

/// Passes one line of each row by a block of weights.
fn multiply_block(isa: Isa, block: &Block<F32>, x: &[Line], sums: &mut [Line]) {
    vectorized!(isa, |simd| {
        let rest = tiles::<_, F32, 12>(simd, block, (x, &mut *sums));
        let rest = tiles::<_, F32, 6>(simd, block, rest);
        let rest = tiles::<_, F32, 3>(simd, block, rest);
        let rest = tiles::<_, F32, 2>(simd, block, rest);
        tiles::<_, F32, 1>(simd, block, rest);
    });
}

/// Multiplies `ROWS` rows at a time, if they fit in registers, and returns those left over.
#[inline(always)]
fn tiles<'a, S: Simd, F: Float, const ROWS: usize>(
    simd: S,
    block: &Block<F>,
    (x, sums): (&'a [Line], &'a mut [Line]),
) -> (&'a [Line], &'a mut [Line]) {
    if const { ROWS > S::TILE_ROWS } {
        return (x, sums);
    }
    let ((x, x_left), (sums, sums_left)) = (x.as_chunks::<ROWS>(), sums.as_chunks_mut::<ROWS>());
    for (x, sums) in x.iter().zip(sums) {
        let mut tile = Tile::<S, ROWS>::load(simd, sums);
        for (k, column) in block.iter().enumerate() {
            tile.add_column::<F>(simd, column, x, k);
        }
        tile.store(simd, sums);
    }
    (x_left, sums_left)
}

/// Lines of sums in registers.
pub(super) struct Tile<S: Simd, const ROWS: usize>(pub [[S::Floats; MAX_VECTORS]; ROWS]);

impl<S: Simd, const ROWS: usize> Tile<S, ROWS> {
    #[inline(always)]
    pub(super) fn load(simd: S, sums: &[Line]) -> Self {
        let mut tile = [[simd.splat(0.0); MAX_VECTORS]; ROWS];
        for row in 0..ROWS {
            for v in 0..S::VECTORS {
                tile[row][v] = sums[row].get(simd, v);
            }
        }
        Self(tile)
    }

    #[inline(always)]
    pub(super) fn store(&self, simd: S, sums: &mut [Line]) {
        for row in 0..ROWS {
            for v in 0..S::VECTORS {
                sums[row].set(simd, v, self.0[row][v]);
            }
        }
    }

    /// Adds `column` times value `k` of each row.
    #[inline(always)]
    fn add_column<F: Float>(&mut self, simd: S, column: &F::Column, x: &[Line; ROWS], k: usize) {
        // The operands of the inner loop all need registers, so it must be the shorter one.
        if ROWS > S::VECTORS {
            for row in 0..ROWS {
                for v in 0..S::VECTORS {
                    self.add(simd, [row, v], F::widen(simd, column, v), x[row][k]);
                }
            }
        } else {
            for v in 0..S::VECTORS {
                for row in 0..ROWS {
                    self.add(simd, [row, v], F::widen(simd, column, v), x[row][k]);
                }
            }
        }
    }

    #[inline(always)]
    fn add(&mut self, simd: S, [row, v]: [usize; 2], weights: S::Floats, x: f32) {
        self.0[row][v] = simd.mul_add(weights, simd.splat(x), self.0[row][v]);
    }
}
