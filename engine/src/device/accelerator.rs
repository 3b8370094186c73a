//! What a GPU adds to a [`Backend`](super::Backend), so that it can split a layer with the CPU.
#![cfg_attr(
    not(feature = "gpu"),
    allow(dead_code, reason = "only a GPU reads these")
)]

use std::time::Duration;

use super::resident::{InRam, ResidentHead, ResidentShard};
use crate::{
    error::Result,
    grouped::{Routes, Rows},
};

pub(crate) trait Accelerator {
    /// Bytes that it may use in all, or `u64::MAX` if nobody knows.
    fn budget(&self) -> u64;

    /// Bytes of the budget that are not in use.
    fn room(&self) -> u64;

    /// Whether it runs on the CPU.
    fn is_software(&self) -> bool;

    /// Whether its memory is part of the host's RAM.
    fn shares_ram(&self) -> bool;

    /// Whether its memory and buffers are large enough for these weights to stream through.
    fn can_stream(&self, weights: &dyn InRam) -> bool;

    /// The reducible sum of `share`, and how long its streamed weights took to send. `meanwhile`
    /// is called once, while the GPU works.
    fn partial(
        &self,
        share: Share,
        operands: (&Rows, &Routes),
        meanwhile: &mut dyn FnMut(),
    ) -> Result<(Rows, Duration)>;

    /// The sum of two sets of rows in RAM, which have the same shape.
    fn add(&self, terms: [&Rows; 2]) -> Result<Rows>;

    /// Waits for all work so far.
    fn wait(&self) -> Result<()>;

    /// Frees the temporaries, which grow again when they are needed.
    fn tidy(&self) -> Result<()>;
}

/// What a GPU computes of a shard.
#[derive(Clone, Copy)]
pub(crate) struct Share<'a> {
    /// Loaded on this very GPU.
    pub resident: Option<&'a dyn ResidentShard>,
    pub streamed: Option<&'a dyn InRam>,
}

/// What a step can do on a GPU without its rows visiting the host. The weights that these methods
/// are given were loaded on that very GPU.
pub(crate) trait AcceleratorActivations {
    /// Runs a feed-forward block, post-reduce term included, from a shard of all its experts.
    fn feed_forward(&mut self, block: usize, whole: &dyn ResidentShard) -> Result<()>;

    /// Fetches a feed-forward block's input and routes. Without waiting for the host to see them,
    /// adds what `share` gives for those routes, and the block's post-reduce term.
    fn route_and_add(&mut self, block: usize, share: &dyn ResidentShard) -> Result<(Rows, Routes)>;

    /// Adds what `share` gives for `routes`, and the block's post-reduce term, without waiting.
    /// Says how long streamed weights took to send.
    fn add_share(&mut self, block: usize, share: Share, routes: &Routes) -> Result<Duration>;

    /// The logits from a whole head.
    fn logits(&mut self, head: &dyn ResidentHead) -> Result<Rows>;
}
