//! A parcel whose pieces lie on the GPU, in RAM, or some in each.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    ExpertsOn,
    machine::{Call, Machine},
};
use crate::{
    device::{Accelerator, ResidentShard, Share},
    error::Result,
    grouped::{LayerShard, Partial, Routes, Rows},
    placement::{
        Offload, OpComplexity, Processor,
        ProviderOperationFamily::*,
        costs::Demand,
        decide::{Decision, Location, Operation, SMALL_BATCH},
    },
    weights::Format,
};

pub(super) struct PlacedShard {
    machine: Arc<Machine>,
    hidden: usize,
    pub on_gpu: Option<Half>,
    pub in_ram: Option<Half>,
    /// Whether what is in RAM can pass through the GPU.
    streamable: bool,
}

/// The pieces on one device.
pub(super) struct Half {
    pub weights: Box<dyn ResidentShard>,
    format: Format,
    /// For each expert of the layer, the bytes and the number of its weights here.
    sizes: Vec<[usize; 2]>,
}

/// How one call's work is divided.
pub(super) struct Division<'a> {
    pub share: Share<'a>,
    /// What the GPU's resident pieces have to do, if anything.
    pub resident: Option<Demand>,
    /// The same for the pieces in RAM, and who does it.
    pub spilled: Option<(Demand, Decision)>,
}

impl Half {
    fn new(parcel: &LayerShard, weights: Box<dyn ResidentShard>) -> Self {
        let mut sizes = vec![[0; 2]; parcel.layer_experts()];
        for (expert, piece) in parcel.pieces() {
            let values = piece
                .linears()
                .map(|linear| linear.weight.shape().values())
                .sum();
            sizes[*expert] = [piece.bytes(), values];
        }
        let format = parcel
            .pieces()
            .first()
            .map_or(Format::F32, |(_, it)| it.up.weight.format());
        Self {
            weights,
            format,
            sizes,
        }
    }

    /// What `routes` ask of it, if anything, with the numbers of routes and experts that it has.
    fn demand(&self, routes: &Routes) -> Option<(Demand, [usize; 2])> {
        let mut visits = vec![0; self.sizes.len()];
        routes
            .all()
            .iter()
            .for_each(|route| visits[route.expert as usize] += 1);
        let (mut demand, mut counts) = (self.product(0.0, 0.0), [0; 2]);
        for (&visits, &[bytes, values]) in visits.iter().zip(&self.sizes) {
            if visits > 0 && bytes > 0 {
                demand.bytes += bytes as f64;
                demand.operations += (2 * visits * values) as f64;
                counts = [counts[0] + visits, counts[1] + 1];
            }
        }
        (counts[0] > 0).then_some((demand, counts))
    }

    /// What `routes` routes to any experts are likely to ask of it.
    pub(super) fn expected_demand(&self, routes: usize) -> Demand {
        let [bytes, values] = [0, 1].map(|i| self.sizes.iter().map(|it| it[i] as f64).sum::<f64>());
        let visits = routes as f64 / self.sizes.len() as f64;
        self.product(bytes * (1.0 - (-visits).exp()), 2.0 * visits * values)
    }

    fn product(&self, bytes: f64, operations: f64) -> Demand {
        Demand {
            family: MatrixMultiply,
            format: Some(self.format),
            bytes,
            operations,
        }
    }
}

