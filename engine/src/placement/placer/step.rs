//! A decoder's steps on a machine: they split layers between the devices, and keep the account.
//!
//! A GPU runs behind the host, so its blocks can be timed only by waiting for each. A large step
//! can afford that. A small one is entered as it is submitted: a graph between visits to the host.

use std::{any::Any, sync::Arc, time::Instant};

use super::{
    DecoderSite,
    experts::PlacedShard,
    head::PlacedHead,
    machine::{Call, Machine},
};
use crate::{
    decoder::Batch,
    device::{Activations, ResidentHead, ResidentShard, Trunk},
    error::Result,
    grouped::{Routes, Rows},
    model::{Block, Model},
    placement::{
        Processor,
        ProviderOperationFamily::{self, *},
        costs::Demand,
        decide::SMALL_BATCH,
    },
};

pub(super) struct PlacedTrunk {
    machine: Arc<Machine>,
    model: Arc<Model>,
    /// The feed-forward blocks.
    layers: Vec<usize>,
    home: Processor,
    inner: Arc<dyn Trunk>,
}

impl PlacedTrunk {
    pub(super) fn load(
        machine: &Arc<Machine>,
        model: &Arc<Model>,
        site: DecoderSite,
    ) -> Result<Self> {
        let _turn = machine.loading();
        let home = Processor::gpu_if(site != DecoderSite::Cpu && machine.gpu.is_some());
        let inner = machine.unit(home).device.0.load_trunk(model)?;
        if let DecoderSite::FullGpu { pages, states } = site {
            inner.reserve(pages, states)?;
        }
        let is_layer = |&block: &usize| matches!(model.blocks[block], Block::FeedForward(_));
        let layers = (0..model.blocks.len()).filter(is_layer).collect();
        Ok(Self {
            machine: machine.clone(),
            model: model.clone(),
            layers,
            home,
            inner,
        })
    }
}

impl Trunk for PlacedTrunk {
    fn begin(self: Arc<Self>, batch: &Batch, embedded: Rows) -> Result<Box<dyn Activations>> {
        let recorded = self.machine.ledger().is_some();
        let spans = batch
            .spans
            .iter()
            .map(|span| [span.start, span.tokens.len()])
            .collect();
        let (trunk, rows) = (self.clone(), batch.rows());
        let mut meter = Meter {
            trunk,
            recorded,
            rows,
            spans,
            graph: None,
        };
        let begin = || self.inner.clone().begin(batch, embedded);
        let inner = match self.home {
            Processor::Cpu => begin()?,
            Processor::Gpu => meter.queue(|meter| vec![meter.on_rows(Upload)], begin)?,
        };
        Ok(Box::new(PlacedStep { meter, inner }))
    }
}

struct PlacedStep {
    meter: Meter,
    inner: Box<dyn Activations>,
}

/// Times one step's calls.
struct Meter {
    trunk: Arc<PlacedTrunk>,
    recorded: bool,
    rows: usize,
    /// Each sequence's first position, and its number of rows.
    spans: Vec<[usize; 2]>,
    /// When the GPU was given the first of the blocks that nobody has waited for, and their demands.
    graph: Option<(Instant, Vec<Demand>)>,
}

impl Meter {
    fn on_rows(&self, family: ProviderOperationFamily) -> Demand {
        Demand::on_rows(
            family,
            self.rows * self.trunk.model.hidden() * size_of::<f32>(),
        )
    }

    /// `family`'s part of a block, and then its products.
    fn block(&self, family: ProviderOperationFamily, block: usize) -> Vec<Demand> {
        let (block, mut own) = (&self.trunk.model.blocks[block], self.on_rows(family));
        if let Block::Attention(it) = block {
            let seen = |position: usize| position.min(it.window.unwrap_or(usize::MAX)) as f64;
            let cached: f64 = self
                .spans
                .iter()
                .map(|[start, rows]| seen(start + rows))
                .sum();
            let pairs = self
                .spans
                .iter()
                .map(|[start, rows]| *rows as f64 * seen(start + rows / 2));
            own.bytes = cached * (4 * it.kv_heads * it.head_size) as f64;
            own.operations = pairs.sum::<f64>() * (4 * it.heads * it.head_size) as f64;
        }
        let linears = block.trunk_linears().into_iter();
        [own]
            .into_iter()
            .chain(linears.map(|it| Demand::product(it.weight.shape(), self.rows)))
            .collect()
    }

    /// Runs `work`, which a GPU only queues.
    fn queue<T>(
        &mut self,
        demands: impl FnOnce(&Self) -> Vec<Demand>,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let PlacedTrunk { machine, home, .. } = &*self.trunk.clone();
        let _turn = machine.computing();
        if !self.recorded {
            return work();
        }
        let (demands, gpu) = (
            demands(self),
            machine.accelerator().filter(|_| *home == Processor::Gpu),
        );
        if gpu.is_some() && self.rows < SMALL_BATCH {
            let block = Demand {
                operations: 1.0,
                ..Demand::on_rows(Graph, 0)
            };
            let (_, graph) = self
                .graph
                .get_or_insert_with(|| (Instant::now(), Vec::new()));
            graph.extend([block].into_iter().chain(demands));
            return work();
        }
        let call = Call {
            decision: machine.follow(*home, self.rows),
            rows: self.rows,
            demands: &demands,
        };
        machine.run(call, || {
            let result = work()?;
            gpu.map_or(Ok(()), |gpu| gpu.wait()).map(|()| result)
        })
    }

