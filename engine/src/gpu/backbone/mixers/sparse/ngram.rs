//! An n-gram embedding, after its projections.

use super::{
    super::pass::{GpuMixer, MixerPass},
    step::{Launcher, Ring},
};
use crate::{
    error::Result,
    gpu::{
        kernels::{Kernel, THREADS, Variant},
        runtime::{Buffer, Gpu, Scratch, Work, padded},
    },
    model::NgramEmbedding,
};

pub(in crate::gpu::backbone::mixers) struct GpuNgramEmbedding {
    constants: Buffer,
    gate: Variant,
    convolve: Variant,
    ring: Ring,
    streams: usize,
}

impl GpuNgramEmbedding {
    pub(in crate::gpu::backbone::mixers) fn load(
        gpu: &Gpu,
        block: &NgramEmbedding,
    ) -> Result<Self> {
        let [key, stream, convolution] =
            [&block.key_norm, &block.stream_norm, &block.convolution_norm];
        let constants = [&key.gain[..], &stream.gain, &convolution.gain, &block.taps].concat();
        Ok(Self {
            constants: gpu.constant(&constants, "weights")?,
            gate: (Kernel::NgramGate.of(THREADS).with("STREAMS", block.streams))
                .with("HIDDEN", block.value.weight.rows())
                .float("KEY_EPSILON_BITS", key.epsilon)
                .float("STREAM_EPSILON_BITS", stream.epsilon)
                .float("EPSILON_BITS", convolution.epsilon)
                .float("LEAST_BITS", NgramEmbedding::LEAST_AGREEMENT),
            convolve: (Kernel::NgramConvolve
                .of(THREADS)
                .with("WIDTH", block.width()))
            .with("TAPS", block.tap_count())
            .with("DILATION", block.dilation),
            ring: Ring {
                first: 0,
                length: block.past(),
                width: padded(block.width()),
            },
            streams: block.streams,
        })
    }
}

impl GpuMixer for GpuNgramEmbedding {
    fn mix(&self, work: &mut Work, pass: &MixerPass) -> Result<()> {
        let (launcher, rows) = (Launcher::new(work, pass, &self.constants)?, pass.table.rows);
        let streams = pass.streams.expect("a checked layer has them");
        let inputs = work.rows(Scratch::Heads, rows, streams.width)?;
        let buffers = [&streams.buffer, &inputs.buffer];
        launcher.run(
            work,
            &self.gate,
            pass.projected,
            &buffers,
            [self.streams, rows],
        )?;
        let grid = [streams.width.div_ceil(THREADS), rows];
        launcher.run(work, &self.convolve, &inputs, &[&streams.buffer], grid)?;
        launcher.remember(work, self.ring, &inputs)
    }
}
