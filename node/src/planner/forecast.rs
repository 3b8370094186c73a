//! How long a layout takes to decode a token and to read a prompt. What each piece of work asks of a
//! device, and what that costs, come from the engine; this adds who waits for whom.

use partita_engine::{Backbone, BatchShape, Cost, Demand};

use super::{
    Capacity, Layout, Problem,
    layout::StageLayout,
    memory::Room,
    routes::{Dealing, slices_per_expert},
};
use crate::{
    Result,
    limits::{HALVING_ROWS, SCATTER_ROWS},
    protocol::{Address, Precision},
};

/// The request that plans are chosen for.
const PROMPT_TOKENS: usize = 2048;
pub(super) const ANSWER_TOKENS: f64 = 256.0;

/// The step that stands for all of that request's answer.
pub(super) const DECODING: BatchShape = BatchShape {
    rows: 1,
    sequences: 1,
    context: PROMPT_TOKENS,
};

/// The step that stands for all of its prompt, and how many such steps there are.
pub(super) const PREFILLING: BatchShape = BatchShape {
    rows: 512,
    sequences: 1,
    context: PROMPT_TOKENS / 2,
};
pub(super) const PREFILL_STEPS: f64 = (PROMPT_TOKENS / PREFILLING.rows) as f64;

/// The prompt for which predictions are quoted.
pub(crate) const QUOTED_PROMPT: usize = 512;

/// What a rank's one network thread spends on each further message, however small.
const MESSAGE_SECONDS: f64 = 10e-6;

/// Predicted seconds.
#[derive(Clone, Debug)]
pub(crate) struct Forecast {
    pub seconds: f64,
    /// The time that each address's devices are busy.
    pub busy: Vec<f64>,
}

pub(super) struct Forecaster<'a> {
    problem: &'a Problem,
    layout: &'a Layout,
    capacity: Option<Capacity>,
    /// The part of each address's experts that lies on its GPU.
    on_gpu: Vec<f64>,
}

/// One batch on its way through the pipeline.
struct Pass {
    total: f64,
    /// The slowest stage or link, which sets the pace of a long prompt.
    slowest: f64,
    busy: Vec<f64>,
}

/// Part of a step, as the rank that leads it sees it.
#[derive(Clone, Copy, Default)]
struct Time {
    /// Until the slowest rank is done, if rows took no time to travel.
    computing: f64,
    travelling: f64,
}

impl Problem {
    /// The time to decode one token after `context` others.
    pub(crate) fn forecast_decode(&self, layout: &Layout, context: usize) -> Result<Forecast> {
        Ok(self.forecaster(layout)?.decode(context))
    }

    pub(crate) fn forecast_prefill(&self, layout: &Layout, tokens: usize) -> Result<Forecast> {
        Ok(self.forecaster(layout)?.prefill(tokens))
    }

    fn forecaster<'a>(&'a self, layout: &'a Layout) -> Result<Forecaster<'a>> {
        Ok(match self.workload.model() {
            Some(model) if !layout.is_central(self.home.address) => Forecaster::new(
                self,
                layout,
                Some(self.wanted_capacity(model)?),
                &self.staged_rooms(model)?,
            ),
            _ => {
                let memory = self.central_memory()?;
                Forecaster::new(self, layout, memory.capacity, &memory.rooms)
            }
        })
    }

    pub(super) fn row_bytes(&self, precision: Precision) -> f64 {
        let hidden = self
            .workload
            .layers()
            .first()
            .map_or(0, |(layer, _)| layer.hidden());
        precision.row_bytes(hidden) as f64
    }

    /// The time for `bytes` to get from one rank to another.
    pub(super) fn hop(&self, from: Address, to: Address, bytes: f64) -> f64 {
        self.link(from, to).map_or(0.0, |link| {
            link.round_trip.as_secs_f64() / 2.0 + bytes / link.bytes_per_second
        })
    }

    /// The time that a message keeps its sender's port from the next.
    fn sending(&self, from: Address, to: Address, bytes: f64) -> f64 {
        self.link(from, to)
            .map_or(0.0, |link| MESSAGE_SECONDS + bytes / link.bytes_per_second)
    }

    pub(super) fn expert_demand(&self, block: usize, rows: usize) -> Demand {
        let (layer, routes) = &self.workload.layers()[block];
        layer.expected_demand(&layer.pieces(), *routes, rows)
    }

    /// A rank's cost for a backbone, which goes on its GPU first.
    pub(super) fn backbone_cost(&self, rank: Address) -> Cost {
        let speeds = self.speeds(rank);
        speeds.on_gpu.unwrap_or(speeds.in_ram)
    }
}

