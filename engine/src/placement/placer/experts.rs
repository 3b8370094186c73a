//! A shard whose pieces lie on the GPU, in RAM, or some in each.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::machine::{Call, ExpertsOn, Machine};
use crate::{
    cost::Demand,
    device::{Accelerator, ResidentShard, Share},
    error::{Result, expect_size},
    grouped::{ExpertDemands, LayerShard, Partial, Routes, Rows},
    placement::{
        Offload, OpComplexity, Processor,
        ProviderOperationFamily::*,
        costs::FamilyDemand,
        decide::{Decision, Location, Operation, SMALL_BATCH},
    },
    weights::Format,
};

/// A [`LayerShard`] on the devices of a [`Placer`](super::Placer).
pub struct LoadedShard {
    pub(super) machine: Arc<Machine>,
    hidden: usize,
    layer_experts: usize,
    pub(super) on_gpu: Option<Portion>,
    pub(super) in_ram: Option<Portion>,
    /// Whether what is in RAM can pass through the GPU.
    streamable: bool,
}

/// The pieces on one device.
pub(super) struct Portion {
    pub weights: Box<dyn ResidentShard>,
    format: Format,
    demands: ExpertDemands,
}

/// When the GPU computed its share of a call.
pub(super) struct GpuTiming {
    pub start: Instant,
    pub duration: Duration,
    /// The part of `duration` in which streamed weights were sent.
    pub sending: Duration,
}

/// How one call's work is divided.
pub(super) struct Split<'a> {
    pub share: Share<'a>,
    /// What the GPU's resident pieces have to do, if anything.
    pub resident: Option<FamilyDemand>,
    /// The same for the pieces in RAM, and who does it.
    pub offloaded: Option<(FamilyDemand, Decision)>,
}

impl Portion {
    fn new(shard: &LayerShard, weights: Box<dyn ResidentShard>) -> Self {
        let format = shard
            .pieces()
            .first()
            .map_or(Format::F32, |(_, it)| it.up.weight.format());
        Self {
            weights,
            format,
            demands: shard.demands(),
        }
    }

    /// What `rows` rows are likely to ask of it, while their routes are not known.
    pub(super) fn expected_demand(&self, routes_per_row: usize, rows: usize) -> FamilyDemand {
        FamilyDemand::products(self.format, self.demands.expected(routes_per_row, rows))
    }
}

impl LoadedShard {
    pub(super) fn load(
        machine: &Arc<Machine>,
        shard: &LayerShard,
        offload: &Offload,
    ) -> Result<Self> {
        let _busy = machine.loading();
        let favoured =
            shard.only(|expert| !offload.has(expert) && machine.experts != ExpertsOn::Cpu);
        let on_gpu = machine.try_gpu(!favoured.pieces().is_empty(), |gpu| {
            Ok(Portion::new(&favoured, gpu.0.load_shard(&favoured)?))
        })?;
        let rest = shard.only(|expert| {
            on_gpu
                .as_ref()
                .is_none_or(|portion| !portion.demands.has(expert))
        });
        let in_ram = (on_gpu.is_none() || !rest.pieces().is_empty())
            .then(|| Ok(Portion::new(&rest, machine.cpu.device.0.load_shard(&rest)?)))
            .transpose()?;
        let lent = in_ram.as_ref().and_then(|portion| portion.weights.in_ram());
        let gpu = machine
            .accelerator()
            .filter(|_| machine.experts != ExpertsOn::Cpu);
        let streamable = gpu
            .zip(lent)
            .is_some_and(|(gpu, weights)| gpu.can_stream(weights));
        Ok(Self {
            machine: machine.clone(),
            hidden: shard.hidden(),
            layer_experts: shard.layer_experts(),
            on_gpu,
            in_ram,
            streamable,
        })
    }

    pub(super) fn format(&self) -> Format {
        self.on_gpu
            .iter()
            .chain(&self.in_ram)
            .next()
            .map_or(Format::F32, |portion| portion.format)
    }

    /// Whether profiles have anything to decide for it.
    pub(super) fn has_choices(&self) -> bool {
        self.streamable
    }

    /// Whether so many rows might have weights streamed to them.
    pub(super) fn may_stream(&self, rows: usize) -> bool {
        self.streamable && (rows >= SMALL_BATCH || self.machine.experts == ExpertsOn::Gpu)
    }

