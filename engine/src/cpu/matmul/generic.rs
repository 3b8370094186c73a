//! The kernel for formats that have none of their own. The weights stay packed, and are decoded
//! one block of each of a strip's rows at a time.

use super::{dataflow, float::multiply_block};
use crate::{
    cpu::simd::{Isa, LINE, Line, Simd, vectorized},
    placement::DataflowPolicy,
    weights::Format,
};

/// Lines in the longest block of any format.
const MAX_RUNS: usize = 8;

/// Lays out the first block of each row, then the second, and so on.
pub(super) fn pack(format: Format, rows: &[u8], row_bytes: usize, strip: &mut [u8]) {
    let size = format.bytes(format.block_values());
    for (row, bytes) in rows.chunks(row_bytes).enumerate() {
        for (block, all_rows) in bytes.chunks(size).zip(strip.chunks_mut(LINE * size)) {
            all_rows[row * size..][..size].copy_from_slice(block);
        }
    }
}

/// Adds `strip * x` to `sums`.
pub(super) fn multiply(isa: Isa, format: Format, strip: &[u8], x: &[Line], sums: &mut [Line]) {
    let (rows, runs) = (sums.len(), format.block_values() / LINE);
    let decoded = &mut [Line::ZERO; LINE * MAX_RUNS][..LINE * runs];
    let blocks = strip.chunks(LINE * format.bytes(format.block_values()));
    for (blocks, x) in blocks.zip(x.chunks(runs * rows)) {
        format.decode(blocks, bytemuck::cast_slice_mut(decoded));
        match dataflow(rows, 4) {
            DataflowPolicy::OutputStationary => vectorized!(isa, |simd| {
                for (row, sums) in sums.iter_mut().enumerate() {
                    for (sum, weights) in sums.iter_mut().zip(decoded.chunks(runs)) {
                        *sum += dot(simd, weights, &x[row..], rows);
                    }
                }
            }),
            DataflowPolicy::WeightStationary => {
                for (run, x) in x.chunks(rows).enumerate() {
                    let column = |k| Line(std::array::from_fn(|row| decoded[row * runs + run][k]));
                    multiply_block(isa, &std::array::from_fn(column), x, sums);
                }
            }
        }
    }
}

/// The dot product of `weights` and every `stride`th line of `x`.
#[inline(always)]
fn dot<S: Simd>(simd: S, weights: &[Line], x: &[Line], stride: usize) -> f32 {
    let mut sum = simd.splat(0.0);
    for (run, weights) in weights.iter().enumerate() {
        for v in 0..S::VECTORS {
            sum = simd.mul_add(weights.get(simd, v), x[run * stride].get(simd, v), sum);
        }
    }
    simd.sum_lanes(sum)
}
