//! One step's residual stream on a machine. It keeps the rows on the GPU for as long as it can, and
//! splits a layer between the devices where the layer's experts are split.

use std::{sync::Arc, time::Instant};

use super::{
    backbone::PlacedBackbone,
    experts::{GpuTiming, LoadedShard, Split},
    head::LoadedHead,
    machine::Machine,
    meter::{Activity, Meter},
};
use crate::{
    device::{AcceleratorActivations, Activations, ResidentShard},
    error::Result,
    grouped::{Routes, Rows},
    model::{Batch, Extras},
    placement::{Processor, decide::SMALL_BATCH},
};

/// Its methods are those of [`Activations`], timed.
pub(crate) struct PlacedActivations {
    backbone: Arc<PlacedBackbone>,
    meter: Meter,
    device: Box<dyn Activations>,
}

impl PlacedActivations {
    pub(crate) fn begin(
        backbone: &Arc<PlacedBackbone>,
        batch: &Batch,
        input: Rows,
        extras: Extras,
    ) -> Result<Self> {
        let mut meter = Meter::new(backbone, batch);
        let begin = || {
            let mut device = backbone.resident.clone().begin(batch, input)?;
            device.receive(extras).map(|()| device)
        };
        let device = match backbone.home {
            Processor::Cpu => begin()?,
            Processor::Gpu => meter.time(Activity::Begin, begin)?,
        };
        Ok(Self {
            backbone: backbone.clone(),
            meter,
            device,
        })
    }

    /// How many rows it has.
    pub(crate) fn rows(&self) -> usize {
        self.meter.rows
    }

    pub(crate) fn mix(&mut self, mixer: usize) -> Result<()> {
        self.meter
            .time(Activity::Mix(mixer), || self.device.mix(mixer))
    }

    pub(crate) fn mixer_output(&mut self, mixer: usize) -> Result<Rows> {
        self.meter.time(Activity::MixerOutput(mixer), || {
            self.device.mixer_output(mixer)
        })
    }

    /// Drops all rows but `rows`. If there are none, nothing more may be called.
    pub(crate) fn keep(&mut self, rows: &[usize]) -> Result<()> {
        if (1..self.rows()).contains(&rows.len()) {
            self.device.keep(rows)?;
        }
        self.meter.rows = rows.len();
        Ok(())
    }

    pub(crate) fn route(&mut self, block: usize) -> Result<(Rows, Routes)> {
        let (rows, routes) = self.fetch_input(block)?;
        self.count(block, &routes);
        Ok((rows, routes))
    }

    pub(crate) fn add(&mut self, output: &Rows) -> Result<()> {
        self.meter.time(Activity::Add, || self.device.add(output))
    }

    pub(crate) fn selected(&mut self) -> Result<Vec<u32>> {
        self.meter.time(Activity::Finish, || self.device.selected())
    }

    pub(crate) fn read_streams(&mut self, connection: usize) -> Result<()> {
        self.meter.time(Activity::ReadStreams(connection), || {
            self.device.read_streams(connection)
        })
    }

    pub(crate) fn write_streams(&mut self) -> Result<()> {
        self.meter
            .time(Activity::Add, || self.device.write_streams())
    }

    pub(crate) fn divert(&mut self) -> Result<()> {
        self.device.divert()
    }

    pub(crate) fn normalize_output(&mut self, norm: usize) -> Result<()> {
        self.device.normalize_output(norm)
    }

    /// Runs a feed-forward block from a shard of its whole layer, if the GPU can compute some of it
    /// while the rows stay there. Otherwise it does nothing, and says `false`.
    pub(crate) fn try_feed_forward(&mut self, block: usize, whole: &LoadedShard) -> Result<bool> {
        if !self.is_on_gpu_of(&whole.machine) {
            return Ok(false);
        }
        let (rows, _busy) = (self.rows(), whole.machine.computing());
        match (&whole.on_gpu, &whole.in_ram) {
            (Some(all), None) => {
                let per_row = self.backbone.outline.routings[block].routes_per_row();
                let activity = Activity::Experts(all.expected_demand(per_row, rows));
                let gpu = on_gpu(&mut *self.device);
                self.meter
                    .time(activity, || gpu.feed_forward(block, &*all.weights))?;
            }
            (None, _) if !whole.may_stream(rows) => return Ok(false),
            (Some(some), _) if rows < SMALL_BATCH && !whole.may_stream(rows) => {
                self.split_few_rows(block, whole, &*some.weights)?;
            }
            _ => self.split(block, whole)?,
        }
        Ok(true)
    }

