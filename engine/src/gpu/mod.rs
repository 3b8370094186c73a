//! Any vendor's GPU, through wgpu. `docs/gpu.md` explains the design.
//!
//! From the bottom up: `driver` finds and opens a card, `kernels` compiles the shaders, `runtime`
//! has memory and commands, `products` multiplies by weights, and `backbone` runs a decoder's layers.

mod backbone;
mod driver;
mod kernels;
mod products;
mod runtime;
#[cfg(test)]
mod tests;

use std::{ops::Range, sync::Arc, time::Duration};

use driver::Connection;
pub use driver::{Adapter, GpuOptions, adapters, default_adapter};
use runtime::{Gpu, View, Work};
#[cfg(test)]
pub(crate) use tests::test_devices;

use crate::{
    device::{
        Accelerator, Backend, Device, InRam, ResidentBackbone, ResidentHead, ResidentShard, Share,
    },
    error::Result,
    grouped::{LayerShard, Routes, Rows},
    limits::MAX_STEP_ROWS,
    weights::Matrix,
};

impl Device {
    /// Opens a GPU. One adapter may be opened several times, each with a bound of its own.
    pub fn gpu(options: GpuOptions) -> Result<Self> {
        let gpu = Gpu::open(&options, Connection::shared)?;
        Ok(Self(Arc::new(gpu)))
    }
}

impl Backend for Gpu {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn mixers(&self) -> &[&'static str] {
        backbone::MIXERS
    }

    fn progress(&self) -> u64 {
        self.ticks()
    }

    fn load_shard(&self, shard: &LayerShard) -> Result<Box<dyn ResidentShard>> {
        Ok(Box::new(products::Experts::load(self, shard)?))
    }

    fn load_head(&self, head: &Matrix) -> Result<Box<dyn ResidentHead>> {
        Ok(Box::new(products::Dense::load(
            self,
            &[&head.clone().into()],
        )?))
    }

    fn new_backbone(&self) -> Box<dyn ResidentBackbone> {
        Box::new(backbone::GpuBackbone::new(self))
    }

    fn accelerator(&self) -> Option<&dyn Accelerator> {
        Some(self)
    }

    fn identity(&self) -> String {
        format!("{} on {}", self.name, self.driver)
    }
}

impl Accelerator for Gpu {
    fn budget(&self) -> u64 {
        self.memory.budget()
    }

    fn room(&self) -> u64 {
        self.memory.room() as u64
    }

    fn is_software(&self) -> bool {
        self.abilities.software
    }

    fn shares_ram(&self) -> bool {
        self.abilities.shares_ram
    }

    fn can_stream(&self, weights: &dyn InRam) -> bool {
        products::can_stream(self, weights)
    }

    fn partial(
        &self,
        share: Share,
        (rows, routes): (&Rows, &Routes),
        meanwhile: &mut dyn FnMut(),
    ) -> Result<(Rows, Duration)> {
        let (width, per_row) = (rows.width(), routes.per_row());
        let (slab, mut sending) = (self.slab_of_rows(width), Duration::ZERO);
        let sums = self.round_trip(
            rows,
            slab,
            width,
            meanwhile,
            |work, range, input, output| {
                let routes = &routes.all()[range.start * per_row..range.end * per_row];
                let routes = (routes, &products::Routed::written(work, routes, per_row)?);
                sending += self.apply_share(work, share, input, routes, output.overwritten())?;
                Ok(())
            },
        )?;
        Ok((sums, sending))
    }

    fn add(&self, [first, second]: [&Rows; 2]) -> Result<Rows> {
        let width = first.width();
        // A row is a side of the kernel's grid.
        let slab = self.slab_of_rows(width).min(MAX_STEP_ROWS);
        let add = |work: &mut Work, rows: Range<usize>, first: &View, sums: &View| {
            work.write_rows(sums, &second.values()[rows.start * width..rows.end * width])?;
            backbone::add(work, &first.buffer, None, sums.increased(1.0))
        };
        self.round_trip(first, slab, width, || (), add)
    }

    fn wait(&self) -> Result<()> {
        self.work()?.finish()?;
        self.drain(true)
    }

    fn tidy(&self) -> Result<()> {
        self.work()?.tidy()
    }
}
