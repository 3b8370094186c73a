//! A norm on a block's output.

use crate::{
    error::Result,
    gpu::{
        kernels::{Kernel, THREADS, Variant},
        runtime::{Buffer, Gpu, View, Work, padded},
    },
    model::{Branch, OutputNorm},
};

pub(super) struct LoadedOutputNorm {
    variant: Variant,
    gains: Buffer,
    /// The floats of `Places` in `output_norm.wgsl`.
    numbers: [f32; 3],
}

impl LoadedOutputNorm {
    pub(super) fn load(
        gpu: &Gpu,
        OutputNorm {
            norm,
            branch,
            rescale,
        }: &OutputNorm,
    ) -> Result<Self> {
        let joint = match branch {
            Branch::Second(joint) => Some(joint),
            _ => None,
        };
        let mut gains = Vec::new();
        for norm in [norm].into_iter().chain(joint) {
            gains.extend(&norm.gain);
            gains.resize(padded(gains.len()), 0.0f32);
        }
        Ok(Self {
            variant: (Kernel::OutputNorm.of(THREADS))
                .flag("FIRST", matches!(branch, Branch::First))
                .flag("SECOND", joint.is_some()),
            gains: gpu.constant(&gains, "weights")?,
            numbers: [norm.epsilon, joint.unwrap_or(norm).epsilon, *rescale],
        })
    }

    /// `outputs` has twice the rows that the step began with: the block's output, which is zeros
    /// afterwards, and from the middle on that of a first branch.
    pub(super) fn apply(&self, work: &mut Work, outputs: &View, residual: &View) -> Result<()> {
        let stride = residual.stride() / 4;
        let kept = outputs.count() as u32 / 2 * stride;
        let [epsilon, joint_epsilon, rescale] = self.numbers.map(f32::to_bits);
        let values = [
            residual.start() / 4,
            kept,
            stride,
            residual.width as u32,
            epsilon,
            joint_epsilon,
            rescale,
        ];
        let buffers = [&outputs.buffer, &self.gains, &residual.buffer];
        work.dispatch(
            self.variant.clone(),
            &buffers,
            &values,
            [residual.count(), 1, 1],
        )
    }
}
