//! The output head.

use super::{
    Cpu, Workspace,
    matmul::{Input, Packed, SLAB_ROWS, pack},
};
use crate::{
    device::{Backend, ResidentHead},
    error::Result,
    grouped::Rows,
    weights::Matrix,
};

pub(super) struct Head {
    cpu: Cpu,
    matrix: Vec<Packed>,
}

impl Head {
    pub(super) fn load(cpu: &Cpu, head: &Matrix) -> Result<Self> {
        Ok(Self {
            cpu: cpu.clone(),
            matrix: pack([&head.clone().into()].into_iter(), cpu.threads())?,
        })
    }
}

impl ResidentHead for Head {
    fn logits(&self, rows: &Rows) -> Result<Rows> {
        let Workspace { team, product, .. } = &mut *self.cpu.workspace();
        let (hidden, tokens) = (rows.width(), self.matrix[0].outputs());
        let mut logits = Rows::zeros(rows.count(), tokens);
        // A slab at a time, so that all the logits are never in memory twice.
        let slabs = rows.values().chunks(SLAB_ROWS * hidden);
        for (rows, logits) in slabs.zip(logits.values_mut().chunks_mut(SLAB_ROWS * tokens)) {
            product.compute(team, &self.matrix, Input::new(rows, hidden));
            team.for_each_row(logits, tokens, |row, logits, _| {
                product.copy_row(0, row, logits)
            });
        }
        Ok(logits)
    }
}
