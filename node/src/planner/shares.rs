//! Given which ranks work together, how much each gets: of the layers, the heads and the experts.

use std::ops::Range;

use partita_engine::{Backbone, BatchShape, Cost, Demand, Division, ExpertCut, Model};

use super::{
    Layout, Member, Problem,
    fill::{Vessel, fill},
    forecast::{ANSWER_TOKENS, DECODING, PREFILL_STEPS, PREFILLING},
    layout::StageLayout,
    memory::Room,
};
use crate::protocol::{Address, Precision};

/// The ranks of one stage. The first `members` hold heads, and all may hold experts.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Group {
    pub ranks: Vec<Address>,
    pub members: usize,
}

/// How layers are divided among stages whose shares the user has left open.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Balance {
    /// All stages take equally long, which suits prompts and many users.
    Even,
    /// The fastest stages are filled first, which suits one answer.
    FastestFirst,
}

/// Some work of the request that plans are chosen for.
#[derive(Clone, Copy)]
struct Load {
    decoding: Demand,
    prefilling: Demand,
}

impl Load {
    fn of(demand: impl Fn(BatchShape) -> Demand) -> Self {
        Self {
            decoding: demand(DECODING),
            prefilling: demand(PREFILLING),
        }
    }

    fn seconds(&self, cost: Cost) -> f64 {
        (ANSWER_TOKENS * cost.time(self.decoding) + PREFILL_STEPS * cost.time(self.prefilling))
            .max(1e-9)
    }
}

pub(super) struct Sharer<'a> {
    problem: &'a Problem,
    rooms: &'a [Room],
    experts: Load,
    backbone: Load,
}

impl<'a> Sharer<'a> {
    pub(super) fn new(problem: &'a Problem, rooms: &'a [Room]) -> Self {
        let blocks = 0..problem.workload.layers().len();
        let experts = Load::of(|shape| {
            blocks
                .clone()
                .map(|it| problem.expert_demand(it, shape.rows))
                .sum()
        });
        let backbone = Load::of(|shape| problem.backbones.iter().map(|it| it.demand(shape)).sum());
        Self {
            problem,
            rooms,
            experts,
            backbone,
        }
    }

    /// The time that a rank would need for the whole model, were its memory no limit.
    pub(super) fn seconds_alone(&self, rank: Address) -> f64 {
        let speeds = self.problem.speeds(rank);
        let on_gpu =
            (self.rooms[rank].gpu as f64 / self.problem.workload.total_bytes() as f64).min(1.0);
        let fastest = self.problem.backbone_cost(rank);
        self.backbone.seconds(fastest)
            + on_gpu * self.experts.seconds(fastest)
            + (1.0 - on_gpu) * self.experts.seconds(speeds.in_ram)
    }

    /// Each rank's part of all that `ranks` hold, where the user has given one.
    pub(super) fn given(&self, ranks: &[Address]) -> Vec<Option<f64>> {
        let shares = ranks.iter().map(|&rank| self.problem.ranks[rank].share);
        let total: f64 = shares.clone().map(|share| share.unwrap_or(1.0)).sum();
        shares
            .map(|share| {
                if total > 0.0 {
                    Some(share? / total)
                } else {
                    Some(1.0 / ranks.len() as f64)
                }
            })
            .collect()
    }

    /// Every rank's share of `bytes` of experts that `leader` hands out. Of `ranks`, those with a
    /// given share get it, those that are `open` divide the rest, and the others get nothing.
    pub(super) fn experts(
        &self,
        leader: Address,
        ranks: &[Address],
        open: &[Address],
        bytes: u64,
        rooms: &[Room],
    ) -> Option<Vec<f64>> {
        let mut shares = vec![0.0; self.problem.ranks.len()];
        for (&rank, given) in ranks.iter().zip(self.given(ranks)) {
            shares[rank] = given.unwrap_or(0.0);
        }
        if !open.is_empty() {
            let vessels: Vec<_> = open
                .iter()
                .flat_map(|&rank| self.vessels(leader, rank, bytes, rooms[rank]))
                .collect();
            let amounts = fill(1.0 - shares.iter().sum::<f64>(), &vessels)?;
            for (&rank, amounts) in open.iter().zip(amounts.chunks(2)) {
                shares[rank] = amounts.iter().sum();
            }
        }
        shares.iter().any(|&share| share > 0.0).then_some(shares)
    }

