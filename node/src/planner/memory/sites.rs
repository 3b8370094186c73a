//! Whether a backbone lies on a rank's GPU, in its RAM, or partly in each.

use std::ops::Range;

use partita_engine::{Backbone, CacheSize, DecoderSite, GpuBudget};

use crate::{
    planner::{Capacity, Member, Problem, StagePlan},
    protocol::{Address, RankInfo},
};

/// What a backbone and its cache take.
#[derive(Clone, Copy, Default)]
pub(super) struct Taken {
    pub ram: u64,
    pub gpu: u64,
}

/// Where one rank's layers lie: the first `on_gpu` at `site`, and the others in RAM.
pub(super) struct Sites {
    pub on_gpu: usize,
    pub site: DecoderSite,
    pub taken: Taken,
}

impl Problem {
    /// Puts `layers` on a GPU with `gpu_room` if they fit, or as many as do if it `may_cut` them.
    pub(super) fn sites(
        &self,
        rank: Address,
        layers: &[Backbone],
        capacity: Capacity,
        gpu_room: u64,
        experts: u64,
        may_cut: bool,
    ) -> Sites {
        let ends = layers.iter().scan(0u64, |total, layer| {
            *total = total.saturating_add(GpuBudget::backbone_bytes(layer, capacity.cache));
            Some(*total)
        });
        let ends: Vec<u64> = [0].into_iter().chain(ends).collect();
        let on_gpu = match gpu_budget(self.info(rank)) {
            Some(_) if ends[layers.len()] <= gpu_room => layers.len(),
            Some(budget) if may_cut => {
                let room = gpu_room.saturating_sub(budget.streaming_bytes(&self.workload));
                ends.partition_point(|&end| end <= room) - 1
            }
            _ => 0,
        };
        let taken = Taken {
            gpu: ends[on_gpu],
            ram: ram_bytes(&layers[on_gpu..], capacity),
        };
        let cache = taken
            .gpu
            .saturating_sub(layers[..on_gpu].iter().map(Backbone::weight_bytes).sum());
        let site = match on_gpu {
            0 => DecoderSite::Cpu,
            // A cache that grows is copied, and so is there twice for a moment.
            _ if gpu_room - taken.gpu >= experts + cache => DecoderSite::Gpu,
            _ => DecoderSite::FullGpu(capacity.cache),
        };
        Sites {
            on_gpu,
            site,
            taken,
        }
    }
}

impl Sites {
    pub(super) fn into_stages(self, layers: Range<usize>, rank: Address) -> Vec<StagePlan> {
        let cut = layers.start + self.on_gpu;
        let stage = |layers, site| StagePlan {
            layers,
            members: Member::alone(rank),
            sites: vec![site],
        };
        let stages = [
            stage(layers.start..cut, self.site),
            stage(cut..layers.end, DecoderSite::Cpu),
        ];
        stages
            .into_iter()
            .filter(|stage| !stage.layers.is_empty())
            .collect()
    }
}

pub(super) fn gpu_budget(info: &RankInfo) -> Option<GpuBudget> {
    info.gpu.as_ref().map(|gpu| GpuBudget(gpu.memory))
}

/// The size of `layers` and of their part of a full cache.
pub(super) fn ram_bytes(layers: &[Backbone], capacity: Capacity) -> u64 {
    let CacheSize {
        pages,
        window_pages,
        states,
    } = capacity.cache;
    let bytes = |it: &Backbone| {
        it.weight_bytes()
            + pages as u64 * (it.page_bytes() - it.window_page_bytes())
            + window_pages as u64 * it.window_page_bytes()
            + states as u64 * it.state_bytes()
    };
    layers.iter().map(bytes).sum()
}
