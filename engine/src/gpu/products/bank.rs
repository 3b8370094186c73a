//! Matrices in one buffer, still in their own formats, arranged for the kernels.
//!
//! A bank starts with a table of its matrices. A matrix is padded with zeros to whole chunks both
//! ways, and cut into bands of eight rows. A band holds each block's planes of 16 bytes, the same
//! plane of its eight rows side by side, and then the blocks' other bytes. So eight threads with a
//! row each read one cache line, whatever the format.

use std::{ops::Range, sync::Mutex};

use crate::{
    error::Result,
    gpu::{
        context::{Context, lock},
        kernels::{Formats, Kernel, Layout, THREADS},
        memory::Buffer,
        submit::encode,
        transfer::{HELPERS, share_out},
        work::{CHUNK, padded, slabs},
    },
    weights::{Linear, Matrix},
};

pub(super) const BAND: usize = 8;
pub(super) const VECTOR: usize = 16;

/// Rows in one matrix of a bank, so that a grid's side stays under 65,536.
pub(super) const MAX_ROWS: usize = 1 << 17;

/// Bytes that a loading thread reads and sends at a time. A computation waits for no more.
const UPLOAD: usize = 4 << 20;

pub(super) struct Bank {
    pub weights: Buffer,
    /// `row_terms` in `product.wgsl`.
    pub row_terms: Buffer,
    /// Each matrix as `matrix_from` in `bank.wgsl` reads it.
    pub table: Vec<[u32; 4]>,
    /// Padded rows in all matrices together.
    pub rows: usize,
    pub biased: bool,
}

fn band_bytes(matrix: &Matrix) -> usize {
    let Layout { values, planes, rest, .. } = Layout::of(matrix.format());
    let blocks = matrix.columns().div_ceil(values) * BAND;
    blocks * planes.len() + (blocks * rest.len()).next_multiple_of(VECTOR)
}

/// The size of `matrix` in a bank.
pub(super) fn banked_bytes(matrix: &Matrix) -> usize {
    padded(matrix.rows()) / BAND * band_bytes(matrix)
}

/// Some rows of a matrix, and the byte of the bank that they go to.
struct Upload<'a> {
    matrix: &'a Matrix,
    rows: Range<usize>,
    at: usize,
}

impl Bank {
    /// Reads `linears` into a bank, whose table has an empty entry for each `None`.
    pub(super) fn load(gpu: &Context, linears: &[Option<&Linear>]) -> Result<Self> {
        let (mut table, mut terms, mut uploads) = (Vec::new(), Vec::new(), Vec::new());
        // Bands start on a cache line.
        let mut end = (linears.len() * VECTOR).next_multiple_of(BAND * VECTOR);
        for linear in linears {
            let Some(Linear { weight: matrix, bias }) = linear else {
                table.push([0; 4]);
                continue;
            };
            let (rows, chunks) = (padded(matrix.rows()), padded(matrix.columns()) / CHUNK);
            let shape = chunks << 8 | Layout::of(matrix.format()).id as usize;
            let first_row = terms.len();
            table.push([end / VECTOR, rows, shape, first_row].map(|value| value as u32));
            terms.extend(bias.iter().flatten().map(|&bias| [bias, 1.0]));
            terms.resize(first_row + rows, [0.0, 1.0]);

            let band = band_bytes(matrix);
            let at_once = (UPLOAD / band * BAND).max(1).next_multiple_of(CHUNK);
            let upload =
                |rows: Range<usize>| Upload { matrix, at: end + rows.start / BAND * band, rows };
            uploads.extend(slabs(matrix.rows(), at_once).map(upload));
            end += banked_bytes(matrix);
        }
        let weights = gpu.allocate(end, "weights")?;
        let row_terms = gpu.constant(&terms, "weights")?;
        gpu.queue.write_buffer(&weights, 0, bytemuck::cast_slice(&table));
        send(gpu, &weights, uploads, end)?;

        let formats: Formats = linears.iter().flatten().map(|l| l.weight.format()).collect();
        let tallest = table.iter().map(|entry| entry[1] as usize).max().unwrap_or(0);
        let grid = [tallest.div_ceil(THREADS), table.len(), 1];
        let measure = Kernel::Measure.of(THREADS).reading(formats);
        let measure = gpu.command(measure, &[&weights, &row_terms], &(), grid)?;
        gpu.queue.submit([encode(&gpu.device, &[measure], None).finish()]);
        gpu.check()?;
        let biased = linears.iter().flatten().any(|linear| linear.bias.is_some());
        Ok(Self { weights, row_terms, table, rows: terms.len(), biased })
    }

    /// The buffers of a product's kernel: the bank's, then `output`, then `operands`.
    pub(super) fn bindings<'a>(
        &'a self,
        output: &'a Buffer,
        operands: &[&'a Buffer],
    ) -> Vec<&'a Buffer> {
        [&[&self.weights, &self.row_terms, output], operands].concat()
    }
}

/// Reads, arranges and writes `uploads`, on several threads if their `bytes` repay it.
fn send(gpu: &Context, weights: &Buffer, uploads: Vec<Upload>, bytes: usize) -> Result<()> {
    let loaders = (bytes / UPLOAD).clamp(1, *HELPERS);
    let uploads = Mutex::new(uploads.into_iter());
    let load = |_| -> Result<()> {
        let (mut arranged, mut unsettled) = (Vec::new(), 0);
        loop {
            let Some(Upload { matrix, rows, at }) = lock(&uploads).next() else { return Ok(()) };
            arrange(&matrix.slice_rows(rows), &mut arranged)?;
            gpu.queue.write_buffer(weights, at as u64, &arranged);
            // wgpu keeps a copy of each write until it has run.
            unsettled += arranged.len();
            if unsettled >= UPLOAD {
                gpu.settle()?;
                unsettled = 0;
            }
        }
    };
    share_out(0..loaders, load)
}

/// Reads `matrix` into `arranged`, band after band.
fn arrange(matrix: &Matrix, arranged: &mut Vec<u8>) -> Result<()> {
    let Layout { values, planes, rest, .. } = Layout::of(matrix.format());
    let (block_bytes, blocks) = (planes.len() + rest.len(), matrix.columns().div_ceil(values));
    let stored = matrix.read()?;
    arranged.clear();
    arranged.resize(banked_bytes(matrix), 0);
    let row_bytes = matrix.format().bytes(matrix.columns());
    let mut whole_blocks = vec![0; blocks * block_bytes];
    for (band, rows) in arranged.chunks_mut(band_bytes(matrix)).zip(stored.chunks(BAND * row_bytes))
    {
        let (vectors, rests) = band.split_at_mut(blocks * BAND * planes.len());
        let vectors = vectors.as_chunks_mut::<VECTOR>().0.as_chunks_mut::<BAND>().0;
        for (index, mut row) in rows.chunks(row_bytes).enumerate() {
            if row_bytes < whole_blocks.len() {
                whole_blocks[..row_bytes].copy_from_slice(row);
                row = &whole_blocks;
            }
            let places = vectors.chunks_mut(planes.len() / VECTOR);
            for (number, (block, lines)) in row.chunks(block_bytes).zip(places).enumerate() {
                for (line, plane) in lines.iter_mut().zip(block[planes.clone()].as_chunks().0) {
                    line[index] = *plane;
                }
                if !rest.is_empty() {
                    let at = (number * BAND + index) * rest.len();
                    rests[at..at + rest.len()].copy_from_slice(&block[rest.clone()]);
                }
            }
        }
    }
    Ok(())
}