    /// A rank's time as two lines in its share of experts: while they fit on its GPU, then in RAM.
    pub(super) fn vessels(
        &self,
        leader: Address,
        rank: Address,
        bytes: u64,
        room: Room,
    ) -> [Vessel; 2] {
        let problem = self.problem;
        let row = |rows: usize| {
            let precision = Precision::of_rows(Precision::is_exact(&problem.workload), rows);
            2.0 * problem.hop(leader, rank, rows as f64 * problem.row_bytes(precision))
        };
        let travel = ANSWER_TOKENS * row(1) + PREFILL_STEPS * row(PREFILLING.rows);
        // The leader attends to one half of a prompt while the others work on the other.
        let attention = PREFILL_STEPS * problem.backbone_cost(rank).time(self.backbone.prefilling);
        let base = problem.workload.layers().len() as f64 * travel
            + if rank == leader { attention } else { 0.0 };
        let (on_gpu, bytes) = (room.gpu.min(room.total), bytes.max(1) as f64);
        let first = Vessel {
            base,
            slope: self.experts.seconds(problem.backbone_cost(rank)),
            room: on_gpu as f64 / bytes,
        };
        let second = Vessel {
            base: first.level(first.room.min(1.0)),
            slope: self.experts.seconds(problem.speeds(rank).in_ram),
            room: (room.total - on_gpu) as f64 / bytes,
        };
        [first, second]
    }

    /// A stage for each of `groups`, or `None` if they have too little memory. The output head goes
    /// to the rank `head`, or else with the last stage's experts.
    pub(super) fn layout(
        &self,
        model: &Model,
        groups: &[Group],
        balance: Balance,
        cut: ExpertCut,
        head: Option<Address>,
    ) -> Option<Layout> {
        let problem = self.problem;
        let mut rooms = self.rooms.to_vec();
        if let Some(rank) = head {
            rooms[rank].total = rooms[rank].total.checked_sub(problem.head_bytes())?;
        }
        let cache = problem.least_cache(model) as f64
            / (model.page_bytes() + model.state_bytes()).max(1) as f64;
        let backbone = |it: &Backbone| {
            it.weight_bytes() + (cache * (it.page_bytes() + it.state_bytes()) as f64) as u64
        };
        let backbones: Vec<_> = problem.backbones.iter().map(backbone).collect();
        let experts = |layers: Range<usize>| {
            let ends = layers.end == backbones.len() && head.is_none();
            problem.unit_bytes(problem.feed_forwards(layers))
                + if ends { problem.head_bytes() } else { 0 }
        };
        let sizes: Vec<_> = (0..backbones.len())
            .map(|layer| backbones[layer] + experts(layer..layer + 1))
            .collect();
        let room = |group: &Group| {
            group
                .ranks
                .iter()
                .fold(0u64, |sum, &rank| sum.saturating_add(rooms[rank].total))
        };
        let group_rooms: Vec<_> = groups.iter().map(room).collect();
        let parts = self.parts(groups, &group_rooms, sizes.iter().sum(), balance)?;

        let mut stages = Vec::new();
        for (group, layers) in groups.iter().zip(cut_layers(&sizes, &parts, &group_rooms)?) {
            let members = self.members(model, &group.ranks[..group.members]);
            let backbone: u64 = backbones[layers.clone()].iter().sum();
            let units: f64 = members.iter().map(|member| member.heads).sum();
            for member in &members {
                let room = &mut rooms[member.rank];
                let bytes = (backbone as f64 * member.heads / units) as u64;
                *room = Room {
                    total: room.total.saturating_sub(bytes),
                    gpu: room.gpu.saturating_sub(bytes),
                };
            }
            let shares = self.group_shares(group, experts(layers.clone()), &rooms)?;
            stages.push(StageLayout {
                layers,
                members,
                experts: Division {
                    shares,
                    split: cut,
                    head,
                },
            });
        }
        Some(Layout { stages })
    }

    /// Each group's part of the layers.
    fn parts(
        &self,
        groups: &[Group],
        rooms: &[u64],
        bytes: u64,
        balance: Balance,
    ) -> Option<Vec<f64>> {
        let ranks: Vec<_> = groups
            .iter()
            .flat_map(|group| group.ranks.clone())
            .collect();
        let mut given = self.given(&ranks).into_iter();
        let given = groups
            .iter()
            .map(|group| given.by_ref().take(group.ranks.len()).collect::<Vec<_>>());
        let given: Vec<Option<f64>> = given.map(|shares| shares.into_iter().sum()).collect();
        let vessel = |((group, room), given): ((&Group, &u64), &Option<f64>)| {
            let seconds = 1.0
                / group
                    .ranks
                    .iter()
                    .map(|&rank| self.seconds_alone(rank).recip())
                    .sum::<f64>();
            let room = if given.is_some() {
                0.0
            } else {
                *room as f64 / bytes as f64
            };
            match balance {
                Balance::Even => Vessel {
                    base: 0.0,
                    slope: seconds,
                    room,
                },
                Balance::FastestFirst => Vessel {
                    base: seconds,
                    slope: seconds / 1000.0,
                    room,
                },
            }
        };
        let vessels: Vec<_> = groups.iter().zip(rooms).zip(&given).map(vessel).collect();
        let rest = if given.contains(&None) {
            1.0 - given.iter().flatten().sum::<f64>()
        } else {
            0.0
        };
        let amounts = fill(rest, &vessels)?;
        Some(
            given
                .iter()
                .zip(amounts)
                .map(|(given, amount)| given.unwrap_or(amount))
                .collect(),
        )
    }

