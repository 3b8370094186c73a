//! A device as programs hold it.

use std::{fmt, sync::Arc, time::Duration};

use super::{
    backend::Backend,
    resident::{ResidentHead, ResidentShard},
};
use crate::{
    cost::Cost,
    error::{Result, expect_size},
    grouped::{GroupedOperationRequirement, LayerShard, Partial, Routes, Rows},
    weights::{Format, Matrix},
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

    /// The kinds of mixer that it has kernels for, by the names of [`Model::mixers`](crate::Model::mixers).
    #[doc(hidden)]
    pub fn mixers(&self) -> Vec<&'static str> {
        self.0.mixers().to_vec()
    }

    /// The formats of weights that it has kernels for.
    #[doc(hidden)]
    pub fn formats(&self) -> Vec<Format> {
        self.0.formats().to_vec()
    }

    /// A number that keeps growing while the device works, so that busy can be told from hung.
    #[doc(hidden)]
    pub fn progress(&self) -> u64 {
        self.0.progress()
    }

    /// Its cost, if it is [modelled](Device::modelled).
    #[doc(hidden)]
    pub fn modelled_cost(&self) -> Option<Cost> {
        self.0.modelled().map(|clock| clock.cost)
    }

    /// What its work since the last call would have taken, if it is modelled, and otherwise zero.
    #[doc(hidden)]
    pub fn take_modelled_time(&self) -> Duration {
        self.0
            .modelled()
            .map_or(Duration::ZERO, |clock| clock.take())
    }

    /// Reads a shard's weights and makes them resident.
    #[doc(hidden)]
    pub fn load_shard(&self, shard: &LayerShard) -> Result<DeviceShard> {
        Ok(DeviceShard {
            hidden: shard.hidden(),
            layer_experts: shard.layer_experts(),
            resident: self.0.load_shard(shard)?,
        })
    }

    /// Reads some rows of an output head and makes them resident.
    #[doc(hidden)]
    pub fn load_head(&self, head: &Matrix) -> Result<DeviceHead> {
        if head.rows() == 0 || head.columns() == 0 {
            return Err(crate::Error::Input("an output head cannot be empty".into()));
        }
        Ok(DeviceHead {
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
pub struct DeviceShard {
    hidden: usize,
    layer_experts: usize,
    resident: Box<dyn ResidentShard>,
}

impl DeviceShard {
    /// What the shard's pieces contribute to each row.
    pub fn partial(&self, rows: &Rows, routes: &Routes) -> Result<Partial> {
        routes.check_with(rows, self.hidden, self.layer_experts)?;
        if rows.count() == 0 {
            return Ok(Partial(rows.clone()));
        }
        self.resident.partial(rows, routes).map(Partial)
    }
}

/// Some rows of an output head on a device.
pub struct DeviceHead {
    hidden: usize,
    pub(crate) resident: Box<dyn ResidentHead>,
}

impl DeviceHead {
    /// Each row's logits for the tokens that this part of the head covers.
    pub fn logits(&self, rows: &Rows) -> Result<Rows> {
        expect_size("the width of the rows", rows.width(), self.hidden)?;
        self.resident.logits(rows)
    }
}
