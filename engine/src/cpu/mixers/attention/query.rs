//! The second of two matrices that give a mixer's queries.

use crate::{
    cpu::{
        matmul::{Input, Packed, Product, pack_each},
        norm::normalize,
        tasks::Team,
    },
    error::Result,
    model::{Norm, QueryUp},
};

pub(super) struct PackedQueryUp {
    norm: Norm,
    matrix: Vec<Packed>,
}

impl PackedQueryUp {
    pub(super) fn load(QueryUp { norm, linear }: &QueryUp) -> Result<Self> {
        Ok(Self {
            norm: norm.clone(),
            matrix: pack_each(linear, 1)?,
        })
    }

    /// The width of its input.
    pub(super) fn rank(&self) -> usize {
        self.norm.gain.len()
    }

    /// Takes the rows of one `matrix` of `projected`, by way of `input`, to `queries`.
    pub(super) fn apply(
        &self,
        team: &mut Team,
        projected: &Product,
        matrix: usize,
        input: &mut [f32],
        queries: &mut Product,
    ) {
        team.for_each_row(input, self.rank(), |row, input, worker| {
            projected.copy_row(matrix, row, input);
            normalize(worker.core.isa, input, &self.norm.gain, self.norm.epsilon);
        });
        queries.compute(team, &self.matrix, Input::new(input, self.rank()));
    }
}
