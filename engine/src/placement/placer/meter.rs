//! Times a step's calls and enters them in the trace.
//!
//! A GPU runs behind the host, so its calls can be timed only by waiting for each. A large step can
//! afford that. A small one is entered as graphs: all the calls between two visits to the host.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{backbone::PlacedBackbone, machine::Call};
use crate::{
    cost::{BatchShape, Demand},
    error::Result,
    model::{Batch, Span},
    placement::{
        Processor,
        ProviderOperationFamily::{self, *},
        costs::FamilyDemand,
        decide::SMALL_BATCH,
    },
    weights::Linear,
};

/// A call of a step, as far as its cost depends on it. Indices are those of the backbone's outline.
#[derive(Clone, Copy)]
pub(super) enum Activity<'a> {
    Begin,
    Mix(usize),
    MixerOutput(usize),
    ReadStreams(usize),
    Route(usize),
    Routes(usize),
    Add,
    /// A product with experts that lie on the GPU.
    Experts(FamilyDemand),
    Finish,
    Logits(&'a [FamilyDemand]),
}

impl Activity<'_> {
    /// Whether it brings results to the host, and so waits for the device.
    fn waits(self) -> bool {
        !matches!(
            self,
            Self::Begin | Self::Mix(_) | Self::ReadStreams(_) | Self::Add | Self::Experts(_)
        )
    }
}

pub(super) struct Meter {
    backbone: Arc<PlacedBackbone>,
    /// `None` if nothing is being recorded.
    spans: Option<Vec<BatchShape>>,
    /// The rows that the step still has.
    pub rows: usize,
    graph: Option<OpenGraph>,
}

/// The calls that the GPU was given and that nobody has waited for.
struct OpenGraph {
    start: Instant,
    demands: Vec<FamilyDemand>,
}

impl Meter {
    pub(super) fn new(backbone: &Arc<PlacedBackbone>, batch: &Batch) -> Self {
        let recorded = backbone.machine.tracer().is_some();
        Self {
            backbone: backbone.clone(),
            spans: recorded.then(|| batch.spans.iter().map(Span::shape).collect()),
            rows: batch.rows(),
            graph: None,
        }
    }

    /// Runs `work`, which does `activity` on the backbone's device.
    pub(super) fn time<T>(
        &mut self,
        activity: Activity,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let PlacedBackbone { machine, home, .. } = &*self.backbone.clone();
        let _busy = machine.computing();
        if self.spans.is_none() {
            return work();
        }
        let demands = self.demands(activity);
        let gpu = machine.accelerator().filter(|_| *home == Processor::Gpu);
        let result = if gpu.is_some() && self.rows < SMALL_BATCH {
            self.extend_graph(demands);
            work()?
        } else {
            machine.run(self.call(&demands), || {
                let result = work()?;
                gpu.map_or(Ok(()), |gpu| gpu.wait()).map(|()| result)
            })?
        };
        if let Some(graph) = self.graph.take_if(|_| activity.waits()) {
            let (call, duration) = (self.call(&graph.demands), graph.start.elapsed());
            machine.enter(&call, machine.learn(&call, duration), graph.start, duration);
        }
        Ok(result)
    }

    /// Leaves out of the open graph some time that the CPU spent on a call of its own.
    pub(super) fn exclude(&mut self, duration: Duration) {
        if let Some(graph) = &mut self.graph {
            graph.start += duration;
        }
    }

    fn call<'a>(&self, demands: &'a [FamilyDemand]) -> Call<'a> {
        Call {
            decision: self.backbone.machine.follow(self.backbone.home, self.rows),
            rows: self.rows,
            demands,
        }
    }

    fn extend_graph(&mut self, demands: Vec<FamilyDemand>) {
        let graph = self.graph.get_or_insert_with(|| OpenGraph {
            start: Instant::now(),
            demands: Vec::new(),
        });
        let one_call = Demand {
            bytes: 0.0,
            operations: 1.0,
        };
        graph.demands.push(FamilyDemand::new(Graph, one_call));
        graph.demands.extend(demands);
    }

    /// The first demand names the call's family.
    fn demands(&self, activity: Activity) -> Vec<FamilyDemand> {
        let (outline, on_gpu) = (&self.backbone.outline, self.backbone.home == Processor::Gpu);
        let routing = |family, block: usize| {
            self.with_products(self.on_rows(family), outline.routings[block].products())
        };
        match activity {
            Activity::Begin => vec![self.on_rows(Upload)],
            Activity::Mix(mixer) | Activity::MixerOutput(mixer) => {
                let mixer = &outline.mixers[mixer];
                let mixing = self.spans.iter().flatten().map(|&span| mixer.demand(span));
                self.with_products(FamilyDemand::new(Library, mixing.sum()), mixer.products())
            }
            Activity::ReadStreams(connection) => {
                let products = outline.connections[connection].products();
                self.with_products(self.on_rows(Fusion), products)
            }
            Activity::Route(block) if on_gpu => routing(Download, block),
            Activity::Route(block) | Activity::Routes(block) => routing(Fusion, block),
            Activity::Add => vec![self.on_rows(Elementwise)],
            Activity::Experts(product) => vec![product],
            Activity::Finish => vec![self.on_rows(Reduction)],
            Activity::Logits(demands) => demands.to_vec(),
        }
    }

    fn on_rows(&self, family: ProviderOperationFamily) -> FamilyDemand {
        let values = self.rows * self.backbone.outline.hidden;
        FamilyDemand::on_rows(family, values * size_of::<f32>())
    }

    fn with_products(&self, first: FamilyDemand, linears: Vec<&Linear>) -> Vec<FamilyDemand> {
        let product = |linear: &Linear| FamilyDemand::product(linear.weight.shape(), self.rows);
        [first]
            .into_iter()
            .chain(linears.into_iter().map(product))
            .collect()
    }
}
