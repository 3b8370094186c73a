//! Multiplying every row by whole matrices, on all threads.

use super::{Input, Packed, SLAB_ROWS};
use crate::cpu::{
    simd::{LINE, Line},
    tasks::{Team, reuse, take},
};

/// The outputs of some matrices for the same rows, as slabs.
#[derive(Default)]
pub(in crate::cpu) struct Product {
    lines: Vec<Line>,
    rows: usize,
    slab_rows: usize,
    /// Each matrix's first strip, then the number of strips.
    starts: Vec<usize>,
}

impl Product {
    pub(in crate::cpu) fn compute(&mut self, team: &mut Team, matrices: &[Packed], x: Input<'_>) {
        self.run(team, matrices, x, 1);
    }

    /// The same where each matrix has rows of its own: `x` has one for every matrix in turn.
    pub(in crate::cpu) fn compute_each(
        &mut self,
        team: &mut Team,
        matrices: &[Packed],
        x: Input<'_>,
    ) {
        self.run(team, matrices, x, matrices.len());
    }

    /// Matrix `m` takes every `step`th row of `x`, from row `m % step` on.
    fn run(&mut self, team: &mut Team, matrices: &[Packed], x: Input<'_>, step: usize) {
        self.starts.clear();
        self.starts.push(0);
        for (index, matrix) in matrices.iter().enumerate() {
            self.starts.push(self.starts[index] + matrix.strips());
        }
        let (rows, slabs) = (x.rows() / step, (x.rows() / step).div_ceil(SLAB_ROWS));
        let slab_rows = rows.div_ceil(slabs);
        (self.rows, self.slab_rows) = (rows, slab_rows);

        let mut lines = reuse(&mut self.lines, rows * self.starts[matrices.len()]);
        let jobs = (0..slabs).flat_map(|_| matrices.iter().map(Packed::strips));
        let tasks = team.cut(jobs).map(|(job, strips)| {
            let first = job / matrices.len() * slab_rows;
            let rows = first..rows.min(first + slab_rows);
            let out = take(&mut lines, strips.len() * rows.len());
            let rows = rows.map(move |row| row * step + job % step);
            (&matrices[job % matrices.len()], rows, strips, out)
        });
        team.for_each(tasks, |(matrix, rows, strips, out), worker| {
            worker.input.gather(worker.core.isa, x, rows, matrix.form());
            let x = worker.input.slab(matrix.form());
            matrix.multiply(&worker.core, strips, x, out);
        });
    }

    /// One matrix's outputs for one row.
    pub(in crate::cpu) fn row(&self, matrix: usize, row: usize) -> impl Iterator<Item = &Line> {
        let first = row - row % self.slab_rows;
        let height = self.slab_rows.min(self.rows - first);
        let slab = &self.lines[first * self.starts[self.starts.len() - 1] + row - first..];
        (self.starts[matrix]..self.starts[matrix + 1]).map(move |strip| &slab[strip * height])
    }

    /// Copies one row of each matrix, all of `size` outputs, side by side.
    pub(in crate::cpu) fn copy_each(&self, row: usize, to: &mut [f32], size: usize) {
        for (matrix, to) in to.chunks_mut(size).enumerate() {
            self.copy_row(matrix, row, to);
        }
    }

    pub(in crate::cpu) fn copy_row(&self, matrix: usize, row: usize, to: &mut [f32]) {
        self.row(matrix, row)
            .zip(to.chunks_mut(LINE))
            .for_each(|(line, to)| line.copy_to(to));
    }
}
