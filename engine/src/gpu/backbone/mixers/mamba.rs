//! The Mamba-2 mixer, between its projections.

use bytemuck::{Pod, Zeroable};

use super::{
    pass::{GpuMixer, MixerPass},
    recurrent::{Launch, Recurrent},
};
use crate::{
    error::Result,
    gpu::{
        kernels::{Kernel, THREADS},
        runtime::{Gpu, Work},
    },
    model::Mamba,
};

/// Threads in a workgroup of the scan. It has few threads with much work, so they are spread wide.
const SCAN_THREADS: usize = 32;

/// `Settings` in `mamba.wgsl`, after its `base`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Settings {
    heads: u32,
    head_size: u32,
    groups: u32,
    step_limit: [f32; 2],
    epsilon: f32,
    step_biases: u32,
    decays: u32,
    skips: u32,
    gain: u32,
}

pub(super) struct GpuMamba {
    recurrent: Recurrent,
    settings: Settings,
    state_size: usize,
}

impl GpuMamba {
    pub(super) fn load(gpu: &Gpu, block: &Mamba) -> Result<Self> {
        let mut constants = Recurrent::constants(&block.convolution)?;
        let settings = Settings {
            heads: block.heads as u32,
            head_size: block.head_size as u32,
            groups: block.groups as u32,
            step_limit: block.step_limit.map(|limit| limit.min(f32::MAX)),
            epsilon: block.gated_norm.epsilon,
            step_biases: constants.push(&block.step_bias),
            decays: constants.push(&block.decay),
            skips: constants.push(&block.skip),
            gain: constants.push(&block.gated_norm.gain),
        };
        Ok(Self {
            recurrent: Recurrent::load(gpu, &block.convolution, block.inner(), &constants)?,
            settings,
            state_size: block.state_size,
        })
    }
}

impl GpuMixer for GpuMamba {
    fn mix(&self, work: &mut Work, pass: &MixerPass) -> Result<()> {
        let scan = Launch {
            variant: Kernel::MambaScan
                .of(SCAN_THREADS)
                .with("STATE", self.state_size),
            grid: [
                pass.mixed.width.div_ceil(SCAN_THREADS),
                pass.table.spans.len(),
                1,
            ],
        };
        let norm = Launch {
            variant: Kernel::MambaNorm.of(THREADS),
            grid: [self.settings.groups as usize, pass.table.rows, 1],
        };
        self.recurrent
            .mix(work, pass, pass.projected, self.settings, [scan, norm])
    }
}
