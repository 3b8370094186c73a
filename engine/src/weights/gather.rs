//! Views of several distant runs of a matrix's rows or columns.

use std::ops::Range;

use super::{Linear, Matrix};

impl Matrix {
    /// A view of the rows in `runs`, one run after another. It reads no other rows.
    fn gather_rows(&self, runs: &[Range<usize>]) -> Self {
        Self::stacked(
            runs.iter()
                .map(|run| self.slice_rows(run.clone()))
                .collect(),
        )
    }

    /// A view of `parts` one below another. There is at least one, and all are equally wide. If
    /// their formats differ, it is in F32.
    pub(crate) fn stacked(parts: Vec<Self>) -> Self {
        let (format, width) = (parts[0].format(), parts[0].columns());
        if parts.iter().any(|part| part.format() != format) {
            return Self::stacked(parts.into_iter().map(Self::decoded).collect());
        }
        let count = parts.iter().map(Self::rows).sum();
        let read = move |rows: Range<usize>, columns: Range<usize>| {
            let (mut bytes, mut first) = (Vec::new(), 0);
            for part in &parts {
                let within = |row: usize| row.saturating_sub(first).min(part.rows());
                let wanted = part.slice_rows(within(rows.start)..within(rows.end));
                bytes.extend_from_slice(&wanted.slice_columns(columns.clone()).read()?);
                first += part.rows();
            }
            Ok(bytes.into())
        };
        Self::from_source(format, count, width, read)
    }

    /// A view of the columns in `runs`, side by side. Runs that do not touch must end between blocks.
    pub(crate) fn gather_columns(&self, runs: &[Range<usize>]) -> Self {
        let joined = runs.chunk_by(|run, next| run.end == next.start);
        let parts: Vec<_> = joined
            .map(|runs| self.slice_columns(runs[0].start..runs[runs.len() - 1].end))
            .collect();
        let (format, width) = (self.format(), parts.iter().map(Self::columns).sum());
        let read = move |rows: Range<usize>, columns: Range<usize>| {
            let length = format.bytes(columns.len());
            let (mut bytes, mut first, mut at) = (vec![0; rows.len() * length], 0, 0);
            for part in &parts {
                let within = |column: usize| column.saturating_sub(first).min(part.columns());
                let wanted = within(columns.start)..within(columns.end);
                let size = format.bytes(wanted.len());
                if size > 0 {
                    let read = part.slice_rows(rows.clone()).slice_columns(wanted).read()?;
                    for (to, from) in bytes.chunks_mut(length).zip(read.chunks(size)) {
                        to[at..at + size].copy_from_slice(from);
                    }
                }
                (first, at) = (first + part.columns(), at + size);
            }
            Ok(bytes.into())
        };
        Self::from_source(format, self.rows(), width, read)
    }
}

impl Linear {
    /// A view of the outputs in `runs`, one run after another.
    pub(crate) fn gather_rows(&self, runs: &[Range<usize>]) -> Self {
        let gather = |bias: &Vec<f32>| {
            let values = runs.iter().flat_map(|run| &bias[run.clone()]);
            values.copied().collect()
        };
        Self {
            weight: self.weight.gather_rows(runs),
            bias: self.bias.as_ref().map(gather),
        }
    }
}
