//! How much memory each rank has, where several share a machine.

use partita_engine::GpuBudget;

use super::sites::Taken;
use crate::{
    planner::Problem,
    protocol::{Address, RankInfo},
};

/// The memory that a rank has left.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Room {
    /// In RAM and on its GPU together.
    pub total: u64,
    pub gpu: u64,
}

impl Problem {
    /// Each address's room once the coordinator has taken `home`. `steps` gives the size of a rank's
    /// temporaries on its GPU.
    pub(super) fn rooms(
        &self,
        home: Taken,
        steps: impl Fn(Address, GpuBudget) -> u64,
    ) -> Vec<Room> {
        (0..self.addresses())
            .map(|rank| self.room(rank, home, &steps))
            .collect()
    }

    /// Ranks that counted the same free memory divide it.
    fn room(&self, rank: Address, home: Taken, steps: &dyn Fn(Address, GpuBudget) -> u64) -> Room {
        let Some(candidate) = self.ranks.get(rank).filter(|it| it.absence.is_none()) else {
            return Room::default();
        };
        let info = &candidate.info;
        let others = self.present().map(|rank| &self.ranks[rank].info);
        let (mut gpu, mut beside_ram) = (0, 0);
        if let Some(offer) = &info.gpu {
            let budget = GpuBudget(offer.memory);
            let shares =
                |other: &RankInfo| other.gpu.as_ref().is_some_and(|it| it.pool == offer.pool);
            let free =
                budget
                    .usable()
                    .saturating_sub(if shares(&self.home.info) { home.gpu } else { 0 });
            let sharers = others.clone().filter(|other| shares(other)).count() as u64;
            gpu = (free / sharers).saturating_sub(steps(rank, budget));
            // A GPU that does not say how large it is may well be using the RAM too.
            if !offer.shares_ram && offer.memory < u64::MAX {
                beside_ram = gpu.saturating_sub(budget.streaming_bytes(&self.workload));
            }
        }
        let mut total = info.memory;
        if info.memory_pool.is_some() {
            let sharers = others.filter(|other| other.memory_pool == info.memory_pool);
            // A rank that was restarted saw less, because the others had loaded by then.
            let mut free = sharers.clone().map(|other| other.memory).max().unwrap_or(0);
            if self.home.info.memory_pool == info.memory_pool {
                let shares_ram = self
                    .home
                    .info
                    .gpu
                    .as_ref()
                    .is_some_and(|gpu| gpu.shares_ram);
                free = free.saturating_sub(home.ram + if shares_ram { home.gpu } else { 0 });
            }
            total = (free / sharers.count() as u64).saturating_add(beside_ram);
        }
        Room {
            total: total.min(candidate.bound.unwrap_or(u64::MAX)),
            gpu,
        }
    }
}