impl<'a> Forecaster<'a> {
    pub(super) fn new(
        problem: &'a Problem,
        layout: &'a Layout,
        capacity: Option<Capacity>,
        rooms: &[Room],
    ) -> Self {
        let mut experts = vec![0.0; rooms.len()];
        let mut gpu = Vec::from_iter(rooms.iter().map(|it| it.gpu as f64));
        for stage in &layout.stages {
            let bytes = problem.unit_bytes(problem.feed_forwards(stage.layers.clone())) as f64;
            stage
                .holders()
                .for_each(|(rank, share)| experts[rank] += share * bytes);
            if !layout.is_central(problem.home.address) {
                let backbone: u64 = problem.backbones[stage.layers.clone()]
                    .iter()
                    .map(Backbone::weight_bytes)
                    .sum();
                stage
                    .members
                    .iter()
                    .for_each(|it| gpu[it.rank] -= stage.heads_of(it.rank) * backbone as f64);
            }
        }
        let on_gpu = gpu
            .iter()
            .zip(experts)
            .map(|(gpu, experts)| (gpu / f64::max(experts, 1.0)).clamp(0.0, 1.0));
        Self {
            problem,
            layout,
            capacity,
            on_gpu: on_gpu.collect(),
        }
    }

    /// The time of the request that plans are chosen for.
    pub(super) fn request_seconds(&self) -> f64 {
        self.prefill(PROMPT_TOKENS).seconds + ANSWER_TOKENS * self.decode(DECODING.context).seconds
    }

    fn decode(&self, context: usize) -> Forecast {
        let Pass { total, busy, .. } = self.pass(BatchShape {
            context,
            ..DECODING
        });
        Forecast {
            seconds: total,
            busy,
        }
    }

    fn prefill(&self, tokens: usize) -> Forecast {
        let stages = &self.layout.stages;
        let on_gpu = stages
            .iter()
            .all(|stage| self.problem.info(stage.leader()).gpu.is_some());
        let rows = self
            .capacity
            .map_or(tokens, |it| {
                it.pipelined_chunk(tokens, stages.len(), on_gpu)
            })
            .min(tokens);
        let steps = tokens as f64 / rows as f64;
        let pass = self.pass(BatchShape {
            rows,
            sequences: 1,
            context: tokens / 2,
        });
        let pace = if stages.len() > 1 {
            pass.slowest
        } else {
            pass.total
        };
        Forecast {
            seconds: pass.total + (steps - 1.0) * pace,
            busy: pass.busy.iter().map(|it| it * steps).collect(),
        }
    }

    fn pass(&self, shape: BatchShape) -> Pass {
        let problem = self.problem;
        let mut pass = Pass {
            total: 0.0,
            slowest: 0.0,
            busy: vec![0.0; self.on_gpu.len()],
        };
        let mut sender = problem.home.address;
        for stage in &self.layout.stages {
            let first = problem.backbones.get(stage.layers.start);
            let precision = self.precision(shape.rows);
            let row = first.map(|layer| precision.row_bytes(layer.input_width()) as f64);
            let bytes = shape.rows as f64 * row.unwrap_or_else(|| problem.row_bytes(precision));
            let members = stage.members.iter().map(|member| member.rank);
            let arrival = self.to_all(sender, members, bytes);
            let seconds = self.stage(stage, shape, &mut pass.busy);
            pass.total += arrival + seconds;
            pass.slowest = pass.slowest.max(arrival).max(seconds);
            sender = stage.leader();
        }
        pass.total += self.head(&mut pass.busy);
        pass
    }

    fn precision(&self, rows: usize) -> Precision {
        Precision::of_rows(Precision::is_exact(&self.problem.workload), rows)
    }

    /// The time until all `recipients` have `bytes` from `sender`, whose port sends them in turn.
    fn to_all(
        &self,
        sender: Address,
        recipients: impl Iterator<Item = Address>,
        bytes: f64,
    ) -> f64 {
        let (mut queue, mut last) = (0.0, 0.0f64);
        for recipient in recipients {
            last = last.max(queue + self.problem.hop(sender, recipient, bytes));
            queue += self.problem.sending(sender, recipient, bytes);
        }
        last
    }

    fn stage(&self, stage: &StageLayout, shape: BatchShape, busy: &mut [f64]) -> f64 {
        let exchanges =
            stage.members.len() > 1 || stage.holders().any(|(rank, _)| rank != stage.leader());
        let halves = if exchanges && shape.rows >= HALVING_ROWS {
            2
        } else {
            1
        };
        let shape = BatchShape {
            rows: shape.rows / halves,
            ..shape
        };
        let mut work = vec![0.0; busy.len()];
        let all_reduce = self.all_reduce(stage, shape.rows);
        let mut seconds = 0.0;
        let mut travelling = 0.0;
        for layer in &self.problem.backbones[stage.layers.clone()] {
            seconds +=
                self.mixers(stage, layer, shape, &mut work) + layer.mixers() as f64 * all_reduce;
            travelling += layer.mixers() as f64 * all_reduce;
        }
        for block in self.problem.feed_forwards(stage.layers.clone()) {
            let time = self.feed_forward(stage, block, shape.rows, exchanges, &mut work);
            seconds += time.computing + time.travelling + all_reduce;
            travelling += time.travelling + all_reduce;
        }
        busy.iter_mut()
            .zip(&work)
            .for_each(|(busy, work)| *busy += halves as f64 * work);
        // One half is computed while the other travels, or is with the other ranks.
        let busiest = work.into_iter().fold(travelling, f64::max);
        let in_step = if stage.members.len() > 1 {
            seconds - travelling
        } else {
            0.0
        };
        seconds.max(halves as f64 * busiest.max(in_step))
    }

