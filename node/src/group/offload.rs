//! Which weights each rank keeps in RAM because its GPU is full.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use partita_engine::{ExpertStatistics, GpuBudget, Offload};

use super::{Home, Membership, Table};
use crate::{Result, planner::Plan, records::Record};

/// How often a long job saves what it has learnt, in case it is killed.
const SAVING_INTERVAL: Duration = Duration::from_secs(300);

/// How often a model's experts were used in earlier runs. It is saved only where a GPU is full.
#[derive(Default)]
pub(crate) struct ExpertUsage {
    record: Option<Record>,
    matters: AtomicBool,
}

impl ExpertUsage {
    pub(crate) fn new(record: Option<Record>) -> Arc<Self> {
        Arc::new(Self {
            record,
            matters: false.into(),
        })
    }

    fn read(&self) -> ExpertStatistics {
        self.record
            .as_ref()
            .and_then(Record::read)
            .unwrap_or_default()
    }

    /// Adds the routes that the coordinator has seen since the last call.
    pub(crate) async fn save(self: &Arc<Self>, home: &Home) {
        let Some(record) = self.record.clone().filter(|_| self.matters.load(Relaxed)) else {
            return;
        };
        let (usage, placer) = (self.clone(), home.rank().placer.clone());
        let save = move || {
            let mut statistics = usage.read();
            statistics.merge(&placer.take_statistics());
            record.write(&statistics);
        };
        home.executor().run_aside(Box::new(save)).await;
    }

    pub(crate) async fn save_regularly(self: Arc<Self>, home: Arc<Home>) {
        loop {
            tokio::time::sleep(SAVING_INTERVAL).await;
            self.save(&home).await;
        }
    }

    /// What each assignment of `plan` offloads. Those that `table` serves already stay as they are,
    /// and the others share what they leave of each GPU.
    pub(super) fn offloads(
        &self,
        membership: &Membership,
        table: &Table,
        plan: &Plan,
    ) -> Result<Vec<Vec<Offload>>> {
        let (workload, units) = (&*membership.home().workload, plan.experts.units());
        let mut offloads: Vec<_> = units
            .iter()
            .map(|it| vec![Offload::default(); it.len()])
            .collect();
        for rank in (0..membership.slots()).filter_map(|address| membership.rank(address)) {
            let address = rank.address();
            // A rank may have come since the plan was made.
            let (Some(gpu), Some(room)) = (&rank.info.gpu, plan.rooms.get(address)) else {
                continue;
            };
            let (mut room, mut is_full) = (room.gpu, false);
            let (mut places, mut parts) = (Vec::new(), Vec::new());
            for (unit, assignments) in units.iter().enumerate() {
                for (index, wanted) in assignments
                    .iter()
                    .enumerate()
                    .filter(|(_, it)| it.rank == address)
                {
                    if let Some(held) = table.units[unit].iter().find(|held| held.serves(wanted)) {
                        room = room
                            .saturating_sub(held.offload.gpu_bytes(workload, unit, &held.part)?);
                        is_full |= held.offload != Offload::default();
                    } else {
                        places.push(index);
                        parts.push((unit, &wanted.part));
                    }
                }
            }
            let whole = parts
                .iter()
                .map(|&(unit, part)| Offload::default().gpu_bytes(workload, unit, part));
            let streaming = GpuBudget(gpu.memory).streaming_bytes(workload);
            // What it inherits from a lost rank may have to stream later.
            let reserve = if membership.slots() > 1 { streaming } else { 0 };
            if !is_full && whole.sum::<Result<u64, _>>()? + reserve <= room {
                continue;
            }
            let name = membership.home().monitor.name(address).unwrap_or_default();
            tracing::info!("the GPU of rank {name} is full, so some weights stay in RAM");
            self.matters.store(true, Relaxed);
            let with_decoder = plan.stages.iter().any(|stage| stage.is_on_gpu_of(address));
            let chosen = Offload::choose(
                workload,
                &parts,
                &self.read(),
                room.saturating_sub(streaming),
                with_decoder,
            )?;
            for (((unit, _), index), offload) in parts.into_iter().zip(places).zip(chosen) {
                offloads[unit][index] = offload;
            }
        }
        Ok(offloads)
    }
}
