//! The Mamba-2 mixer, between its projections.

use bytemuck::{Pod, Zeroable};

use super::pass::{Constants, GpuMixer, MixerPass};
use crate::{
    error::Result,
    gpu::{
        context::Gpu,
        kernels::{Kernel, THREADS},
        memory::Buffer,
        work::{Scratch, Work, padded},
    },
    model::{Mamba, MixerKind},
};

/// Threads in a workgroup of the scan. It has few threads with much work, so they are spread wide.
const SCAN_THREADS: usize = 32;

/// `Mamba` in `mamba.wgsl`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Settings {
    heads: u32,
    head_size: u32,
    groups: u32,
    channels: u32,
    slot_size: u32,
    stride: u32,
    output_stride: u32,
    step_limit: [f32; 2],
    epsilon: f32,
    biases: u32,
    step_biases: u32,
    decays: u32,
    skips: u32,
    gain: u32,
    spans: u32,
    first_slot: u32,
    slots: u32,
}

pub(super) struct GpuMamba {
    constants: Buffer,
    settings: Settings,
    taps: usize,
    state_size: usize,
}

impl GpuMamba {
    pub(super) fn load(gpu: &Gpu, block: &Mamba) -> Result<Self> {
        let convolution = &block.convolution;
        let channels = convolution.weight.rows();
        let mut constants = Constants(convolution.weight.to_values()?);
        let settings = Settings {
            heads: block.heads as u32,
            head_size: block.head_size as u32,
            groups: block.groups as u32,
            channels: channels as u32,
            slot_size: (block.state_bytes() / size_of::<f32>()) as u32,
            stride: padded(block.input.weight.rows()) as u32,
            output_stride: padded(block.heads * block.head_size) as u32,
            step_limit: block.step_limit.map(|limit| limit.min(f32::MAX)),
            epsilon: block.gated_norm.epsilon,
            biases: constants.push(convolution.bias.as_ref().unwrap_or(&vec![0.0; channels])),
            step_biases: constants.push(&block.step_bias),
            decays: constants.push(&block.decay),
            skips: constants.push(&block.skip),
            gain: constants.push(&block.gated_norm.gain),
            ..Zeroable::zeroed()
        };
        Ok(Self {
            constants: gpu.constant(&constants.0, "weights")?,
            settings,
            taps: block.taps(),
            state_size: block.state_size,
        })
    }
}

impl GpuMixer for GpuMamba {
    fn mix(&self, work: &mut Work, pass: &MixerPass) -> Result<()> {
        let (rows, spans) = (pass.table.rows, pass.table.spans.len());
        let (channels, inner) = (self.settings.channels as usize, pass.mixed.width);
        let convolved = work.scratch(Scratch::Partials, rows * channels * size_of::<f32>())?;
        for (index, states) in pass.states.iter().enumerate() {
            let buffers = [
                &pass.projected.buffer,
                &pass.table.buffer,
                &self.constants,
                &states.buffer,
                &convolved,
                &pass.mixed.buffer,
            ];
            let settings = Settings {
                spans: pass.table.spans_start(),
                first_slot: states.slots.start as u32,
                slots: states.slots.len() as u32,
                ..self.settings
            };
            let mut run = |variant, grid| work.dispatch(variant, &buffers, &settings, grid);

            let convolve = Kernel::MambaConvolve
                .of(THREADS)
                .with("PAST", self.taps - 1);
            run(convolve, [channels.div_ceil(THREADS), spans, 1])?;
            let scan = Kernel::MambaScan
                .of(SCAN_THREADS)
                .with("STATE", self.state_size);
            run(scan, [inner.div_ceil(SCAN_THREADS), spans, 1])?;
            if index + 1 == pass.states.len() {
                run(
                    Kernel::MambaNorm.of(THREADS),
                    [settings.groups as usize, rows, 1],
                )?;
            }
        }
        Ok(())
    }
}