    fn mixers(
        &self,
        stage: &StageLayout,
        layer: &Backbone,
        shape: BatchShape,
        work: &mut [f64],
    ) -> f64 {
        let (demand, mut slowest) = (layer.demand(shape), 0.0f64);
        for member in &stage.members {
            let cost = self.problem.backbone_cost(member.rank);
            let calls = if stage.members.len() > 1 {
                layer.mixers() as f64
            } else {
                0.0
            };
            let seconds =
                cost.time(demand * stage.heads_of(member.rank)) + (calls - 1.0) * cost.fixed;
            work[member.rank] += seconds;
            slowest = slowest.max(seconds);
        }
        slowest
    }

    fn feed_forward(
        &self,
        stage: &StageLayout,
        block: usize,
        rows: usize,
        exchanges: bool,
        work: &mut [f64],
    ) -> Time {
        let (layer, routes) = &self.problem.workload.layers()[block];
        let (demand, leader) = (self.problem.expert_demand(block, rows), stage.leader());
        let dealing = Dealing {
            slices: slices_per_expert(layer, stage.experts.split),
            routes: *routes,
            rows,
            holders: stage.holders().count(),
        };
        let (mut time, mut last, mut queue) = (Time::default(), 0.0f64, 0.0);
        for (rank, share) in stage.holders() {
            let mut seconds = self.expert_seconds(rank, demand * share);
            if !exchanges && self.on_gpu[rank] == 1.0 {
                // The block joins the decoder's own commands, and nobody waits for it.
                seconds -= self.problem.backbone_cost(rank).fixed;
            }
            work[rank] += seconds;
            seconds *= dealing.imbalance(share);
            time.computing = time.computing.max(seconds);
            if stage.heads_of(rank) == 0.0 {
                let bytes = rows as f64
                    * dealing.visits(share)
                    * self.problem.row_bytes(self.precision(rows));
                seconds += queue + 2.0 * self.problem.hop(leader, rank, bytes);
                queue += self.problem.sending(leader, rank, bytes);
            }
            last = last.max(seconds);
        }
        Time {
            travelling: last - time.computing,
            ..time
        }
    }

    fn expert_seconds(&self, rank: Address, demand: Demand) -> f64 {
        let (speeds, on_gpu) = (self.problem.speeds(rank), self.on_gpu[rank]);
        on_gpu * speeds.on_gpu.unwrap_or(speeds.in_ram).time(demand)
            + (1.0 - on_gpu) * speeds.in_ram.time(demand)
    }

    fn all_reduce(&self, stage: &StageLayout, rows: usize) -> f64 {
        let members = stage.members.iter().map(|member| member.rank);
        let precision = Precision::of_all_reduce(Precision::is_exact(&self.problem.workload));
        let bytes = rows as f64 * self.problem.row_bytes(precision);
        let scatters = members.len() > 2 && rows >= SCATTER_ROWS;
        let (rounds, bytes) = if scatters {
            (2.0, bytes / members.len() as f64)
        } else {
            (1.0, bytes)
        };
        rounds
            * members
                .clone()
                .map(|rank| self.to_all(rank, members.clone(), bytes))
                .fold(0.0, f64::max)
    }

    /// From the last stage's end until the coordinator has one row of logits.
    fn head(&self, busy: &mut [f64]) -> f64 {
        let problem = self.problem;
        let (Some(model), Some(last)) = (problem.workload.model(), self.layout.stages.last())
        else {
            return 0.0;
        };
        let (home, row) = (problem.home.address, problem.row_bytes(Precision::Full));
        let operations = 2.0 * (model.hidden() * model.vocabulary()) as f64;
        let demand = Demand {
            bytes: problem.head_bytes() as f64,
            operations,
        };
        let holders: Vec<_> = last
            .experts
            .head
            .map_or_else(|| last.holders().collect(), |rank| vec![(rank, 1.0)]);
        let is_with_stage = holders == [(last.leader(), 1.0)];
        let (mut end, mut queue) = (0.0f64, 0.0);
        for (rank, share) in holders {
            let seconds = self.expert_seconds(rank, demand * share);
            let logits = 4.0 * share * model.vocabulary() as f64;
            busy[rank] += seconds;
            let asking = if is_with_stage {
                0.0
            } else {
                problem.hop(last.leader(), home, row) + problem.hop(home, rank, row)
            };
            end = end.max(asking + seconds + queue + problem.hop(rank, home, logits));
            queue += problem.sending(home, rank, logits);
        }
        end
    }
}
