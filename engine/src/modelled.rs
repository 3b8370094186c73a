//! A device that reads no weights and computes nothing, but adds up what its work would take.
//!
//! With it, a benchmark on one small machine runs the real actors and network on a model of any
//! size. Rows pass through unchanged, partials and logits are zero, and routes are drawn evenly.

use std::sync::Arc;

use rand::{SeedableRng, rngs::SmallRng, seq::index::sample};

use crate::{
    cost::{BatchShape, Cost, Demand},
    device::{
        Activations, Backend, Device, ModelledClock, ResidentBackbone, ResidentHead, ResidentShard,
    },
    error::{Result, ensure},
    grouped::{ExpertDemands, LayerShard, Route, Routes, Rows},
    model::{Backbone, Batch, Boundary, Connection, Extras, Mixer, Routing, Span},
    weights::{Linear, Matrix, Shape},
};

impl Device {
    /// A stand-in for a CPU of this cost. After each call, the caller should wait for
    /// [`Device::take_modelled_time`].
    #[doc(hidden)]
    pub fn modelled(cost: Cost) -> Result<Self> {
        ensure(cost.is_sound(), format_args!("no device has {cost:?}"))?;
        Ok(Self(Arc::new(Modelled(Arc::new(ModelledClock::new(cost))))))
    }
}

struct Modelled(Arc<ModelledClock>);

impl Backend for Modelled {
    fn name(&self) -> String {
        "modelled device".into()
    }

    fn mixers(&self) -> &[&'static str] {
        Mixer::KINDS
    }

    fn progress(&self) -> u64 {
        self.0.calls()
    }

    fn load_shard(&self, shard: &LayerShard) -> Result<Box<dyn ResidentShard>> {
        Ok(Box::new(ModelledShard {
            clock: self.0.clone(),
            demands: shard.demands(),
        }))
    }

    fn load_head(&self, head: &Matrix) -> Result<Box<dyn ResidentHead>> {
        Ok(Box::new(ModelledHead {
            clock: self.0.clone(),
            shape: head.shape(),
        }))
    }

    fn new_backbone(&self) -> Box<dyn ResidentBackbone> {
        Box::new(ModelledBackbone {
            clock: self.0.clone(),
            hidden: 0,
            output: Boundary::default(),
            connections: Vec::new(),
            mixers: Vec::new(),
            routings: Vec::new(),
        })
    }

    fn modelled(&self) -> Option<&ModelledClock> {
        Some(&self.0)
    }
}

struct ModelledShard {
    clock: Arc<ModelledClock>,
    demands: ExpertDemands,
}

impl ResidentShard for ModelledShard {
    fn partial(&self, rows: &Rows, routes: &Routes) -> Result<Rows> {
        self.clock.charge(self.demands.load(routes).demand);
        Ok(Rows::zeros(rows.count(), rows.width()))
    }
}

struct ModelledHead {
    clock: Arc<ModelledClock>,
    shape: Shape,
}

impl ResidentHead for ModelledHead {
    fn logits(&self, rows: &Rows) -> Result<Rows> {
        self.clock.charge(Demand::product(self.shape, rows.count()));
        Ok(Rows::zeros(rows.count(), self.shape.rows))
    }
}

struct ModelledBackbone {
    clock: Arc<ModelledClock>,
    hidden: usize,
    /// What its last layer gives.
    output: Boundary,
    connections: Vec<Connection>,
    mixers: Vec<Mixer>,
    routings: Vec<ModelledRouting>,
}

struct ModelledRouting {
    layer: usize,
    routing: Routing,
}

impl ResidentBackbone for ModelledBackbone {
    fn push(&mut self, layer: &Backbone) -> Result<()> {
        (self.connections).extend(layer.connections().map(Connection::without_weights));
        self.hidden = layer.0.hidden;
        self.output = layer.0.output;
        if layer.0.final_norm.is_some() {
            self.output = Boundary::default();
        }
        self.mixers
            .extend(layer.held_mixers().map(Mixer::without_weights));
        self.routings
            .extend(layer.routings().map(|routing| ModelledRouting {
                layer: layer.layer(),
                routing: routing.without_weights(),
            }));
        Ok(())
    }

    fn begin(self: Arc<Self>, batch: &Batch, residual: Rows) -> Result<Box<dyn Activations>> {
        let seeds = |span: &Span| {
            let sequence = u64::from(span.pages[0]) << 32;
            (span.start..span.end()).map(move |position| sequence ^ position as u64)
        };
        let residual = match residual.width() == self.hidden {
            true => residual,
            false => Rows::zeros(residual.count(), self.hidden),
        };
        Ok(Box::new(ModelledActivations {
            backbone: self,
            spans: batch.spans.iter().map(Span::shape).collect(),
            seeds: batch.spans.iter().flat_map(seeds).collect(),
            residual,
        }))
    }
}

struct ModelledActivations {
    backbone: Arc<ModelledBackbone>,
    spans: Vec<BatchShape>,
    /// For each row, from its sequence and position, so that every rank draws the same routes.
    seeds: Vec<u64>,
    residual: Rows,
}

impl ModelledActivations {
    fn products(&self, linears: Vec<&Linear>) -> Demand {
        let product = |linear: &Linear| Demand::product(linear.weight.shape(), self.seeds.len());
        linears.into_iter().map(product).sum()
    }
}

impl Activations for ModelledActivations {
    fn mix(&mut self, mixer: usize) -> Result<()> {
        let mixer = &self.backbone.mixers[mixer];
        let mixing: Demand = self.spans.iter().map(|&span| mixer.demand(span)).sum();
        self.backbone
            .clock
            .charge(self.products(mixer.products()) + mixing);
        Ok(())
    }

