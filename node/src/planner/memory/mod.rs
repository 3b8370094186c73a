//! The memory plan: how large the KV cache and the steps may be, which device each backbone lies
//! on, and what that leaves each rank for experts.
//!
//! Where attention stays with the coordinator, the cache is sized first, from that machine's free
//! memory. Otherwise the weights are placed first, and the cache takes what they leave.

mod rooms;
mod sites;

use partita_engine::{Backbone, MAX_STEP_ROWS, Model};
pub(crate) use rooms::Room;
use sites::{Sites, Taken, gpu_budget, ram_bytes};

use super::{Capacity, Layout, Limits, Problem, StagePlan, layout::StageLayout};
use crate::{Result, protocol::Address};

/// A GPU needs this many rows to give each expert full tiles.
const GPU_CHUNK: usize = 2048;

/// Experts that stream through a GPU do so once a step, which should bring each so many rows.
const STREAMED_ROWS: usize = 128;

/// Steps are shortened to this, and no further, to fit a GPU.
const LEAST_CHUNK: usize = 16;

/// The coordinator's GPU holds a cache of at least so many tokens, unless the user has set a limit.
const LEAST_GPU_CONTEXT: usize = 4096;

/// A rank with heads leaves room for at least so many tokens, unless the user has set a limit.
const LEAST_CONTEXT: usize = 2048;

pub(super) struct MemoryPlan {
    /// `None` without a model.
    pub capacity: Option<Capacity>,
    /// A stage of the layout becomes two if only some of its layers fit on a GPU.
    pub stages: Vec<StagePlan>,
    /// What each address has for experts and the output head.
    pub rooms: Vec<Room>,
}

/// One member's part of a stage.
struct Slice {
    rank: Address,
    layers: Vec<Backbone>,
    weights: u64,
    /// Its part of the whole model's cache, from 0 to 1.
    cache_part: f64,
}

impl Problem {
    /// For attention on the coordinator. A bound on its own rank's memory is for experts alone.
    pub(super) fn central_memory(&self) -> Result<MemoryPlan> {
        let (home, info) = (self.home.address, &self.home.info);
        let Some(model) = self.workload.model() else {
            let rooms = self.rooms(Taken::default(), |_, gpu| {
                gpu.step_bytes(&self.workload, MAX_STEP_ROWS, false)
            });
            return Ok(MemoryPlan {
                capacity: None,
                stages: Vec::new(),
                rooms,
            });
        };
        let experts = if self.ranks.get(home).is_some_and(|rank| !rank.is_vacant) {
            self.workload.total_bytes()
        } else {
            0
        };
        let weights = experts + model.backbone_bytes() as u64;
        let mut limits = self.preferences.limits;
        let mut on_gpu = None;
        if let Some(budget) = gpu_budget(info) {
            limits.chunk = limits.chunk.or(Some(GPU_CHUNK));
            let free = if budget.0 == u64::MAX {
                info.memory
            } else {
                budget.usable()
            };
            let with_limits = |limits| -> Result<_> {
                let capacity =
                    self.with_steps_that_fit(cache_on_gpu(model, limits, free, weights)?, [home]);
                let steps = budget.step_bytes(&self.workload, capacity.rows(), true);
                let room = budget.usable().saturating_sub(steps);
                let mut sites = self.sites(home, &self.backbones, capacity, room, experts, true);
                sites.taken.gpu += steps;
                Ok((capacity, sites))
            };
            let (mut capacity, mut sites) = with_limits(limits)?;
            let streams = weights > budget.usable() && self.present().eq([home]);
            if streams && self.preferences.limits.chunk.is_none() {
                let wanted = (STREAMED_ROWS * capacity.sparsity).next_power_of_two();
                let chunk = Some(wanted.clamp(GPU_CHUNK, MAX_STEP_ROWS));
                // Longer steps are not worth any of the decoder's place.
                let longer = with_limits(Limits { chunk, ..limits });
                if let Some(longer) = longer.ok().filter(|it| it.1.on_gpu == self.layer_count()) {
                    (capacity, sites) = longer;
                }
            }
            on_gpu = (sites.on_gpu > 0).then_some((capacity, sites));
        }
        let (capacity, sites) = match on_gpu {
            Some(found) => found,
            None => {
                let capacity = Capacity::new(model, limits, info.memory, weights)?;
                let capacity = self.with_steps_that_fit(capacity, []);
                (
                    capacity,
                    self.sites(home, &self.backbones, capacity, 0, experts, false),
                )
            }
        };
        let rooms = self.rooms(sites.taken, |rank, gpu| {
            match rank == home && sites.on_gpu > 0 {
                true => 0,
                false => gpu.step_bytes(&self.workload, capacity.rows(), false),
            }
        });
        let stages = sites.into_stages(0..self.layer_count(), home);
        Ok(MemoryPlan {
            capacity: Some(capacity),
            stages,
            rooms,
        })
    }

