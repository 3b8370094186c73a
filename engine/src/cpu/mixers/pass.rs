//! What a kind of mixer implements on the CPU.

use std::any::Any;

use crate::{
    cpu::{matmul::Product, tasks::Team},
    grouped::Rows,
    model::Batch,
};

/// One mixer between its projections and its output matrix, with what it keeps of earlier tokens.
pub(in crate::cpu) trait CpuMixer: Send {
    /// Writes the output matrix's input for each row to `out`.
    fn mix(&mut self, pass: MixerPass<'_>, out: &mut [f32]);
}

/// One step's way through a mixer.
pub(in crate::cpu) struct MixerPass<'a> {
    pub batch: &'a Batch,
    pub team: &'a mut Team,
    /// The outputs of the mixer's projections, in order.
    pub projected: &'a Product,
    /// Lives as long as the device: for buffers.
    pub device_scratch: &'a mut Scratch,
    /// Lives as long as the step: for what follows from its positions alone.
    pub step_scratch: &'a mut Scratch,
    /// The last indexer's selection: a list for each row.
    pub selected: &'a mut Vec<u32>,
    /// The residual, if it has several streams.
    pub streams: Option<&'a mut Rows>,
}

/// One value of each type that is asked for, so that the mixers of a kind share their buffers.
#[derive(Default)]
pub(in crate::cpu) struct Scratch(Vec<Box<dyn Any + Send + Sync>>);

impl Scratch {
    pub(super) fn get<T: Any + Default + Send + Sync>(&mut self) -> &mut T {
        if !self.0.iter().any(|value| value.is::<T>()) {
            self.0.push(Box::<T>::default());
        }
        let mut found = self.0.iter_mut().filter_map(|value| value.downcast_mut());
        found.next().expect("it was just added")
    }
}
