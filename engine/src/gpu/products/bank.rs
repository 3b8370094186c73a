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
        kernels::{CHUNK, Formats, Kernel, Layout, THREADS, Variant},
        runtime::{Buffer, Context, HELPERS, encode, padded, share_out, slabs},
    },
    sync::lock,
    weights::{Linear, Matrix, Shape},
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
    /// Of `weights`, those in use.
    pub bytes: usize,
    pub biased: bool,
}

pub(super) fn band_bytes(shape: Shape) -> usize {
    let Layout {
        values,
        planes,
        rest,
        ..
    } = Layout::of(shape.format);
    let blocks = shape.columns.div_ceil(values) * BAND;
    blocks * planes.len() + (blocks * rest).next_multiple_of(VECTOR)
}

/// The size of a matrix in a bank.
pub(super) fn banked_bytes(shape: Shape) -> usize {
    padded(shape.rows) / BAND * band_bytes(shape)
}

/// The size of the table of `entries` matrices. Bands start on a cache line.
pub(super) fn table_bytes(entries: usize) -> usize {
    (entries * VECTOR).next_multiple_of(BAND * VECTOR)
}

/// Where a bank's matrices lie, before any is there.
pub(super) struct Outline {
    table: Vec<[u32; 4]>,
    pub terms: Vec<[f32; 2]>,
    pub bytes: usize,
    biased: bool,
}

impl Outline {
    /// For matrices with these shapes and biases. The table has an empty entry for each `None`.
    pub(super) fn new<'a>(
        matrices: impl ExactSizeIterator<Item = Option<(Shape, &'a [f32])>>,
    ) -> Self {
        let bytes = table_bytes(matrices.len());
        let mut outline = Self {
            table: Vec::new(),
            terms: Vec::new(),
            bytes,
            biased: false,
        };
        for matrix in matrices {
            let entry = matrix.map_or([0; 4], |(shape, bias)| outline.push(shape, bias));
            outline.table.push(entry);
        }
        outline
    }

    fn push(&mut self, shape: Shape, bias: &[f32]) -> [u32; 4] {
        let (rows, chunks) = (padded(shape.rows), padded(shape.columns) / CHUNK);
        let (start, first_row) = (self.bytes, self.terms.len());
        self.terms.extend(bias.iter().map(|&bias| [bias, 1.0]));
        self.terms.resize(first_row + rows, [0.0, 1.0]);
        self.biased |= !bias.is_empty();
        self.bytes += banked_bytes(shape);
        let kind = chunks << 8 | Layout::of(shape.format).id as usize;
        [start / VECTOR, rows, kind, first_row].map(|value| value as u32)
    }

    /// The bank in these buffers, whose contents are still to be written.
    pub(super) fn into_bank(self, weights: Buffer, row_terms: Buffer) -> Bank {
        let Self {
            table,
            terms,
            bytes,
            biased,
        } = self;
        Bank {
            weights,
            row_terms,
            table,
            rows: terms.len(),
            bytes,
            biased,
        }
    }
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
        let outline = Outline::new(linears.iter().map(|linear| {
            linear.map(|Linear { weight, bias }| (weight.shape(), bias.as_deref().unwrap_or(&[])))
        }));
        let weights = gpu.allocate(outline.bytes, "weights")?;
        let row_terms = gpu.constant(&outline.terms, "weights")?;
        let bank = outline.into_bank(weights, row_terms);
        let mut uploads = Vec::new();
        for (index, linear) in linears.iter().enumerate() {
            let Some(Linear { weight: matrix, .. }) = linear else {
                continue;
            };
            let (start, band) = (bank.start(index), band_bytes(matrix.shape()));
            let at_once = (UPLOAD / band * BAND).max(1).next_multiple_of(CHUNK);
            let upload = |rows: Range<usize>| Upload {
                matrix,
                at: start + rows.start / BAND * band,
                rows,
            };
            uploads.extend(slabs(matrix.rows(), at_once).map(upload));
        }
        gpu.queue
            .write_buffer(&bank.weights, 0, bytemuck::cast_slice(&bank.table));
        send(gpu, &bank.weights, uploads, bank.bytes)?;
        let (variant, grid) = bank.measuring();
        let measure = gpu.command(variant, &[&bank.weights, &bank.row_terms], &(), grid)?;
        gpu.queue
            .submit([encode(&gpu.device, &[measure], None).finish()]);
        gpu.check().map(|()| bank)
    }

    /// The byte at which an entry's matrix starts.
    pub(super) fn start(&self, entry: usize) -> usize {
        self.table[entry][0] as usize * VECTOR
    }

    /// The kernel and grid that find each row's scale, once the weights are there.
    pub(super) fn measuring(&self) -> (Variant, [usize; 3]) {
        let tallest = self
            .table
            .iter()
            .map(|entry| entry[1] as usize)
            .max()
            .unwrap_or(0);
        let variant = Kernel::Measure.of(THREADS).reading(formats(&self.table));
        (variant, [tallest.div_ceil(THREADS), self.table.len(), 1])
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

/// The formats of some entries of a table.
pub(super) fn formats<'a>(entries: impl IntoIterator<Item = &'a [u32; 4]>) -> Formats {
    let present = entries.into_iter().filter(|[_, rows, ..]| *rows > 0);
    Formats::of_ids(present.map(|[_, _, kind, _]| kind & 255))
}

/// Reads, arranges and writes `uploads`, on several threads if their `bytes` repay it.
fn send(gpu: &Context, weights: &Buffer, uploads: Vec<Upload>, bytes: usize) -> Result<()> {
    let loaders = (bytes / UPLOAD).clamp(1, *HELPERS);
    let uploads = Mutex::new(uploads.into_iter());
    let load = |_| -> Result<()> {
        let (mut arranged, mut unsettled) = (Vec::new(), 0);
        loop {
            let Some(Upload { matrix, rows, at }) = lock(&uploads).next() else {
                return Ok(());
            };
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
pub(super) fn arrange(matrix: &Matrix, arranged: &mut Vec<u8>) -> Result<()> {
    let Layout {
        values,
        planes,
        rest,
        ..
    } = Layout::of(matrix.format());
    let (block_bytes, blocks) = (planes.len() + rest, matrix.columns().div_ceil(values));
    let stored = matrix.read()?;
    arranged.clear();
    arranged.resize(banked_bytes(matrix.shape()), 0);
    let row_bytes = matrix.format().bytes(matrix.columns());
    let mut whole_blocks = vec![0; blocks * block_bytes];
    let bands = arranged.chunks_mut(band_bytes(matrix.shape()));
    for (band, rows) in bands.zip(stored.chunks(BAND * row_bytes)) {
        let (vectors, rests) = band.split_at_mut(blocks * BAND * planes.len());
        let vectors = vectors
            .as_chunks_mut::<VECTOR>()
            .0
            .as_chunks_mut::<BAND>()
            .0;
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
                if rest > 0 {
                    let own = &mut rests[(number * BAND + index) * rest..][..rest];
                    own[..planes.start].copy_from_slice(&block[..planes.start]);
                    own[planes.start..].copy_from_slice(&block[planes.end..]);
                }
            }
        }
    }
    Ok(())
}
