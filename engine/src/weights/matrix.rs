//! A matrix of weights that is read only when, and only where, it is needed.

use std::{fmt, ops::Range, sync::Arc};

use bytes::Bytes;

use super::Format;
use crate::error::{Error, Result, expect_size};

/// Where a matrix's bytes come from: memory, a file, a generator or a view of another matrix.
pub(crate) trait Source: Send + Sync {
    /// The rectangle's blocks, row after row. It is not empty, and is cut between blocks.
    fn read(&self, rows: Range<usize>, columns: Range<usize>) -> Result<Bytes>;

    /// Hints that `rows` will soon be read.
    fn prefetch(&self, _rows: Range<usize>) {}
}

/// A row-major matrix with one row per output. Cloning and slicing read and copy nothing.
#[derive(Clone)]
pub struct Matrix {
    format: Format,
    rows: Range<usize>,
    columns: Range<usize>,
    source: Arc<dyn Source>,
}

/// What a matrix is like, wherever and however its values lie.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub format: Format,
    pub rows: usize,
    pub columns: usize,
}

impl Shape {
    pub(crate) fn values(self) -> usize {
        self.rows * self.columns
    }

    pub(crate) fn bytes(self) -> usize {
        self.rows * self.format.bytes(self.columns)
    }
}

impl Matrix {
    /// A matrix over little-endian `bytes` that are already in `format`.
    pub fn from_bytes(
        format: Format,
        rows: usize,
        columns: usize,
        bytes: impl Into<Bytes>,
    ) -> Result<Self> {
        let bytes = bytes.into();
        let row_bytes = row_bytes(format, columns)?;
        expect_size(
            "the matrix's length in bytes",
            bytes.len(),
            rows.saturating_mul(row_bytes),
        )?;
        Ok(Self::from_source(
            format,
            rows,
            columns,
            Memory {
                format,
                row_bytes,
                bytes,
            },
        ))
    }

    /// A matrix of `values`, rounded to `format`.
    pub fn from_values(
        format: Format,
        rows: usize,
        columns: usize,
        values: &[f32],
    ) -> Result<Self> {
        row_bytes(format, columns)?;
        expect_size(
            "the matrix's number of values",
            values.len(),
            rows.saturating_mul(columns),
        )?;
        Self::from_bytes(format, rows, columns, format.encode(values)?)
    }

    pub(crate) fn from_source(
        format: Format,
        rows: usize,
        columns: usize,
        source: impl Source + 'static,
    ) -> Self {
        Self {
            format,
            rows: 0..rows,
            columns: 0..columns,
            source: Arc::new(source),
        }
    }

    /// How the values are stored.
    pub fn format(&self) -> Format {
        self.format
    }

    /// The number of outputs.
    pub fn rows(&self) -> usize {
        self.rows.len()
    }

    /// The number of inputs.
    pub fn columns(&self) -> usize {
        self.columns.len()
    }

    /// The size of the stored values.
    pub fn bytes(&self) -> usize {
        self.shape().bytes()
    }

    pub(crate) fn shape(&self) -> Shape {
        Shape {
            format: self.format,
            rows: self.rows(),
            columns: self.columns(),
        }
    }

    /// Reads the stored values, row after row.
    pub fn read(&self) -> Result<Bytes> {
        if self.bytes() == 0 {
            return Ok(Bytes::new());
        }
        self.source.read(self.rows.clone(), self.columns.clone())
    }

    /// Lets a disk start on the stored values, which will soon be read.
    pub(crate) fn prefetch(&self) {
        self.source.prefetch(self.rows.clone());
    }

    /// Reads and decodes the values, row after row.
    pub fn to_values(&self) -> Result<Vec<f32>> {
        let mut values = vec![0.0; self.rows() * self.columns()];
        self.format.decode(&self.read()?, &mut values);
        Ok(values)
    }

    /// A view of some rows.
    pub(crate) fn slice_rows(&self, rows: Range<usize>) -> Self {
        Self {
            rows: within(&self.rows, rows),
            ..self.clone()
        }
    }

    /// A view of some columns, cut between blocks.
    pub(crate) fn slice_columns(&self, columns: Range<usize>) -> Self {
        let block = self.format.block_values();
        assert!(columns.start.is_multiple_of(block) && columns.end.is_multiple_of(block));
        Self {
            columns: within(&self.columns, columns),
            ..self.clone()
        }
    }
}

impl fmt::Debug for Matrix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}[{} x {}]", self.format, self.rows(), self.columns())
    }
}

fn within(outer: &Range<usize>, inner: Range<usize>) -> Range<usize> {
    assert!(inner.start <= inner.end && inner.end <= outer.len());
    outer.start + inner.start..outer.start + inner.end
}

pub(super) fn row_bytes(format: Format, columns: usize) -> Result<usize> {
    let block = format.block_values();
    if !columns.is_multiple_of(block) || columns > u32::MAX as usize {
        return Err(Error::Input(format!(
            "a {format:?} row cannot have {columns} columns: it is made of blocks of {block}"
        )));
    }
    Ok(format.bytes(columns))
}

struct Memory {
    format: Format,
    row_bytes: usize,
    bytes: Bytes,
}

impl Source for Memory {
    fn read(&self, rows: Range<usize>, columns: Range<usize>) -> Result<Bytes> {
        let whole = self
            .bytes
            .slice(rows.start * self.row_bytes..rows.end * self.row_bytes);
        let kept = self.format.bytes(columns.start)..self.format.bytes(columns.end);
        if kept.len() == self.row_bytes {
            return Ok(whole);
        }
        let rows = whole.chunks(self.row_bytes).map(|row| &row[kept.clone()]);
        Ok(rows.collect::<Vec<_>>().concat().into())
    }
}

/// A matrix and its optional bias: `weight * x + bias`.
#[derive(Clone, Debug)]
pub struct Linear {
    /// One row per output.
    pub weight: Matrix,
    /// One value per output.
    pub bias: Option<Vec<f32>>,
}

impl Linear {
    /// Fails unless this maps `inputs` values to `outputs`.
    pub(crate) fn check(&self, name: &str, outputs: usize, inputs: usize) -> Result<()> {
        expect_size(
            &format!("the number of rows of {name}"),
            self.weight.rows(),
            outputs,
        )?;
        expect_size(
            &format!("the number of columns of {name}"),
            self.weight.columns(),
            inputs,
        )?;
        let biases = self.bias.as_ref().map_or(outputs, Vec::len);
        expect_size(
            &format!("the length of the bias of {name}"),
            biases,
            outputs,
        )
    }

    /// A view of some outputs.
    pub(crate) fn slice_rows(&self, rows: Range<usize>) -> Self {
        let bias = self.bias.as_ref().map(|bias| bias[rows.clone()].to_vec());
        Self {
            weight: self.weight.slice_rows(rows),
            bias,
        }
    }
}

impl From<Matrix> for Linear {
    fn from(weight: Matrix) -> Self {
        Self { weight, bias: None }
    }
}
