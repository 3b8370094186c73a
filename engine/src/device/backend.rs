//! What a kind of device implements. The unit of work is a whole block, so that each device is
//! free to fuse within it; the order of blocks is the decoder's alone.
//!
//! Shapes, routes and batches are checked before they reach these traits.

use std::sync::Arc;

use super::{
    accelerator::{Accelerator, AcceleratorActivations},
    clock::ModelledClock,
    resident::{ResidentHead, ResidentShard},
};
use crate::{
    error::Result,
    grouped::{GroupedOperationRequirement, LayerShard, Routes, Rows},
    model::{Backbone, Batch, CacheSize, Extras},
    weights::{Format, Matrix},
};

/// A device. Loading may go on in one thread while another computes, and must not stall it.
pub(crate) trait Backend: Send + Sync {
    fn name(&self) -> String;

    fn operations(&self) -> &[GroupedOperationRequirement] {
        GroupedOperationRequirement::ALL
    }

    /// The kinds of mixer that it has kernels for.
    fn mixers(&self) -> &[&'static str];

    /// The formats of weights that it has kernels for.
    fn formats(&self) -> &[Format] {
        Format::ALL
    }

    /// Grows several times a second, at least, during any computation.
    fn progress(&self) -> u64;

    fn load_shard(&self, shard: &LayerShard) -> Result<Box<dyn ResidentShard>>;

    fn load_head(&self, head: &Matrix) -> Result<Box<dyn ResidentHead>>;

    /// A backbone with no layers yet.
    fn new_backbone(&self) -> Box<dyn ResidentBackbone>;

    /// How many of the host's threads compute for it.
    fn threads(&self) -> usize {
        1
    }

    /// `None` for the CPU.
    fn accelerator(&self) -> Option<&dyn Accelerator> {
        None
    }

    /// `None` for a device that really computes.
    fn modelled(&self) -> Option<&ModelledClock> {
        None
    }

    /// Tells this device and its driver from others, for whoever keeps its measured costs.
    fn identity(&self) -> String {
        self.name()
    }
}

/// Consecutive layers' [`Backbone`]s on a device, with their KV cache and recurrent states.
pub(crate) trait ResidentBackbone: Send + Sync {
    /// Loads the next layer, and keeps no hold on its matrices. A failure changes nothing.
    fn push(&mut self, layer: &Backbone) -> Result<()>;

    /// Takes the memory for a cache of this size at once, where growing would need more.
    fn reserve(&self, _size: CacheSize) -> Result<()> {
        Ok(())
    }

    /// Starts a step whose residual is `input`: all its streams side by side. Pages and states that
    /// `batch` names for the first time are allocated as they are needed.
    ///
    /// Several steps may be open at once. If they share a sequence, the earlier positions pass
    /// each block first.
    fn begin(self: Arc<Self>, batch: &Batch, input: Rows) -> Result<Box<dyn Activations>>;
}

/// One step's residual stream on its backbone's device.
///
/// `mixer` counts the backbone's [`Backbone::held_mixers`], and `block` its [`Backbone::routings`].
pub(crate) trait Activations: Send {
    /// Takes what the step's rows brought beside the residual, before any block runs.
    fn receive(&mut self, extras: Extras) -> Result<()>;

    /// The latest selection, as [`Extras::selected`] has it. Some row has had to choose.
    fn selected(&mut self) -> Result<Vec<u32>>;

    /// Makes the next block's input from the streams, by one of the [`Backbone::connections`].
    /// Until `write_streams`, all that would be added to the residual gathers beside it.
    fn read_streams(&mut self, connection: usize) -> Result<()>;

    /// Spreads what has gathered over the streams.
    fn write_streams(&mut self) -> Result<()>;

    /// Runs a mixer, and adds any scaled output to the residual.
    fn mix(&mut self, mixer: usize) -> Result<()>;

    /// Runs a mixer, and returns its output. The residual stays as it is.
    fn mixer_output(&mut self, mixer: usize) -> Result<Rows>;

    /// Drops all rows but `rows`, which are ascending and not empty. No mixer runs after this.
    fn keep(&mut self, rows: &[usize]) -> Result<()>;

    /// A feed-forward block's normalised input and its routes.
    fn route(&mut self, block: usize) -> Result<(Rows, Routes)>;

    /// A feed-forward block's routes alone.
    fn routes(&mut self, block: usize) -> Result<Routes> {
        Ok(self.route(block)?.1)
    }

    /// Adds a block's output, scaled, to the residual.
    fn add(&mut self, output: &Rows) -> Result<()>;

    /// Lets all that would be added to the residual gather beside it, until `normalize_output`.
    fn divert(&mut self) -> Result<()>;

    /// Passes what has gathered through one of the backbone's [`Backbone::output_norms`].
    fn normalize_output(&mut self, norm: usize) -> Result<()>;

    /// The residual after the final norm, or as it is if the backbone does not end the model.
    fn finish(&mut self) -> Result<Rows>;

    /// `None` on the CPU.
    fn accelerator(&mut self) -> Option<&mut dyn AcceleratorActivations> {
        None
    }
}
