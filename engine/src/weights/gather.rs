//! Views of several distant runs of a matrix's rows.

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