    /// What each address has for weights and cache together, where any rank may hold heads.
    pub(super) fn staged_rooms(&self, model: &Model) -> Result<Vec<Room>> {
        let rows = self.wanted_capacity(model)?.rows();
        Ok(self.rooms(Taken::default(), |_, gpu| {
            gpu.step_bytes(&self.workload, rows, true)
        }))
    }

    /// The KV memory that a layout must leave over all its stages.
    pub(super) fn least_cache(&self, model: &Model) -> u64 {
        let limits = self.preferences.limits;
        let context = limits.context.unwrap_or(model.context().min(LEAST_CONTEXT));
        Capacity::bytes_for(model, context).min(limits.kv_memory.unwrap_or(u64::MAX))
    }

    /// For any other layout, whose ranks hold `experts` bytes each.
    pub(super) fn staged_memory(
        &self,
        model: &Model,
        layout: &Layout,
        experts: &[u64],
    ) -> Result<MemoryPlan> {
        let mut rooms = self.staged_rooms(model)?;
        let slices = layout.stages.iter().map(|stage| slices(model, stage));
        let slices = slices.collect::<Result<Vec<_>>>()?;
        let mut cache_room = u64::MAX;
        for slice in slices.iter().flatten() {
            let room = self.cache_room(model, slice, rooms[slice.rank], experts[slice.rank])?;
            cache_room = cache_room.min(room);
        }
        let capacity = self.capacity_within(model, cache_room)?;

        let mut stages = Vec::new();
        for (stage, slices) in layout.stages.iter().zip(&slices) {
            let mut all_sites = Vec::new();
            for Slice { rank, layers, .. } in slices {
                let room = &mut rooms[*rank];
                let sites = self.sites(
                    *rank,
                    layers,
                    capacity,
                    room.gpu,
                    experts[*rank],
                    slices.len() == 1,
                );
                room.total = room.total.saturating_sub(ram_bytes(layers, capacity));
                room.gpu -= sites.taken.gpu;
                all_sites.push(sites);
            }
            match <[Sites; 1]>::try_from(all_sites) {
                Ok([only]) => stages.extend(only.into_stages(stage.layers.clone(), stage.leader())),
                Err(all) => stages.push(StagePlan {
                    layers: stage.layers.clone(),
                    members: stage.members.clone(),
                    sites: all.iter().map(|sites| sites.site).collect(),
                }),
            }
        }
        Ok(MemoryPlan {
            capacity: Some(capacity),
            stages,
            rooms,
        })
    }

    /// The largest cache of the whole model whose part fits beside a member's weights.
    fn cache_room(&self, model: &Model, slice: &Slice, room: Room, experts: u64) -> Result<u64> {
        let least = (self.least_cache(model) as f64 * slice.cache_part).ceil() as u64;
        let needed = slice.weights + experts + least;
        if needed > room.total {
            let what = format!(
                "the share of rank {}, with its KV cache, takes",
                self.name(slice.rank)
            );
            return Err(self.refusal(what, needed, room.total));
        }
        let mut left = room.total - slice.weights - experts;
        // A GPU pads what it holds.
        if let Some(on_gpu) = (room.gpu / 10 * 9)
            .checked_sub(slice.weights)
            .filter(|&it| it >= least)
        {
            left = left.min(on_gpu.saturating_sub(experts).max(on_gpu / 4).max(least));
        }
        Ok(if slice.cache_part > 0.0 {
            (left as f64 / slice.cache_part) as u64
        } else {
            u64::MAX
        })
    }

