//! The gated delta rule, between its projections.

use bytemuck::{Pod, Zeroable};

use super::{
    pass::{GpuMixer, MixerPass},
    recurrent::{Launch, Recurrent},
};
use crate::{
    error::Result,
    gpu::{
        kernels::{Kernel, THREADS, Variant},
        runtime::{Gpu, Work, padded},
    },
    model::DeltaRule,
};

/// Columns of a head's state that one workgroup of the scan takes.
const SCAN_THREADS: usize = 32;

/// Values of keys that the scan fetches at once. With as many queries and decays they stay within
/// the 16 KiB of workgroup memory that every adapter has.
const CHUNK_VALUES: usize = 1024;

/// `Settings` in `delta.wgsl`, after its `base`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Settings {
    heads: u32,
    head_size: u32,
    key_heads: u32,
    run: u32,
    gates: u32,
    rates: u32,
    length_epsilon: f32,
    epsilon: f32,
    step_biases: u32,
    decays: u32,
    gain: u32,
}

pub(super) struct GpuDeltaRule {
    recurrent: Recurrent,
    settings: Settings,
    scan: Variant,
}

impl GpuDeltaRule {
    pub(super) fn load(gpu: &Gpu, block: &DeltaRule) -> Result<Self> {
        let mut constants = Recurrent::constants(&block.convolution)?;
        let gates = padded(block.channels());
        let settings = Settings {
            heads: block.heads as u32,
            head_size: block.head_size as u32,
            key_heads: block.key_heads as u32,
            run: block.run as u32,
            gates: gates as u32,
            rates: (gates + padded(block.inner())) as u32,
            length_epsilon: DeltaRule::LENGTH_EPSILON,
            epsilon: block.gated_norm.epsilon,
            step_biases: constants.push(&block.step_bias),
            decays: constants.push(&block.decay),
            gain: constants.push(&block.gated_norm.gain),
        };
        // A thread measures one query or key of the chunk.
        let chunk = (CHUNK_VALUES / block.key_size).min(SCAN_THREADS / 2);
        let scan = Kernel::DeltaScan.of(SCAN_THREADS).with("CHUNK", chunk);
        Ok(Self {
            recurrent: Recurrent::load(gpu, &block.convolution, 0, &constants)?,
            settings,
            scan: scan
                .with("QUADS", block.key_size / 4)
                .flag("PER_CHANNEL", block.decays_per_head() > 1),
        })
    }
}

impl GpuMixer for GpuDeltaRule {
    fn mix(&self, work: &mut Work, pass: &MixerPass) -> Result<()> {
        let (heads, head_size) = (
            self.settings.heads as usize,
            self.settings.head_size as usize,
        );
        let scan = Launch {
            variant: self.scan.clone(),
            grid: [
                head_size.div_ceil(SCAN_THREADS),
                heads,
                pass.table.spans.len(),
            ],
        };
        let norm = Launch {
            variant: Kernel::DeltaNorm.of(THREADS),
            grid: [heads, pass.table.rows, 1],
        };
        self.recurrent.mix(work, pass, self.settings, [scan, norm])
    }
}