    /// Fails unless it is of a layer of so many `experts`, with rows of `hidden` values.
    pub(crate) fn check_layer(&self, hidden: usize, experts: usize) -> Result<()> {
        expect_size("the width of a shard", self.hidden, hidden)?;
        expect_size(
            "the number of experts in a shard's layer",
            self.layer_experts,
            experts,
        )
    }

    /// Decides who computes what for `routes`, whose rows now lie on `rows_on`.
    pub(super) fn split(&self, routes: &Routes, rows_on: Processor) -> Split<'_> {
        let resident = self.on_gpu.as_ref().and_then(|portion| {
            let load = portion.demands.load(routes);
            (load.visits > 0).then(|| FamilyDemand::products(portion.format, load.demand))
        });
        // Rows that go to the GPU anyway cost streaming nothing more.
        let travel = rows_on == Processor::Cpu && resident.is_none();
        let offloaded = self.place_offloaded(routes, travel);
        let streams = offloaded.is_some_and(|(_, decision)| decision.processor == Processor::Gpu);
        let share = Share {
            resident: self
                .on_gpu
                .as_ref()
                .filter(|_| resident.is_some())
                .map(|it| &*it.weights),
            streamed: self
                .in_ram
                .as_ref()
                .filter(|_| streams)
                .and_then(|it| it.weights.in_ram()),
        };
        Split {
            share,
            resident,
            offloaded,
        }
    }

    /// What `routes` ask of the slices in RAM, if anything, and which device is to do it. `travel`
    /// says whether the rows would go to the GPU and back for this alone.
    fn place_offloaded(&self, routes: &Routes, travel: bool) -> Option<(FamilyDemand, Decision)> {
        let portion = self.in_ram.as_ref()?;
        let load = Some(portion.demands.load(routes)).filter(|load| load.visits > 0)?;
        let (rows, product) = (
            routes.count(),
            FamilyDemand::products(portion.format, load.demand),
        );
        let operation = Operation {
            rows,
            // An expert that meets only one row computes dot products.
            complexity: if load.visits >= 2 * load.experts {
                OpComplexity::High
            } else {
                OpComplexity::Medium
            },
            elements: load.visits * self.hidden,
            fused_with: (self.machine.experts == ExpertsOn::Gpu).then_some(Processor::Gpu),
            on_cpu: &[product],
            on_gpu: &self.gpu_demands(Some(product), None, rows * usize::from(travel)),
        };
        let decision = self
            .machine
            .decide(&operation, Location::Host, self.streamable);
        Some((product, decision))
    }

    /// What the GPU is asked for some products, with the way there and back of `travelling` rows.
    fn gpu_demands(
        &self,
        streamed: Option<FamilyDemand>,
        resident: Option<FamilyDemand>,
        travelling: usize,
    ) -> Vec<FamilyDemand> {
        let upload = streamed.map(|product| FamilyDemand {
            family: Upload,
            demand: Demand {
                operations: 0.0,
                ..product.demand
            },
            ..product
        });
        let bytes = travelling * self.hidden * size_of::<f32>();
        let rows = [Upload, Download].map(|family| FamilyDemand::on_rows(family, bytes));
        upload
            .into_iter()
            .chain(streamed)
            .chain(resident)
            .chain(rows)
            .collect()
    }

    /// The reducible sum of the pieces in RAM, if the CPU is to compute any.
    pub(super) fn on_cpu(
        &self,
        split: &Split,
        rows: &Rows,
        routes: &Routes,
    ) -> Result<Option<Rows>> {
        let work = self
            .in_ram
            .as_ref()
            .zip(split.offloaded)
            .filter(|_| split.uses_cpu());
        let compute = |(portion, (product, decision)): (&Portion, _)| {
            let call = Call {
                decision,
                rows: rows.count(),
                demands: &[product],
            };
            self.machine
                .run(call, || portion.weights.partial(rows, routes))
        };
        work.map(compute).transpose()
    }

    /// Adds the two devices' sums, which both lie in RAM.
    fn merge(&self, gpu: &dyn Accelerator, first: Rows, second: Rows) -> Result<Rows> {
        let (rows, elements) = (first.count(), first.values().len());
        let bytes = size_of_val(first.values());
        let on_gpu =
            &[Elementwise, Upload, Download].map(|family| FamilyDemand::on_rows(family, bytes));
        let (on_cpu, complexity) = (&on_gpu[..1], OpComplexity::Low);
        let operation = Operation {
            rows,
            complexity,
            elements,
            fused_with: None,
            on_cpu,
            on_gpu,
        };
        let decision = self.machine.decide(&operation, Location::Host, true);
        let call = |demands| Call {
            decision,
            rows,
            demands,
        };
        match decision.processor {
            Processor::Gpu => self
                .machine
                .run(call(on_gpu), || gpu.add([&first, &second])),
            Processor::Cpu => self.machine.run(call(on_cpu), || {
                Ok(Partial(first).merge(&Partial(second))?.0)
            }),
        }
    }

    /// Enters the GPU's share of a call on `rows` rows, which came from `rows_on`, in the trace.
    pub(super) fn enter_share(
        &self,
        split: &Split,
        rows: usize,
        rows_on: Processor,
        timing: GpuTiming,
    ) {
        let GpuTiming {
            start,
            duration,
            sending,
        } = timing;
        let travelling = if rows_on == Processor::Cpu { rows } else { 0 };
        let machine = &*self.machine;
        let streamed = split.offloaded.filter(|_| !split.uses_cpu());
        let demands = &self.gpu_demands(streamed.map(|it| it.0), split.resident, travelling);
        let decision = streamed.map_or_else(|| machine.follow(Processor::Gpu, rows), |it| it.1);
        let call = Call {
            decision,
            rows,
            demands,
        };
        // Time that was hidden behind the CPU's says nothing about the GPU.
        let predicted = match split.uses_cpu() {
            true => machine
                .unit(Processor::Gpu)
                .profile()
                .predict(demands, rows),
            false => machine.learn(&call, duration),
        };
        if streamed.is_none() {
            return machine.enter(&call, predicted, start, duration);
        }
        let products = machine
            .unit(Processor::Gpu)
            .profile()
            .variable(&demands[1..]);
        let products = predicted
            .zip(products)
            .map(|(all, products)| products.min(all));
        machine.enter(
            &call,
            predicted.zip(products).map(|(all, it)| all - it),
            start,
            sending,
        );
        let call = Call {
            demands: &demands[1..],
            ..call
        };
        machine.enter(
            &call,
            products,
            start + sending,
            duration.saturating_sub(sending),
        );
    }
}

