//! What a kind of mixer implements on the GPU.

use std::f64::consts::TAU;

use crate::{
    error::Result,
    gpu::{
        backbone::{pool::Segment, table::BatchTable},
        runtime::{Buffer, View, Work},
    },
};

/// One mixer between its projections and its output matrix.
pub(super) trait GpuMixer: Send + Sync {
    /// Records the kernels that fill `pass.mixed`.
    fn mix(&self, work: &mut Work, pass: &MixerPass) -> Result<()>;
}

/// One step's way through a mixer.
pub(super) struct MixerPass<'a> {
    pub table: &'a BatchTable,
    /// The outputs of the mixer's projections, side by side and each padded.
    pub projected: &'a View,
    /// The output matrix's input. Its padding is already zero.
    pub mixed: &'a View,
    /// The residual, if it has several streams.
    pub streams: Option<&'a View>,
    /// The last indexer's selection: a list for each row. Without an indexer it is never read.
    pub selected: &'a Buffer,
    /// The buffers that hold the step's pages and its states. There is rarely more than one.
    pub pages: &'a [Segment],
    pub states: &'a [Segment],
}

/// Floats of a mixer that its kernels find by their place in one buffer.
#[derive(Default)]
pub(super) struct Constants(pub Vec<f32>);

impl Constants {
    /// Appends `values`, and returns their place.
    pub(super) fn push(&mut self, values: &[f32]) -> u32 {
        self.0.extend_from_slice(values);
        (self.0.len() - values.len()) as u32
    }

    /// The same for rope's `frequencies`, as whole numbers of 2^-32 turns.
    pub(super) fn push_turns(&mut self, frequencies: &[f32]) -> u32 {
        let in_turns = |&frequency: &f32| {
            f32::from_bits((f64::from(frequency) / TAU * 2f64.powi(32)).round() as i64 as u32)
        };
        self.push(&Vec::from_iter(frequencies.iter().map(in_turns)))
    }
}
