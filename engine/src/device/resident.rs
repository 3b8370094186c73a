//! Experts and output heads, as a device holds them.
#![cfg_attr(
    not(feature = "gpu"),
    allow(dead_code, reason = "only a GPU reads the CPU's weights")
)]

use std::any::Any;

use crate::{
    error::Result,
    grouped::{Activation, Routes, Rows},
    weights::Shape,
};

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

/// A shard as the CPU holds it.
pub(crate) trait InRam {
    fn activation(&self) -> Activation;

    /// For each expert of the layer, those of its gate, up and down matrices that are here.
    fn matrices(&self) -> Vec<[Option<Strips<'_>>; 3]>;

    /// Runs `tasks` on the CPU's threads, which have nothing else to do while weights stream.
    fn share_out(&self, tasks: Vec<CopyTask>);
}

pub(crate) type CopyTask<'a> = Box<dyn FnOnce() + Send + 'a>;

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