impl Split<'_> {
    pub(super) fn uses_cpu(&self) -> bool {
        self.offloaded.is_some() && self.share.streamed.is_none()
    }

    pub(super) fn uses_gpu(&self) -> bool {
        self.share.resident.is_some() || self.share.streamed.is_some()
    }
}

impl LoadedShard {
    /// What the shard contributes to each row.
    pub fn partial(&self, rows: &Rows, routes: &Routes) -> Result<Partial> {
        routes.check_with(rows, self.hidden, self.layer_experts)?;
        if rows.count() == 0 {
            return Ok(Partial(rows.clone()));
        }
        self.compute(rows, routes).map(Partial)
    }

    fn compute(&self, rows: &Rows, routes: &Routes) -> Result<Rows> {
        let (_busy, count) = (self.machine.computing(), rows.count());
        let split = self.split(routes, Processor::Cpu);
        let Some(gpu) = self.machine.accelerator().filter(|_| split.uses_gpu()) else {
            let sums = self.on_cpu(&split, rows, routes)?;
            return Ok(sums.unwrap_or_else(|| Rows::zeros(count, self.hidden)));
        };
        let (start, mut from_cpu, mut overlapped) = (Instant::now(), Ok(None), Duration::ZERO);
        let (sums, sending) = gpu.partial(split.share, (rows, routes), &mut || {
            let start = Instant::now();
            from_cpu = self.on_cpu(&split, rows, routes);
            overlapped = start.elapsed();
        })?;
        let timing = GpuTiming {
            start,
            duration: start.elapsed() - overlapped,
            sending,
        };
        self.enter_share(&split, count, Processor::Cpu, timing);
        match from_cpu? {
            Some(from_cpu) => self.merge(gpu, sums, from_cpu),
            None => Ok(sums),
        }
    }
}
