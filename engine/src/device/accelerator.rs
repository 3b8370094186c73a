//! What a GPU adds to a [`Backend`](super::Backend), so that it can split a layer with the CPU.
#![cfg_attr(
    not(feature = "gpu"),
    allow(dead_code, reason = "only a GPU reads these")
)]

use std::time::Duration;

use super::ResidentShard;
use crate::{
    error::Result,
    grouped::{Activation, Routes, Rows},
    weights::Shape,
};

pub(crate) trait Accelerator {
    /// Bytes that it may use in all, or `u64::MAX` if nobody knows.
    fn budget(&self) -> u64;

    /// Bytes of the budget that are not in use.
    fn room(&self) -> u64;

    /// Whether it runs on the CPU.
    fn is_software(&self) -> bool;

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

/// What a GPU computes of a parcel.
#[derive(Clone, Copy)]
pub(crate) struct Share<'a> {
    /// Loaded on this very GPU.
    pub resident: Option<&'a dyn ResidentShard>,
    pub streamed: Option<&'a dyn InRam>,
}

/// A parcel as the CPU holds it.
pub(crate) trait InRam {
    fn activation(&self) -> Activation;

    /// For each expert of the layer, those of its gate, up and down matrices that are here.
    fn matrices(&self) -> Vec<[Option<Strips<'_>>; 3]>;

    /// Runs `chores` on the CPU's threads, which have nothing else to do while weights stream.
    fn share_out(&self, chores: Vec<Chore>);
}

pub(crate) type Chore<'a> = Box<dyn FnOnce() + Send + 'a>;

/// A matrix in the CPU's layout: tiles of 32 rows by one block, or by 32 floats, row-major.
#[derive(Clone, Copy)]
pub(crate) struct Strips<'a> {
    pub shape: Shape,
    pub bytes: &'a [u8],
    /// Empty if there is none.
    pub bias: &'a [f32],
    pub packer: Packer,
}

/// Writes up to 32 rows of the given length in bytes into a strip of zeros. It only moves bits.
pub(crate) type Packer = fn(&[u8], usize, &mut [u8]);
