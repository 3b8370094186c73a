//! Pooling tokens into entries.

use super::{
    super::pass::Constants,
    step::{HeadSteps, Launcher, Ring},
};
use crate::{
    error::Result,
    gpu::{
        kernels::{Kernel, THREADS, Variant},
        runtime::{View, Work, padded},
    },
    model::Compressor,
};

pub(super) struct GpuCompressor {
    kernel: Variant,
    /// At the start of a state. Its rows are the first columns of the projections.
    pub ring: Ring,
}

impl GpuCompressor {
    pub(super) fn new(block: &Compressor, constants: &mut Constants) -> Self {
        let steps = HeadSteps {
            size: block.size(),
            norm: block.norm.as_ref(),
            rotary: block.rotary.as_ref(),
            backwards: false,
        };
        let token_norm = block.token_norm.as_ref();
        let terms = token_norm.map_or(Vec::new(), |it| [&it.norm.gain[..], &it.bias].concat());
        let kernel = (steps.compile(Kernel::Compress, constants))
            .with("OWN", block.size().div_ceil(THREADS))
            .with("RATIO", block.ratio)
            .flag("OVERLAPS", block.overlaps)
            .flag("GATED", block.gates.is_some())
            .with(
                "POSITION_BIAS",
                constants.push(&block.position_bias) as usize,
            )
            .flag("TOKEN_NORM", token_norm.is_some())
            .with("TOKEN_GAIN", constants.push(&terms) as usize)
            .float(
                "TOKEN_EPSILON_BITS",
                token_norm.map_or(0.0, |it| it.norm.epsilon),
            );
        let ring = Ring {
            first: 0,
            length: block.reach() - 1,
            width: block.projections().len() * padded(block.values.weight.rows()),
        };
        Self { kernel, ring }
    }

    /// Stores the entries that the step completes.
    pub(super) fn advance(
        &self,
        work: &mut Work,
        launcher: &Launcher,
        projected: &View,
    ) -> Result<()> {
        launcher.run(work, &self.kernel, projected, &[], [projected.count(), 1])?;
        launcher.remember(work, self.ring, projected)
    }
}
