//! What the recurrent mixers share: a convolution, then a scan through each span, then a norm.

use bytemuck::{Pod, Zeroable};

use super::pass::{Constants, MixerPass};
use crate::{
    error::Result,
    gpu::{
        kernels::{Kernel, THREADS, Variant},
        runtime::{Buffer, Gpu, Scratch, View, Work},
    },
    weights::Linear,
};

/// Rows that one thread convolves.
const CONVOLVED_ROWS: usize = 32;

/// `Recurrent` in `recurrent.wgsl`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct BaseSettings {
    channels: u32,
    first_channel: u32,
    stride: u32,
    output_stride: u32,
    spans: u32,
    slot_size: u32,
    first_slot: u32,
    slots: u32,
}

/// `Settings` in a kind's shaders. Its own are words, so there is no padding to pack away.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
struct Settings<T> {
    base: BaseSettings,
    own: T,
}

/// One of a kind's own kernels.
pub(super) struct Launch {
    pub variant: Variant,
    pub grid: [usize; 3],
}

pub(super) struct Recurrent {
    constants: Buffer,
    taps: usize,
    channels: usize,
    /// Where the convolution's input starts among the projections.
    first_channel: usize,
}

impl Recurrent {
    /// The taps and biases of `convolution`, which a kind's own constants follow.
    pub(super) fn constants(convolution: &Linear) -> Result<Constants> {
        let mut constants = Constants(convolution.weight.to_values()?);
        let zeros = vec![0.0; convolution.weight.rows()];
        constants.push(convolution.bias.as_ref().unwrap_or(&zeros));
        Ok(constants)
    }

    pub(super) fn load(
        gpu: &Gpu,
        convolution: &Linear,
        first_channel: usize,
        constants: &Constants,
    ) -> Result<Self> {
        Ok(Self {
            constants: gpu.constant(&constants.0, "weights")?,
            taps: convolution.weight.columns(),
            channels: convolution.weight.rows(),
            first_channel,
        })
    }

    /// Convolves and scans once for each buffer of states, and then normalises. The kind's own
    /// kernels take `rates` as their projections.
    pub(super) fn mix<T: Pod>(
        &self,
        work: &mut Work,
        pass: &MixerPass,
        rates: &View,
        own: T,
        [scan, norm]: [Launch; 2],
    ) -> Result<()> {
        let bytes = pass.table.rows * self.channels * size_of::<f32>();
        let convolved = work.scratch(Scratch::Partials, bytes)?;
        for (index, states) in pass.states.iter().enumerate() {
            let mut buffers = [
                &pass.projected.buffer,
                &pass.table.buffer,
                &self.constants,
                &states.buffer,
                &convolved,
                &pass.mixed.buffer,
            ];
            let base = BaseSettings {
                channels: self.channels as u32,
                first_channel: self.first_channel as u32,
                stride: pass.projected.stride(),
                output_stride: pass.mixed.stride(),
                spans: pass.table.spans_start(),
                slot_size: (states.slot_bytes / size_of::<f32>()) as u32,
                first_slot: states.slots.start as u32,
                slots: states.slots.len() as u32,
            };
            let rows = CONVOLVED_ROWS.max(self.taps);
            let convolve = Kernel::Convolve
                .of(THREADS)
                .with("PAST", self.taps - 1)
                .with("ROWS", rows);
            let spans = &pass.table.spans;
            let longest = spans.iter().map(|span| span.len()).max().unwrap_or(1);
            let grid = [
                self.channels.div_ceil(THREADS),
                spans.len(),
                longest.div_ceil(rows),
            ];
            work.dispatch(convolve, &buffers, &base, grid)?;
            buffers[0] = &rates.buffer;
            let base = BaseSettings {
                stride: rates.stride(),
                ..base
            };
            let settings = Settings { base, own };
            work.dispatch(scan.variant.clone(), &buffers, &settings, scan.grid)?;
            if index + 1 == pass.states.len() {
                work.dispatch(norm.variant.clone(), &buffers, &settings, norm.grid)?;
            }
        }
        Ok(())
    }
}