    /// Each of `ranks` gets a whole number of heads, so that no layer is cut worse than another.
    fn members(&self, model: &Model, ranks: &[Address]) -> Vec<Member> {
        let speed = |&rank: &Address| {
            self.backbone
                .seconds(self.problem.backbone_cost(rank))
                .recip()
        };
        let weights = self.given(ranks).into_iter().collect::<Option<Vec<_>>>();
        let weights = weights.unwrap_or_else(|| ranks.iter().map(speed).collect());
        let mut members: Vec<_> = ranks
            .iter()
            .map(|&rank| Member { rank, heads: 1.0 })
            .collect();
        for _ in ranks.len()..if ranks.len() > 1 {
            model.head_units()
        } else {
            0
        } {
            let end_with_one_more = |&index: &usize| (members[index].heads + 1.0) / weights[index];
            let next = (0..ranks.len())
                .min_by(|a, b| end_with_one_more(a).total_cmp(&end_with_one_more(b)));
            members[next.unwrap_or(0)].heads += 1.0;
        }
        members
    }

    fn group_shares(&self, group: &Group, bytes: u64, rooms: &[Room]) -> Option<Vec<f64>> {
        let mut shares = vec![0.0; self.problem.ranks.len()];
        if let [only] = group.ranks[..] {
            shares[only] = 1.0;
            return Some(shares);
        }
        let is_open = |rank: &Address| self.problem.ranks[*rank].share.is_none();
        let open: Vec<_> = group.ranks.iter().copied().filter(is_open).collect();
        if group.members == 1 || open.len() < group.ranks.len() {
            return self.experts(group.ranks[0], &group.ranks, &open, bytes, rooms);
        }
        // Every member has the rows already, so only the speed of its devices counts.
        let vessels: Vec<_> = open
            .iter()
            .flat_map(|&rank| self.member_vessels(rank, bytes, rooms[rank]))
            .collect();
        for (&rank, amounts) in open.iter().zip(fill(1.0, &vessels)?.chunks(2)) {
            shares[rank] = amounts.iter().sum();
        }
        Some(shares)
    }

    fn member_vessels(&self, rank: Address, bytes: u64, room: Room) -> [Vessel; 2] {
        let vessels = self.vessels(rank, rank, bytes, room);
        vessels.map(|vessel| Vessel {
            base: vessel.base - vessels[0].base,
            ..vessel
        })
    }
}

/// Cuts layers of these `sizes` into a run for each stage, as near to its part as its room allows.
fn cut_layers(sizes: &[u64], parts: &[f64], rooms: &[u64]) -> Option<Vec<Range<usize>>> {
    let mut before = vec![0];
    sizes
        .iter()
        .for_each(|size| before.push(before[before.len() - 1] + size));
    let total = before[sizes.len()];

    // Each stage must end late enough for those behind it to hold the rest.
    let mut earliest_ends = vec![sizes.len(); parts.len()];
    for stage in (1..parts.len()).rev() {
        let end = earliest_ends[stage];
        earliest_ends[stage - 1] =
            before.partition_point(|&it| before[end] - it.min(before[end]) > rooms[stage]);
    }
    let (mut runs, mut start, mut wanted) = (Vec::new(), 0, 0.0);
    for stage in 0..parts.len() {
        wanted += parts[stage] * total as f64;
        let ends = earliest_ends[stage].max(start + 1)
            ..=sizes.len().checked_sub(parts.len() - 1 - stage)?;
        let miss = |&end: &usize| (before[end] as f64 - wanted).abs();
        let end = ends
            .filter(|&end| before[end] - before[start] <= rooms[stage])
            .min_by(|a, b| miss(a).total_cmp(&miss(b)))?;
        runs.push(start..end);
        start = end;
    }
    Some(runs)
}
