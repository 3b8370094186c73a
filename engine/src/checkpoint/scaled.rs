//! Weights whose scales lie in a second tensor: FP8 in safetensors, and NVFP4 in GGUF.

use std::ops::Range;

use bytes::Bytes;
use half::bf16;

use super::{file::StoredRows, tensor::Tensor};
use crate::{
    error::Result,
    weights::{Format, Matrix, Source, e4m3},
};

/// One scale for each tile of each matrix of a stack.
pub(super) struct Scales {
    pub values: Matrix,
    /// The rows of one matrix of the stack.
    pub matrix_rows: usize,
    pub tile_rows: usize,
    pub tile_columns: usize,
}

impl Scales {
    /// The stack in `tensor` as FP8, or as BF16 if blocks of FP8 would cross tiles.
    pub(super) fn fp8(self, tensor: &Tensor, rows: usize, columns: usize) -> Matrix {
        let block = Format::FP8.block_values();
        let fits = columns.is_multiple_of(block) && self.tile_columns.is_multiple_of(block);
        let format = if fits { Format::FP8 } else { Format::BF16 };
        let stored = tensor.rows(columns, format.block_values(), format.block_values());
        self.join(stored, format, rows, columns)
    }

    pub(super) fn nvfp4(self, tensor: &Tensor, rows: usize, columns: usize) -> Matrix {
        let block = Format::NVFP4.block_values();
        let stored = tensor.rows(columns, block, Format::NVFP4.bytes(block));
        self.join(stored, Format::NVFP4_SCALED, rows, columns)
    }

    fn join(self, stored: StoredRows, format: Format, rows: usize, columns: usize) -> Matrix {
        let source = Scaled {
            format,
            stored,
            scales: self,
        };
        Matrix::from_source(format, rows, columns, source)
    }

    /// The row of `values` that scales a row of the stack.
    fn row_of(&self, row: usize) -> usize {
        let per_matrix = self.matrix_rows.div_ceil(self.tile_rows);
        row / self.matrix_rows * per_matrix + row % self.matrix_rows / self.tile_rows
    }
}

/// Joins each stored block with its scale.
struct Scaled {
    format: Format,
    stored: StoredRows,
    scales: Scales,
}

impl Source for Scaled {
    fn prefetch(&self, rows: Range<usize>) {
        self.stored.prefetch(rows);
    }

    fn read(&self, rows: Range<usize>, columns: Range<usize>) -> Result<Bytes> {
        let Self {
            format,
            stored,
            scales,
        } = self;
        let needed = scales.row_of(rows.start)..scales.row_of(rows.end - 1) + 1;
        let values = scales.values.slice_rows(needed.clone()).to_values()?;
        let blocks = stored.read(rows.clone(), columns.clone())?;
        let mut blocks = blocks.chunks(stored.block_bytes);
        let mut bytes = Vec::with_capacity(rows.len() * format.bytes(columns.len()));
        for row in rows {
            let of_row = &values[(scales.row_of(row) - needed.start) * scales.values.columns()..];
            for (column, block) in columns
                .clone()
                .step_by(stored.block_values)
                .zip(&mut blocks)
            {
                let scale = of_row[column / scales.tile_columns];
                if format.is_float() {
                    bytes.extend(bf16::from_f32(scale * e4m3(block[0])).to_le_bytes());
                } else {
                    bytes.extend(scale.to_le_bytes());
                    bytes.extend_from_slice(block);
                }
            }
        }
        Ok(bytes.into())
    }
}

/// Scales that are stored as their exponents alone.
pub(super) fn powers_of_two(tensor: &Tensor, rows: usize, columns: usize) -> Matrix {
    let stored = tensor.rows(columns, 1, 1);
    let read = move |rows: Range<usize>, columns: Range<usize>| {
        let exponents = stored.read(rows, columns)?;
        let powers = exponents
            .iter()
            .map(|&it| 2f64.powi(i32::from(it) - 127) as f32);
        Ok(powers.flat_map(f32::to_le_bytes).collect())
    };
    Matrix::from_source(Format::F32, rows, columns, read)
}
