//! What a kind of device implements. The unit of work is a whole block, so that each device is
//! free to fuse within it; the order of blocks is the decoder's alone.
//!
//! Shapes, routes and batches are checked before they reach these traits.

use std::{any::Any, sync::Arc, time::Duration};

use super::{Accelerator, InRam, Share};
use crate::{
    decoder::Batch,
    error::Result,
    grouped::{GroupedOperationRequirement, LayerShard, Routes, Rows},
    model::Model,
    weights::Matrix,
};

/// A device. Loading may go on in one thread while another computes, and must not stall it.
pub(crate) trait Backend: Send + Sync {
    fn name(&self) -> String;

    fn operations(&self) -> &[GroupedOperationRequirement] {
        GroupedOperationRequirement::ALL
    }

    /// Grows several times a second, at least, during any computation.
    fn progress(&self) -> u64;

    fn load_shard(&self, parcel: &LayerShard) -> Result<Box<dyn ResidentShard>>;

    fn load_head(&self, head: &Matrix) -> Result<Box<dyn ResidentHead>>;

    /// Loads all of `model` but its experts, head and embedding.
    fn load_trunk(&self, model: &Arc<Model>) -> Result<Arc<dyn Trunk>>;

    /// Of the host, that compute for it.
    fn threads(&self) -> usize {
        1
    }

    /// `None` for the CPU.
    fn accelerator(&self) -> Option<&dyn Accelerator> {
        None
    }

    /// Tells this device and its driver from others, for whoever keeps its measured costs.
    fn identity(&self) -> String {
        self.name()
    }
}

pub(crate) trait ResidentShard: Any + Send + Sync {
    /// The reducible sum for one or more rows.
    fn partial(&self, rows: &Rows, routes: &Routes) -> Result<Rows>;

    /// Its weights, if they lie where a GPU can fetch them.
    fn in_ram(&self) -> Option<&dyn InRam> {
        None
    }
}

pub(crate) trait ResidentHead: Any + Send + Sync {
    fn logits(&self, rows: &Rows) -> Result<Rows>;
}

/// The weights that stay with the decoder, with the KV cache and the recurrent states.
pub(crate) trait Trunk: Send + Sync {
    /// Starts a step whose residual stream is `embedded`. Pages and states that `batch` names for
    /// the first time are allocated now.
    ///
    /// Several steps may be open at once. If they share a sequence, the earlier positions pass
    /// each block first.
    fn begin(self: Arc<Self>, batch: &Batch, embedded: Rows) -> Result<Box<dyn Activations>>;

    /// Takes the memory for this many pages and states at once, where growing would need more.
    fn reserve(&self, _pages: usize, _states: usize) -> Result<()> {
        Ok(())
    }
}

/// One step's residual stream on the trunk's device. `block` indexes the model's blocks.
pub(crate) trait Activations: Send {
    /// Runs an attention or Mamba block and adds its scaled output to the residual.
    fn mix(&mut self, block: usize) -> Result<()>;

    /// Drops all rows but `rows`, which are ascending and not empty. No `mix` follows.
    fn keep(&mut self, rows: &[usize]) -> Result<()>;

    /// A feed-forward block's normalised input and its routes.
    fn route(&mut self, block: usize) -> Result<(Rows, Routes)>;

    /// A feed-forward block's routes alone.
    fn routes(&mut self, block: usize) -> Result<Routes> {
        Ok(self.route(block)?.1)
    }

    /// Adds what `share` gives for `routes`, and the block's post-reduce term, without waiting.
    /// Says how long streamed weights took to send. Only a GPU's trunk is asked.
    fn add_share(&mut self, _block: usize, _share: Share, _routes: &Routes) -> Result<Duration> {
        unreachable!("only a GPU takes a share")
    }

    /// Adds a feed-forward block's output, scaled, to the residual.
    fn add(&mut self, output: &Rows) -> Result<()>;

    /// Runs a feed-forward block, post-reduce term included, from a parcel that holds the whole
    /// layer, without visiting the host. Does nothing and says `false` if it has no such shortcut.
    fn feed_forward(&mut self, _block: usize, _whole: &dyn ResidentShard) -> Result<bool> {
        Ok(false)
    }

    /// The residual after the final norm.
    fn final_rows(&mut self) -> Result<Rows>;

    /// The logits from a whole head, which need not be on this device.
    fn logits(&mut self, head: &dyn ResidentHead) -> Result<Rows> {
        head.logits(&self.final_rows()?)
    }
}
