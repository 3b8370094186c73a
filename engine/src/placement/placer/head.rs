//! An output head, on whichever device had room for it.

use std::sync::Arc;

use super::machine::{Call, Machine};
use crate::{
    device::ResidentHead,
    error::Result,
    grouped::Rows,
    placement::{Offload, Processor, ProviderOperationFamily::*, costs::Demand},
    weights::{Matrix, Shape},
};

pub(super) struct PlacedHead {
    machine: Arc<Machine>,
    pub processor: Processor,
    pub weights: Box<dyn ResidentHead>,
    shape: Shape,
}

impl PlacedHead {
    pub(super) fn load(machine: &Arc<Machine>, head: &Matrix, spill: &Offload) -> Result<Self> {
        let _turn = machine.loading();
        let on_gpu = machine.try_gpu(!spill.has(0), |gpu| gpu.load_head(head))?;
        let processor = Processor::gpu_if(on_gpu.is_some());
        let weights = on_gpu
            .map_or_else(|| machine.cpu.device.load_head(head), Ok)?
            .resident;
        Ok(Self {
            machine: machine.clone(),
            processor,
            weights,
            shape: head.shape(),
        })
    }

    /// The product for `rows` rows and, on a GPU, the way home of the logits.
    pub(super) fn demands(&self, rows: usize) -> Vec<Demand> {
        let logits = Demand::on_rows(Download, rows * self.shape.rows * size_of::<f32>());
        let logits = Some(logits).filter(|_| self.processor == Processor::Gpu);
        [Demand::product(self.shape, rows)]
            .into_iter()
            .chain(logits)
            .collect()
    }
}

impl ResidentHead for PlacedHead {
    fn logits(&self, rows: &Rows) -> Result<Rows> {
        let (_turn, count) = (self.machine.computing(), rows.count());
        let decision = self.machine.follow(self.processor, count);
        let call = Call {
            decision,
            rows: count,
            demands: &self.demands(count),
        };
        self.machine.run(call, || self.weights.logits(rows))
    }
}
