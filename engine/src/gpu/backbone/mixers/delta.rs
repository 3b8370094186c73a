//! The gated delta rule, between its projections.

use bytemuck::{Pod, Zeroable};

use super::{
    copy::{copy_heads, padded_heads},
    pass::{GpuMixer, MixerPass},
    recurrent::{Launch, Recurrent},
};
use crate::{
    error::Result,
    gpu::{
        kernels::{Kernel, THREADS, Variant},
        products::Dense,
        runtime::{Gpu, Scratch, View, Work, padded},
    },
    model::DeltaRule,
};

/// Columns of a head's state that one workgroup of the scan takes, and the most threads for each.
const COLUMNS: usize = 16;
const TEAM: usize = 8;

/// Values of keys that the scan fetches at once. With as many queries and decays they stay within
/// the 16 KiB of workgroup memory that every adapter has. One with cooperative matrices has more.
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
    strengths: u32,
    steps: u32,
    floor: f32,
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
    /// Rows whose operands the scan fetches at once.
    chunk: usize,
    norm: Variant,
    low_rank: Option<LowRank>,
}

struct LowRank {
    both: Dense,
    /// Where their input starts among the projections. `b` follows it.
    first: usize,
}

impl LowRank {
    /// For each row the gate, `a` and `b`, each padded.
    fn expand(&self, work: &mut Work, projected: &View, heads: usize) -> Result<View> {
        let (rows, rank, width) = (projected.count(), self.both.input_width, self.both.width);
        let input = work.rows(Scratch::LatentHeads, rows, 2 * padded(rank))?;
        let from = projected.heads_from(self.first, rank);
        copy_heads(work, 2, rank, from, input.heads(padded(rank)))?;
        let all = work.rows(Scratch::Heads, rows, width + heads)?;
        self.both.apply_to_heads(work, &input, &all)?;
        let from = projected.heads_from(self.first + padded(2 * rank), heads);
        copy_heads(work, 1, heads, from, all.heads_from(width, heads))?;
        Ok(all)
    }
}

impl GpuDeltaRule {
    pub(super) fn load(gpu: &Gpu, block: &DeltaRule) -> Result<Self> {
        let mut constants = Recurrent::constants(&block.convolution)?;
        let (first, inner) = (padded(block.channels()), padded(block.inner()));
        let [gates, strengths, steps] = match block.low_rank {
            Some(_) => [0, 2 * inner, inner],
            None => [first, first + inner, first + inner + block.heads],
        };
        let low_rank = block.low_rank.as_ref().map(|both| {
            Dense::load_heads(gpu, &padded_heads(both, 2), 2).map(|both| LowRank { both, first })
        });
        let settings = Settings {
            heads: block.heads as u32,
            head_size: block.head_size as u32,
            key_heads: block.key_heads as u32,
            run: block.run as u32,
            gates: gates as u32,
            strengths: strengths as u32,
            steps: steps as u32,
            floor: block.decay_floor.unwrap_or(0.0),
            length_epsilon: DeltaRule::LENGTH_EPSILON,
            epsilon: block.gated_norm.epsilon,
            step_biases: constants.push(&block.step_bias),
            decays: constants.push(&block.decay),
            gain: constants.push(&block.gated_norm.gain),
        };
        let quads = block.key_size / 4;
        let subgroup = gpu.abilities.least_subgroup.unwrap_or(1);
        let team = TEAM.min(subgroup as usize).min(1 << quads.trailing_zeros());
        let scan =
            (Kernel::DeltaScan.of(COLUMNS * team).with("TEAM", team)).with("OWN", quads / team);
        // A team measures one row of the chunk.
        let is_roomy = gpu.abilities.cooperative_subgroup.is_some();
        let chunk = ((CHUNK_VALUES << usize::from(is_roomy)) / block.key_size).min(COLUMNS);
        Ok(Self {
            recurrent: Recurrent::load(gpu, &block.convolution, 0, &constants)?,
            settings,
            chunk,
            scan: scan
                .with("QUADS", quads)
                .flag("PER_CHANNEL", block.decays_per_head() > 1)
                .flag("FLOORED", block.decay_floor.is_some()),
            norm: (Kernel::DeltaNorm.of(THREADS)).flag("SIGMOID", block.sigmoid_gate),
            low_rank: low_rank.transpose()?,
        })
    }
}

impl GpuMixer for GpuDeltaRule {
    fn mix(&self, work: &mut Work, pass: &MixerPass) -> Result<()> {
        let heads = self.settings.heads as usize;
        let head_size = self.settings.head_size as usize;
        let is_decoding = pass.table.rows == pass.table.spans.len();
        let scan = Launch {
            variant: self
                .scan
                .clone()
                .with("CHUNK", if is_decoding { 1 } else { self.chunk }),
            grid: [head_size.div_ceil(COLUMNS), heads, pass.table.spans.len()],
        };
        let norm = Launch {
            variant: self.norm.clone(),
            grid: [heads, pass.table.rows, 1],
        };
        let rates = match &self.low_rank {
            Some(low_rank) => low_rank.expand(work, pass.projected, heads)?,
            None => pass.projected.clone(),
        };
        self.recurrent
            .mix(work, pass, &rates, self.settings, [scan, norm])
    }
}