    fn mixer_output(&mut self, mixer: usize) -> Result<Rows> {
        self.mix(mixer)?;
        Ok(Rows::zeros(self.residual.count(), self.residual.width()))
    }

    fn receive(&mut self, _: Extras) -> Result<()> {
        Ok(())
    }

    fn selected(&mut self) -> Result<Vec<u32>> {
        let budget = self.backbone.output.selection.map_or(0, |it| it.budget);
        Ok(vec![0; self.seeds.len() * budget])
    }

    fn read_streams(&mut self, connection: usize) -> Result<()> {
        let products = self.products(self.backbone.connections[connection].products());
        self.backbone.clock.charge_fused(products);
        Ok(())
    }

    fn write_streams(&mut self) -> Result<()> {
        Ok(())
    }

    fn divert(&mut self) -> Result<()> {
        Ok(())
    }

    fn normalize_output(&mut self, _: usize) -> Result<()> {
        Ok(())
    }

    fn keep(&mut self, rows: &[usize]) -> Result<()> {
        self.residual = self.residual.select(rows);
        self.seeds = rows.iter().map(|&row| self.seeds[row]).collect();
        Ok(())
    }

    fn route(&mut self, block: usize) -> Result<(Rows, Routes)> {
        let block = &self.backbone.routings[block];
        self.backbone
            .clock
            .charge_fused(self.products(block.routing.products()));
        Ok((self.residual.clone(), block.draw_routes(&self.seeds)?))
    }

    fn add(&mut self, _output: &Rows) -> Result<()> {
        Ok(())
    }

    fn finish(&mut self) -> Result<Rows> {
        Ok(match self.backbone.output.streams {
            1 => self.residual.clone(),
            streams => Rows::zeros(self.residual.count(), streams * self.backbone.hidden),
        })
    }
}

impl ModelledRouting {
    fn draw_routes(&self, seeds: &[u64]) -> Result<Routes> {
        let Some(router) = &self.routing.router else {
            return Ok(Routes::dense(seeds.len()));
        };
        let experts = self.routing.experts();
        let shared = experts - (router.routes_per_row() - router.top_k)..experts;
        let mut routes = Vec::new();
        for seed in seeds {
            let rng = &mut SmallRng::seed_from_u64(seed ^ (self.layer as u64) << 54);
            let chosen = sample(rng, shared.start, router.top_k)
                .into_iter()
                .chain(shared.clone());
            routes.extend(chosen.map(|expert| Route {
                expert: expert as u32,
                weight: 1.0,
            }));
        }
        Routes::new(router.routes_per_row(), routes)
    }
}

#[cfg(test)]
mod tests {
    use crate::{decoder::Standalone, *};

    const COST: Cost = Cost {
        fixed: 1e-5,
        per_byte: 1e-8,
        per_operation: 1e-8,
    };

    fn prompt(rows: usize) -> Batch {
        let pages = (0..rows.div_ceil(PAGE_TOKENS) as u32).collect();
        let span = Span {
            tokens: vec![1; rows],
            pages,
            outputs: rows,
            ..Span::default()
        };
        Batch { spans: vec![span] }
    }

    #[test]
    fn a_step_takes_what_the_cost_model_predicts() {
        let model = std::sync::Arc::new(Model::tiny(40, 0).unwrap());
        let device = Device::modelled(COST).unwrap();
        let loaded = Standalone::load(&device, &model).unwrap();
        for rows in [1, 200] {
            let logits = loaded.logits(&prompt(rows)).unwrap();
            assert_eq!(logits, Rows::zeros(rows, 40));
            let shape = BatchShape {
                rows,
                sequences: 1,
                context: rows / 2,
            };
            let mut predicted = COST.time(Demand::product(model.head.shape(), rows));
            for (index, (experts, routes)) in model.layers().enumerate() {
                predicted += COST.time(model.backbone(index, &[1.0], 0).unwrap().demand(shape));
                predicted += COST.time(experts.expected_demand(&experts.pieces(), routes, rows));
            }
            let ratio = device.take_modelled_time().as_secs_f64() / predicted;
            assert!((ratio - 1.0).abs() < 0.01, "{rows} rows: {ratio}");
        }
        assert!(device.take_modelled_time().is_zero());
    }

    #[test]
    fn routes_are_even_and_need_no_weights() {
        let mut layer = Model::tiny(40, 0).unwrap().backbone(0, &[1.0], 0).unwrap();
        let forget = |weight: Matrix| {
            let mut linear = Linear::from(weight);
            linear.forget_weights();
            linear.weight
        };
        let unreadable = layer.matrices().into_iter().map(forget).collect();
        layer = layer.with_matrices(unreadable).unwrap();
        let placer = Placer::new(Device::modelled(COST).unwrap(), PlacerOptions::default());
        assert_eq!(placer.speeds(Format::Q4_K).unwrap().in_ram, COST);
        let mut loader = placer.begin_decoder(DecoderSite::Cpu);
        loader.push(&layer).unwrap();
        let decoder = loader.finish().unwrap();
        let routes = || {
            let mut step = decoder.begin(&prompt(1000), Rows::zeros(1000, 32)).unwrap();
            assert_eq!(step.advance().unwrap(), Stop::FeedForward(0));
            step.route().unwrap().1
        };
        let drawn = routes();
        assert_eq!(drawn, routes());
        assert!(drawn.iter().all(|row| row[0].expert != row[1].expert));
        for expert in 0..4 {
            let visits = drawn.all().iter().filter(|it| it.expert == expert).count();
            assert!((440..560).contains(&visits), "expert {expert}: {visits}");
        }
    }
}