    /// The capacity where memory is plentiful.
    pub(super) fn wanted_capacity(&self, model: &Model) -> Result<Capacity> {
        let mut limits = self.preferences.limits;
        // Over a network shorter steps are better, as one travels while the next is computed.
        let is_local_gpu =
            |rank| self.info(rank).gpu.is_some() && self.link(self.home.address, rank).is_none();
        if self.present().all(is_local_gpu) {
            limits.chunk = limits.chunk.or(Some(GPU_CHUNK));
        }
        let capacity = Capacity::new(model, limits, u64::MAX, 0)?;
        Ok(self.with_steps_that_fit(capacity, self.present()))
    }

    /// By default the cache takes half of `room`, or more if one whole context needs it.
    fn capacity_within(&self, model: &Model, room: u64) -> Result<Capacity> {
        let (wanted, limits) = (self.wanted_capacity(model)?, self.preferences.limits);
        let usual = wanted
            .bytes
            .min(Capacity::bytes_for(model, wanted.context).max(room / 2));
        let kv_memory = Some(limits.kv_memory.unwrap_or(usual).min(room));
        let capacity = Capacity::new(
            model,
            Limits {
                kv_memory,
                ..limits
            },
            room,
            0,
        )?;
        Ok(Capacity {
            chunk: wanted.chunk,
            sequences: capacity.sequences.min(wanted.sequences),
            ..capacity
        })
    }

    /// `capacity` with steps that every rank takes, and whose temporaries fill at most a quarter of
    /// the GPU of each of the `members`.
    fn with_steps_that_fit(
        &self,
        mut capacity: Capacity,
        members: impl IntoIterator<Item = Address>,
    ) -> Capacity {
        let halve = |capacity: &mut Capacity, least: usize| {
            capacity.chunk = least.max(capacity.chunk.next_power_of_two() / 2);
            capacity.sequences = capacity.sequences.min(capacity.chunk);
        };
        let max_rows = self.present().map(|rank| self.info(rank).max_rows).min();
        while capacity.chunk > 1 && max_rows.is_some_and(|most| capacity.rows() > most) {
            halve(&mut capacity, 1);
        }
        for budget in members
            .into_iter()
            .filter_map(|rank| gpu_budget(self.info(rank)))
        {
            while capacity.chunk > LEAST_CHUNK
                && budget.step_bytes(&self.workload, capacity.rows(), true) > budget.0 / 4
            {
                halve(&mut capacity, LEAST_CHUNK);
            }
        }
        capacity
    }
}

fn slices(model: &Model, stage: &StageLayout) -> Result<Vec<Slice>> {
    let shares: Vec<_> = stage.members.iter().map(|member| member.heads).collect();
    let mut slices = Vec::new();
    for (index, member) in stage.members.iter().enumerate() {
        let layers = stage
            .layers
            .clone()
            .map(|layer| model.backbone(layer, &shares, index));
        let layers = layers.collect::<Result<Vec<_>, _>>()?;
        let sum = |bytes: fn(&Backbone) -> u64| layers.iter().map(bytes).sum::<u64>();
        let part = |own: u64, all: usize| own as f64 / all.max(1) as f64;
        let (windowed, all_windowed) =
            (sum(Backbone::window_page_bytes), model.window_page_bytes());
        let pages = part(
            sum(Backbone::page_bytes) - windowed,
            model.page_bytes() - all_windowed,
        );
        let states = part(sum(Backbone::state_bytes), model.state_bytes());
        let weights = sum(Backbone::weight_bytes);
        slices.push(Slice {
            rank: member.rank,
            weights,
            cache_part: pages.max(states).max(part(windowed, all_windowed)),
            layers,
        });
    }
    Ok(slices)
}

/// The usual part of `free` for the cache, unless that holds too short a context.
fn cache_on_gpu(model: &Model, limits: Limits, free: u64, weights: u64) -> Result<Capacity> {
    let usual = Capacity::new(model, limits, free, weights)?;
    let context = limits
        .context
        .unwrap_or(model.context().min(LEAST_GPU_CONTEXT));
    if limits.kv_memory.is_some() || usual.context >= context {
        return Ok(usual);
    }
    let kv_memory = Some(Capacity::bytes_for(model, context));
    Capacity::new(
        model,
        Limits {
            kv_memory,
            ..limits
        },
        free,
        weights,
    )
}