impl PlacedShard {
    pub(super) fn load(
        machine: &Arc<Machine>,
        parcel: &LayerShard,
        spill: &Offload,
    ) -> Result<Self> {
        let _turn = machine.loading();
        let favoured =
            parcel.only(|expert| !spill.has(expert) && machine.experts != ExpertsOn::Cpu);
        let on_gpu = machine.try_gpu(!favoured.pieces().is_empty(), |gpu| {
            Ok(Half::new(&favoured, gpu.0.load_shard(&favoured)?))
        })?;
        let rest = parcel.only(|expert| {
            on_gpu
                .as_ref()
                .is_none_or(|half| half.sizes[expert][0] == 0)
        });
        let in_ram = (on_gpu.is_none() || !rest.pieces().is_empty())
            .then(|| Ok(Half::new(&rest, machine.cpu.device.0.load_shard(&rest)?)))
            .transpose()?;
        let lent = in_ram.as_ref().and_then(|half| half.weights.in_ram());
        let gpu = machine
            .accelerator()
            .filter(|_| machine.experts != ExpertsOn::Cpu);
        let streamable = gpu
            .zip(lent)
            .is_some_and(|(gpu, weights)| gpu.can_stream(weights));
        Ok(Self {
            machine: machine.clone(),
            hidden: parcel.hidden(),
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
            .map_or(Format::F32, |half| half.format)
    }

    /// Whether profiles have anything to decide for it.
    pub(super) fn has_choices(&self) -> bool {
        self.streamable
    }

    /// Whether so many rows might have weights streamed to them.
    pub(super) fn may_stream(&self, rows: usize) -> bool {
        self.streamable && (rows >= SMALL_BATCH || self.machine.experts == ExpertsOn::Gpu)
    }

    pub(super) fn is_on(&self, machine: &Arc<Machine>) -> bool {
        Arc::ptr_eq(&self.machine, machine)
    }

    /// Decides who computes what for `routes`, whose rows now lie on `rows_on`.
    pub(super) fn divide(&self, routes: &Routes, rows_on: Processor) -> Division<'_> {
        let rows = routes.count();
        let resident = self
            .on_gpu
            .as_ref()
            .and_then(|half| Some(half.demand(routes)?.0));
        let spilled = self.in_ram.as_ref().and_then(|half| half.demand(routes));
        let spilled = spilled.map(|(product, [visits, experts])| {
            // Rows that go to the GPU anyway cost streaming nothing more.
            let travel = rows_on == Processor::Cpu && resident.is_none();
            let operation = Operation {
                rows,
                // An expert that meets only one row computes dot products.
                complexity: if visits >= 2 * experts {
                    OpComplexity::High
                } else {
                    OpComplexity::Medium
                },
                elements: visits * self.hidden,
                fused_with: (self.machine.experts == ExpertsOn::Gpu).then_some(Processor::Gpu),
                on_cpu: &[product],
                on_gpu: &self.gpu_demands(Some(product), None, rows * usize::from(travel)),
            };
            (
                product,
                self.machine
                    .decide(&operation, Location::Host, self.streamable),
            )
        });
        let streams = spilled.is_some_and(|(_, decision)| decision.processor == Processor::Gpu);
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
        Division {
            share,
            resident,
            spilled,
        }
    }

    /// What the GPU is asked for some products, with the way there and back of `travelling` rows.
    fn gpu_demands(
        &self,
        streamed: Option<Demand>,
        resident: Option<Demand>,
        travelling: usize,
    ) -> Vec<Demand> {
        let upload = streamed.map(|product| Demand {
            family: Upload,
            operations: 0.0,
            ..product
        });
        let bytes = travelling * self.hidden * size_of::<f32>();
        let rows = [Upload, Download].map(|family| Demand::on_rows(family, bytes));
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
        division: &Division,
        rows: &Rows,
        routes: &Routes,
    ) -> Result<Option<Rows>> {
        let work = self
            .in_ram
            .as_ref()
            .zip(division.spilled)
            .filter(|_| division.uses_cpu());
        let compute = |(half, (product, decision)): (&Half, _)| {
            let call = Call {
                decision,
                rows: rows.count(),
                demands: &[product],
            };
            self.machine
                .run(call, || half.weights.partial(rows, routes))
        };
        work.map(compute).transpose()
    }

    /// Adds the two devices' sums, which both lie in RAM.
    fn merge(&self, gpu: &dyn Accelerator, first: Rows, second: Rows) -> Result<Rows> {
        let (rows, elements) = (first.count(), first.values().len());
        let bytes = size_of_val(first.values());
        let on_gpu = &[Elementwise, Upload, Download].map(|family| Demand::on_rows(family, bytes));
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

    /// Enters the GPU's share of a call, of whose `duration` streamed weights took `sending`.
    pub(super) fn enter_share(
        &self,
        division: &Division,
        [rows, travelling]: [usize; 2],
        start: Instant,
        [duration, sending]: [Duration; 2],
    ) {
        let machine = &*self.machine;
        let streamed = division.spilled.filter(|_| !division.uses_cpu());
        let demands = &self.gpu_demands(streamed.map(|it| it.0), division.resident, travelling);
        let decision = streamed.map_or_else(|| machine.follow(Processor::Gpu, rows), |it| it.1);
        let call = Call {
            decision,
            rows,
            demands,
        };
        // Time that was hidden behind the CPU's says nothing about the GPU.
        let predicted = match division.uses_cpu() {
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

impl Division<'_> {
    pub(super) fn uses_cpu(&self) -> bool {
        self.spilled.is_some() && self.share.streamed.is_none()
    }

    pub(super) fn uses_gpu(&self) -> bool {
        self.share.resident.is_some() || self.share.streamed.is_some()
    }
}

impl ResidentShard for PlacedShard {
    fn partial(&self, rows: &Rows, routes: &Routes) -> Result<Rows> {
        let (_turn, count) = (self.machine.computing(), rows.count());
        let division = self.divide(routes, Processor::Cpu);
        let Some(gpu) = self.machine.accelerator().filter(|_| division.uses_gpu()) else {
            let sums = self.on_cpu(&division, rows, routes)?;
            return Ok(sums.unwrap_or_else(|| Rows::zeros(count, self.hidden)));
        };
        let (start, mut from_cpu, mut hidden) = (Instant::now(), Ok(None), Duration::ZERO);
        let (sums, sending) = gpu.partial(division.share, (rows, routes), &mut || {
            let start = Instant::now();
            from_cpu = self.on_cpu(&division, rows, routes);
            hidden = start.elapsed();
        })?;
        self.enter_share(
            &division,
            [count; 2],
            start,
            [start.elapsed() - hidden, sending],
        );
        match from_cpu? {
            Some(from_cpu) => self.merge(gpu, sums, from_cpu),
            None => Ok(sums),
        }
    }
}
