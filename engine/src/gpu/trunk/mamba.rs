//! A Mamba-2 block and its recurrent states.

use bytemuck::{Pod, Zeroable};

use super::{Constants, Growing, mixed_rows, step::Table};
use crate::{
    error::Result,
    gpu::{
        context::Gpu,
        kernels::{Kernel, THREADS},
        memory::Buffer,
        products::{Dense, Gain, Output},
        work::{Scratch, Work, padded},
    },
    model::Mamba,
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
}

pub(super) struct GpuMamba {
    norm: Gain,
    input: Dense,
    output: Dense,
    constants: Buffer,
    settings: Settings,
    taps: usize,
    state_size: usize,
    pub states: Growing,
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
            slot_size: block.state_values() as u32,
            stride: padded(block.input.weight.rows()) as u32,
            output_stride: padded(block.heads * block.head_size) as u32,
            step_limit: block.step_limit.map(|limit| limit.min(f32::MAX)),
            epsilon: block.gated_norm.epsilon,
            biases: constants.push(convolution.bias.as_ref().unwrap_or(&vec![0.0; channels])),
            step_biases: constants.push(&block.step_bias),
            decays: constants.push(&block.decay),
            skips: constants.push(&block.skip),
            gain: constants.push(&block.gated_norm.gain),
            spans: 0,
        };
        Ok(Self {
            norm: Gain::load(gpu, &block.norm)?,
            input: Dense::load(gpu, &[&block.input])?,
            output: Dense::load(gpu, &[&block.output])?,
            constants: gpu.constant(&constants.0, "weights")?,
            settings,
            taps: convolution.weight.columns(),
            state_size: block.state_size,
            states: Growing::new(
                gpu,
                block.state_values() * size_of::<f32>(),
                "a layer's states",
            )?,
        })
    }

    pub(super) fn mix(&self, work: &mut Work, table: &Table, residual: Output) -> Result<()> {
        let (rows, spans) = (table.rows, table.spans.len());
        let (channels, inner) = (self.settings.channels as usize, self.output.input_width);
        let projected = work.rows(Scratch::Projected, rows, self.input.width)?;
        self.input.apply(
            work,
            residual.view.normed(&self.norm),
            projected.overwritten(),
        )?;
        let convolved = work.scratch(Scratch::Partials, rows * channels * size_of::<f32>())?;
        let mixed = mixed_rows(work, rows, inner)?;
        let states = self.states.buffer();
        let buffers = [
            &projected.buffer,
            &table.buffer,
            &self.constants,
            &states,
            &convolved,
            &mixed.buffer,
        ];
        let settings = Settings {
            spans: table.spans_start(),
            ..self.settings
        };

        let convolve = Kernel::MambaConvolve
            .of(THREADS)
            .with("PAST", self.taps - 1);
        work.dispatch(
            convolve,
            &buffers,
            &settings,
            [channels.div_ceil(THREADS), spans, 1],
        )?;
        let scan = Kernel::MambaScan
            .of(SCAN_THREADS)
            .with("STATE", self.state_size);
        work.dispatch(
            scan,
            &buffers,
            &settings,
            [inner.div_ceil(SCAN_THREADS), spans, 1],
        )?;
        let grid = [settings.groups as usize, rows, 1];
        work.dispatch(Kernel::MambaNorm.of(THREADS), &buffers, &settings, grid)?;
        self.output.apply(work, mixed.plain(), residual)
    }
}
