//! An output head, on whichever device had room for it.

use std::sync::Arc;

use super::machine::{Call, Machine};
use crate::{
    device::ResidentHead,
    error::{Result, expect_size},
    grouped::Rows,
    placement::{Offload, Processor, ProviderOperationFamily::*, costs::FamilyDemand},
    weights::{Matrix, Shape},
};

/// Some rows of an output head, on one of a [`Placer`](super::Placer)'s devices.
pub struct LoadedHead {
    pub(super) machine: Arc<Machine>,
    pub(super) processor: Processor,
    pub(super) weights: Box<dyn ResidentHead>,
    shape: Shape,
}

impl LoadedHead {
    pub(super) fn load(machine: &Arc<Machine>, head: &Matrix, offload: &Offload) -> Result<Self> {
        let _busy = machine.loading();
        let on_gpu = machine.try_gpu(!offload.has(0), |gpu| gpu.load_head(head))?;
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

    /// The product for `rows` rows and, on a GPU, the download of the logits.
    pub(super) fn demands(&self, rows: usize) -> Vec<FamilyDemand> {
        let logits = FamilyDemand::on_rows(Download, rows * self.shape.rows * size_of::<f32>());
        let logits = Some(logits).filter(|_| self.processor == Processor::Gpu);
        [FamilyDemand::product(self.shape, rows)]
            .into_iter()
            .chain(logits)
            .collect()
    }

    /// Fails unless it takes rows of `hidden` values.
    pub(crate) fn check_width(&self, hidden: usize) -> Result<()> {
        expect_size("the width of the rows", hidden, self.shape.columns)
    }

    /// Each row's logits for the tokens that this part of the head covers.
    pub fn logits(&self, rows: &Rows) -> Result<Rows> {
        self.check_width(rows.width())?;
        let (_busy, count) = (self.machine.computing(), rows.count());
        let decision = self.machine.follow(self.processor, count);
        let call = Call {
            decision,
            rows: count,
            demands: &self.demands(count),
        };
        self.machine.run(call, || self.weights.logits(rows))
    }
}
