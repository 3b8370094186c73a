//! Where the decoder lives, and how large its KV cache and its steps may be there.

use bytesize::ByteSize;
use partita_engine::{DecoderSite, GpuBudget, Model, PAGE_TOKENS, Workload};

use crate::{
    Result,
    protocol::RankInfo,
    scheduler::{Capacity, Limits},
};

/// Weights that stream through a GPU do so once a step, so there steps are long.
const STREAMING_CHUNK: usize = 2048;

/// Steps are shortened to this, and no further, to fit a GPU.
const LEAST_CHUNK: usize = 16;

/// A GPU that cannot hold so many tokens is left to the experts, unless the user has set a limit.
const LEAST_CONTEXT: usize = 4096;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Lodging {
    pub site: DecoderSite,
    pub capacity: Capacity,
    /// The most that it takes of its GPU and of RAM: weights, cache and temporaries.
    pub gpu_bytes: u64,
    pub ram_bytes: u64,
}

impl Lodging {
    /// For the model of `workload`, if it has one, on the machine that `home` describes. That
    /// machine may have no rank, and then holds no experts.
    pub(crate) fn find(
        workload: &Workload,
        limits: Limits,
        home: &RankInfo,
        has_rank: bool,
    ) -> Result<Option<Self>> {
        let Some(model) = workload.model() else {
            return Ok(None);
        };
        let experts = if has_rank { workload.total_bytes() } else { 0 };
        let weights = experts + model.backbone_bytes() as u64;
        let budget = home.gpu.as_ref().map(|gpu| GpuBudget(gpu.memory));
        let spills = budget.is_some_and(|budget| weights > budget.usable());
        let limits = Limits {
            chunk: limits.chunk.or(spills.then_some(STREAMING_CHUNK)),
            ..limits
        };
        if let Some(budget) = budget {
            let free = if budget.0 == u64::MAX {
                home.memory
            } else {
                budget.usable()
            };
            let capacity = shortened(
                cache_on_gpu(model, limits, free, weights)?,
                workload,
                budget,
            );
            let Capacity {
                pages,
                sequences: states,
                ..
            } = capacity;
            let layer_bytes = |layer| {
                Ok(GpuBudget::backbone_bytes(
                    &model.backbone(layer, &[1.0], 0)?,
                    pages,
                    states,
                ))
            };
            let gpu_bytes = (0..model.layer_count())
                .map(layer_bytes)
                .sum::<Result<u64>>()?
                + budget.step_bytes(workload, capacity.rows(), true);
            if let Some(left) = budget.usable().checked_sub(gpu_bytes) {
                let roomy = left >= experts + capacity.bytes;
                let site = if roomy {
                    DecoderSite::Gpu
                } else {
                    DecoderSite::FullGpu { pages, states }
                };
                return Ok(Some(Self {
                    site,
                    capacity,
                    gpu_bytes,
                    ram_bytes: 0,
                }));
            }
            tracing::warn!(
                "attention runs on the CPU: with its KV cache it needs {} of the GPU's {}",
                ByteSize(gpu_bytes),
                ByteSize(budget.usable())
            );
        }
        let capacity = Capacity::new(model, limits, home.memory, weights)?;
        Ok(Some(Self::in_ram(model, capacity)))
    }

    pub(crate) fn in_ram(model: &Model, capacity: Capacity) -> Self {
        let ram_bytes = model.backbone_bytes() as u64 + capacity.bytes;
        Self {
            site: DecoderSite::Cpu,
            capacity,
            gpu_bytes: 0,
            ram_bytes,
        }
    }
}

/// The usual part of `free` for the cache, unless that holds too short a context.
fn cache_on_gpu(model: &Model, limits: Limits, free: u64, weights: u64) -> Result<Capacity> {
    let usual = Capacity::new(model, limits, free, weights)?;
    let context = limits.context.unwrap_or(model.context().min(LEAST_CONTEXT));
    if limits.kv_memory.is_some() || usual.context >= context {
        return Ok(usual);
    }
    let one = (context.div_ceil(PAGE_TOKENS) * model.page_bytes() + model.state_bytes()) as u64;
    // Recurrent states may take half of any budget.
    let kv_memory = Some(if model.state_bytes() > 0 {
        2 * one
    } else {
        one
    });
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

/// `capacity` with steps whose temporaries take at most a quarter of `budget`.
fn shortened(mut capacity: Capacity, workload: &Workload, budget: GpuBudget) -> Capacity {
    while capacity.chunk > LEAST_CHUNK
        && budget.step_bytes(workload, capacity.rows(), true) > budget.0 / 4
    {
        capacity.chunk = LEAST_CHUNK.max(capacity.chunk / 2);
        capacity.sequences = capacity.sequences.min(capacity.chunk);
    }
    capacity
}