    pub(crate) fn finish(mut self) -> Result<Rows> {
        self.meter.time(Activity::Finish, || self.device.finish())
    }

    /// The logits from a whole head, wherever that lies.
    pub(crate) fn logits(mut self, head: &LoadedHead) -> Result<Rows> {
        if head.processor != Processor::Gpu || !self.is_on_gpu_of(&head.machine) {
            return head.logits(&self.finish()?);
        }
        let (demands, gpu) = (head.demands(self.rows()), on_gpu(&mut *self.device));
        self.meter
            .time(Activity::Logits(&demands), || gpu.logits(&*head.weights))
    }

    fn is_on_gpu_of(&self, machine: &Arc<Machine>) -> bool {
        self.backbone.home == Processor::Gpu && Arc::ptr_eq(&self.backbone.machine, machine)
    }

    fn fetch_input(&mut self, block: usize) -> Result<(Rows, Routes)> {
        self.meter
            .time(Activity::Route(block), || self.device.route(block))
    }

    fn count(&self, block: usize, routes: &Routes) {
        let layer = self.backbone.outline.feed_forwards.start + block;
        self.backbone.machine.statistics().count(layer, routes);
    }

    /// Runs a whole layer of which the GPU has the `resident` experts and the CPU computes the rest.
    /// The GPU does not wait for the host to see the routes, since that takes longer than its share.
    fn split_few_rows(
        &mut self,
        block: usize,
        shard: &LoadedShard,
        resident: &dyn ResidentShard,
    ) -> Result<()> {
        let gpu = on_gpu(&mut *self.device);
        let (rows, routes) = self.meter.time(Activity::Route(block), || {
            gpu.route_and_add(block, resident)
        })?;
        self.count(block, &routes);
        let split = shard.split(&routes, Processor::Gpu);
        if let Some(product) = split.resident {
            self.meter.time(Activity::Experts(product), || Ok(()))?;
        }
        self.add_from_cpu(shard, &split, &rows, &routes)
    }

    /// Runs a whole layer, some of whose experts lie in RAM.
    fn split(&mut self, block: usize, shard: &LoadedShard) -> Result<()> {
        // Rows are slow to fetch, and the CPU needs none if its weights stream to the GPU.
        let (mut rows, routes) = if shard.may_stream(self.rows()) {
            (
                None,
                self.meter
                    .time(Activity::Routes(block), || self.device.routes(block))?,
            )
        } else {
            self.fetch_input(block)
                .map(|(rows, routes)| (Some(rows), routes))?
        };
        self.count(block, &routes);
        let split = shard.split(&routes, Processor::Gpu);
        if rows.is_none() && split.uses_cpu() {
            rows = Some(self.fetch_input(block)?.0);
        }

        let (gpu, start) = (on_gpu(&mut *self.device), Instant::now());
        let mut add_share = || gpu.add_share(block, split.share, &routes);
        if split.share.streamed.is_some() {
            let sending = add_share()?;
            shard
                .machine
                .accelerator()
                .map_or(Ok(()), |gpu| gpu.wait())?;
            let timing = GpuTiming {
                start,
                duration: start.elapsed(),
                sending,
            };
            shard.enter_share(&split, routes.count(), Processor::Gpu, timing);
            return Ok(());
        }
        match split.resident {
            Some(product) => self.meter.time(Activity::Experts(product), add_share)?,
            None => add_share()?,
        };
        rows.map_or(Ok(()), |rows| {
            self.add_from_cpu(shard, &split, &rows, &routes)
        })
    }

    fn add_from_cpu(
        &mut self,
        shard: &LoadedShard,
        split: &Split,
        rows: &Rows,
        routes: &Routes,
    ) -> Result<()> {
        let start = Instant::now();
        let Some(sums) = shard.on_cpu(split, rows, routes)? else {
            return Ok(());
        };
        self.meter.exclude(start.elapsed());
        self.add(&sums)
    }
}

fn on_gpu(activations: &mut dyn Activations) -> &mut dyn AcceleratorActivations {
    activations
        .accelerator()
        .expect("the backbone lies on the GPU")
}
