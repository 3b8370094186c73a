//! The seam between what is computed and what computes it.

mod accelerator;
mod backend;

use std::{fmt, sync::Arc};

pub(crate) use accelerator::{Accelerator, Chore, InRam, Packer, Share, Strips};
pub(crate) use backend::{Activations, Backend, ResidentHead, ResidentShard, Trunk};

use crate::{
    error::{Result, expect_size},
    grouped::{GroupedOperationRequirement, LayerShard, Partial, Routes, Rows},
    weights::Matrix,
};

/// A CPU's threads or one GPU. Clones share the device.
#[derive(Clone)]
pub struct Device(pub(crate) Arc<dyn Backend>);

impl Device {
    /// What a person would call it.
    pub fn name(&self) -> String {
        self.0.name()
    }

    /// The grouped operations that it can compute.
    pub fn operations(&self) -> &[GroupedOperationRequirement] {
        self.0.operations()
    }

    /// A number that keeps growing while the device works, so that busy can be told from hung.
    #[doc(hidden)]
    pub fn progress(&self) -> u64 {
        self.0.progress()
    }

    /// Reads a parcel's weights and makes them resident.
    #[doc(hidden)]
    pub fn load_shard(&self, parcel: &LayerShard) -> Result<LoadedShard> {
        Ok(LoadedShard::new(parcel, self.0.load_shard(parcel)?))
    }

    /// Reads some rows of an output head and makes them resident.
    #[doc(hidden)]
    pub fn load_head(&self, head: &Matrix) -> Result<LoadedHead> {
        if head.rows() == 0 || head.columns() == 0 {
            return Err(crate::Error::Input("an output head cannot be empty".into()));
        }
        Ok(LoadedHead {
            hidden: head.columns(),
            resident: self.0.load_head(head)?,
        })
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name())
    }
}

/// A [`LayerShard`] on a device.
pub struct LoadedShard {
    hidden: usize,
    layer_experts: usize,
    pub(crate) resident: Box<dyn ResidentShard>,
}

impl LoadedShard {
    pub(crate) fn new(parcel: &LayerShard, resident: Box<dyn ResidentShard>) -> Self {
        Self {
            hidden: parcel.hidden(),
            layer_experts: parcel.layer_experts(),
            resident,
        }
    }

    /// What the parcel's pieces contribute to each row.
    pub fn partial(&self, rows: &Rows, routes: &Routes) -> Result<Partial> {
        routes.check_with(rows, self.hidden, self.layer_experts)?;
        if rows.count() == 0 {
            return Ok(Partial(rows.clone()));
        }
        self.resident.partial(rows, routes).map(Partial)
    }
}

/// Some rows of an output head on a device.
pub struct LoadedHead {
    pub(crate) hidden: usize,
    pub(crate) resident: Box<dyn ResidentHead>,
}

impl LoadedHead {
    /// Each row's logits for the tokens that this part of the head covers.
    pub fn logits(&self, rows: &Rows) -> Result<Rows> {
        expect_size("the width of the rows", rows.width(), self.hidden)?;
        self.resident.logits(rows)
    }
}
