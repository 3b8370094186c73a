//! Matrices that are made from another as they are read, so that devices see only plain rows.

use std::{ops::Range, thread};

use bytes::Bytes;

use super::{Format, Linear, Matrix, Source};
use crate::error::Result;

/// Values that are decoded at a time on the way to another format: they stay in the cache.
const BATCH_VALUES: usize = 1 << 15;
/// Values that repay starting a thread.
const THREAD_VALUES: usize = 1 << 16;

impl<F: Fn(Range<usize>, Range<usize>) -> Result<Bytes> + Send + Sync> Source for F {
    fn read(&self, rows: Range<usize>, columns: Range<usize>) -> Result<Bytes> {
        self(rows, columns)
    }
}

impl Matrix {
    /// The matrix as runs of whole rows, each of at most `bytes` unless one row is larger.
    #[doc(hidden)]
    pub fn bands(&self, bytes: usize) -> impl Iterator<Item = Matrix> {
        let rows = (bytes / self.format().bytes(self.columns()).max(1)).max(1);
        let band = move |start: usize| self.slice_rows(start..self.rows().min(start + rows));
        (0..self.rows()).step_by(rows).map(band)
    }

    /// Cuts the rows into `count` equal matrices.
    pub(crate) fn unstack(&self, count: usize) -> Vec<Self> {
        let rows = self.rows() / count;
        (0..count)
            .map(|index| self.slice_rows(index * rows..(index + 1) * rows))
            .collect()
    }

    /// A view of `count` rows, of which row `i` is this matrix's row `origin(i)`. Rows that are
    /// near each other should stay so, since all that lies between them is read.
    pub(crate) fn pick_rows(
        self,
        count: usize,
        origin: impl Fn(usize) -> usize + Send + Sync + 'static,
    ) -> Self {
        let (format, width) = (self.format(), self.columns());
        Self::from_source(
            format,
            count,
            width,
            move |rows: Range<usize>, columns: Range<usize>| {
                let origins = || rows.clone().map(&origin);
                let (first, last) = (origins().min().unwrap_or(0), origins().max().unwrap_or(0));
                let length = format.bytes(columns.len());
                let span = self
                    .slice_rows(first..last + 1)
                    .slice_columns(columns)
                    .read()?;
                let picked = origins().map(|row| &span[(row - first) * length..][..length]);
                Ok(picked.collect::<Vec<_>>().concat().into())
            },
        )
    }

    /// A view of a matrix of floats with its rows as columns.
    pub(crate) fn transposed(self) -> Self {
        let (format, height, width) = (self.format(), self.columns(), self.rows());
        assert!(format.is_float());
        Self::from_source(format, height, width, move |rows: Range<usize>, columns| {
            let length = rows.len();
            let stored = self.slice_rows(columns).slice_columns(rows).read()?;
            Ok(match format {
                Format::F32 => transpose::<4>(&stored, length),
                _ => transpose::<2>(&stored, length),
            })
        })
    }

    /// A view in F32, which can be cut anywhere.
    pub(crate) fn decoded(self) -> Self {
        let (height, width, block) = (self.rows(), self.columns(), self.format().block_values());
        Self::from_source(
            Format::F32,
            height,
            width,
            move |rows, columns: Range<usize>| {
                let blocks = columns.start / block * block..columns.end.next_multiple_of(block);
                let values = self
                    .slice_rows(rows)
                    .slice_columns(blocks.clone())
                    .to_values()?;
                let wanted = values
                    .chunks(blocks.len())
                    .flat_map(|row| &row[columns.start - blocks.start..][..columns.len()]);
                Ok(wanted.flat_map(|value| value.to_le_bytes()).collect())
            },
        )
    }

    /// A view in another format, whose blocks must divide the rows.
    pub(crate) fn converted(self, format: Format) -> Self {
        if !self.format().is_float() {
            return self.decoded().converted(format);
        }
        let (height, width) = (self.rows(), self.columns());
        Self::from_source(format, height, width, move |rows, columns| {
            let part = self.slice_rows(rows).slice_columns(columns);
            let (mut bytes, length) = (Vec::new(), format.bytes(part.columns()));
            bytes.resize(part.rows() * length, 0);
            let cores = thread::available_parallelism().map_or(1, usize::from);
            let share = part
                .rows()
                .div_ceil(cores)
                .max(THREAD_VALUES.div_ceil(part.columns()));
            thread::scope(|scope| {
                let mut jobs =
                    bytes
                        .chunks_mut(share * length)
                        .enumerate()
                        .map(|(index, bytes)| {
                            let rows = part
                                .slice_rows(index * share..part.rows().min((index + 1) * share));
                            move || convert(&rows, format, bytes)
                        });
                let own = jobs.next();
                let others: Vec<_> = jobs.map(|job| scope.spawn(job)).collect();
                own.map_or(Ok(()), |mut job| job())?;
                others
                    .into_iter()
                    .try_for_each(|job| job.join().expect("encoding does not panic"))
            })?;
            Ok(bytes.into())
        })
    }
}

fn convert(matrix: &Matrix, format: Format, bytes: &mut [u8]) -> Result<()> {
    let batch = BATCH_VALUES.div_ceil(matrix.columns());
    let length = format.bytes(matrix.columns());
    for (index, bytes) in bytes.chunks_mut(batch * length).enumerate() {
        let rows = matrix.slice_rows(index * batch..index * batch + bytes.len() / length);
        bytes.copy_from_slice(&format.encode(&rows.to_values()?)?);
    }
    Ok(())
}

/// Transposes rows of `width` values of `N` bytes, a band of rows at a time to spare the cache.
fn transpose<const N: usize>(bytes: &[u8], width: usize) -> Bytes {
    const BAND: usize = 32;
    let values = bytes.as_chunks::<N>().0;
    let height = values.len() / width;
    let mut turned = vec![[0; N]; values.len()];
    for (index, band) in values.chunks(BAND * width).enumerate() {
        for (column, row) in turned.chunks_mut(height).enumerate() {
            let column = band[column..].iter().step_by(width);
            row[index * BAND..]
                .iter_mut()
                .zip(column)
                .for_each(|(to, from)| *to = *from);
        }
    }
    turned.into_flattened().into()
}

impl Linear {
    /// [`Matrix::pick_rows`], for the bias too.
    pub(crate) fn pick_rows(
        self,
        count: usize,
        origin: impl Fn(usize) -> usize + Send + Sync + 'static,
    ) -> Self {
        let bias = self
            .bias
            .map(|bias| (0..count).map(|row| bias[origin(row)]).collect());
        Self {
            weight: self.weight.pick_rows(count, origin),
            bias,
        }
    }
}