    /// Runs `work`, which waits for the device.
    fn fetch<T>(
        &mut self,
        demands: impl FnOnce(&Self) -> Vec<Demand>,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let result = self.queue(demands, work)?;
        if let Some((start, demands)) = self.graph.take() {
            let (machine, duration) = (&self.trunk.machine, start.elapsed());
            let decision = machine.follow(Processor::Gpu, self.rows);
            let call = Call {
                decision,
                rows: self.rows,
                demands: &demands,
            };
            machine.enter(&call, machine.learn(&call, duration), start, duration);
        }
        Ok(result)
    }

    fn count(&self, block: usize, routes: &Routes) {
        let layer = self
            .trunk
            .layers
            .partition_point(|&earlier| earlier < block);
        self.trunk.machine.usage().count(layer, routes);
    }
}

impl PlacedStep {
    /// A whole layer, of which the GPU computes a share without its rows leaving.
    fn split(&mut self, block: usize, parcel: &PlacedShard) -> Result<()> {
        let (machine, count) = (self.meter.trunk.machine.clone(), self.meter.rows);
        // Rows are slow to fetch, and the CPU needs none if the weights stream.
        let (rows, routes) = match parcel.may_stream(count) {
            true => (None, self.routes(block)?),
            false => self
                .route(block)
                .map(|(rows, routes)| (Some(rows), routes))?,
        };
        let division = parcel.divide(&routes, Processor::Gpu);
        let rows = match rows {
            None if division.uses_cpu() => Some(self.fetch_rows(block)?.0),
            rows => rows,
        };
        let (meter, inner) = (&mut self.meter, &mut self.inner);
        let mut add_share = || inner.add_share(block, division.share, &routes);
        let start = Instant::now();
        if division.share.streamed.is_some() {
            let sending = add_share()?;
            machine.accelerator().map_or(Ok(()), |gpu| gpu.wait())?;
            parcel.enter_share(&division, [count, 0], start, [start.elapsed(), sending]);
            return Ok(());
        }
        match division.resident {
            Some(product) => meter.queue(|_| vec![product], add_share)?,
            None => add_share()?,
        };
        let (Some(rows), start) = (rows, Instant::now()) else {
            return Ok(());
        };
        let Some(sums) = parcel.on_cpu(&division, &rows, &routes)? else {
            return Ok(());
        };
        if let Some((began, _)) = &mut meter.graph {
            *began += start.elapsed();
        }
        self.add(&sums)
    }

    fn fetch_rows(&mut self, block: usize) -> Result<(Rows, Routes)> {
        let demands = |meter: &Meter| match meter.trunk.home {
            Processor::Cpu => meter.block(Fusion, block),
            Processor::Gpu => meter.block(Download, block),
        };
        self.meter.fetch(demands, || self.inner.route(block))
    }
}

impl Activations for PlacedStep {
    fn mix(&mut self, block: usize) -> Result<()> {
        self.meter.queue(
            |meter| meter.block(Library, block),
            || self.inner.mix(block),
        )
    }

    fn keep(&mut self, rows: &[usize]) -> Result<()> {
        self.meter.rows = rows.len();
        self.inner.keep(rows)
    }

    fn route(&mut self, block: usize) -> Result<(Rows, Routes)> {
        self.fetch_rows(block)
            .inspect(|(_, routes)| self.meter.count(block, routes))
    }

    fn routes(&mut self, block: usize) -> Result<Routes> {
        let routes = self.meter.fetch(
            |meter| meter.block(Fusion, block),
            || self.inner.routes(block),
        );
        routes.inspect(|routes| self.meter.count(block, routes))
    }

    fn add(&mut self, output: &Rows) -> Result<()> {
        self.meter.queue(
            |meter| vec![meter.on_rows(Elementwise)],
            || self.inner.add(output),
        )
    }

    fn feed_forward(&mut self, block: usize, whole: &dyn ResidentShard) -> Result<bool> {
        let PlacedTrunk {
            machine,
            model,
            home,
            ..
        } = &*self.meter.trunk.clone();
        let beside = |parcel: &&PlacedShard| *home == Processor::Gpu && parcel.is_on(machine);
        let parcel = (whole as &dyn Any).downcast_ref().filter(beside);
        let (Some(parcel), Block::FeedForward(layer)) = (parcel, &model.blocks[block]) else {
            return Ok(false);
        };
        let _turn = machine.computing();
        match (&parcel.on_gpu, &parcel.in_ram) {
            (Some(all), None) => {
                let product =
                    |meter: &Meter| vec![all.expected_demand(meter.rows * layer.routes_per_row())];
                self.meter
                    .queue(product, || self.inner.feed_forward(block, &*all.weights))
            }
            (None, _) if !parcel.may_stream(self.meter.rows) => Ok(false),
            _ => self.split(block, parcel).map(|()| true),
        }
    }

    fn final_rows(&mut self) -> Result<Rows> {
        self.meter.fetch(
            |meter| vec![meter.on_rows(Reduction)],
            || self.inner.final_rows(),
        )
    }

    fn logits(&mut self, head: &dyn ResidentHead) -> Result<Rows> {
        let on_gpu =
            |head: &&PlacedHead| [head.processor, self.meter.trunk.home] == [Processor::Gpu; 2];
        match (head as &dyn Any).downcast_ref().filter(on_gpu) {
            Some(head) => self.meter.fetch(
                |it| head.demands(it.rows),
                || self.inner.logits(&*head.weights),
            ),
            None => head.logits(&self.final_rows()?),
        }
    }
}
