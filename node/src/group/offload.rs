//! Which weights each rank keeps in RAM because its GPU is full.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use partita_engine::{ExpertStatistics, GpuBudget, Offload};

use super::{Home, Membership, Table};
use crate::{Result, planner::Plan, records::Record, runtime::lock};

/// How often a long job saves what it has learnt, in case it is killed.
const SAVING_INTERVAL: Duration = Duration::from_secs(300);

/// How often a model's experts were used in earlier runs. It is saved only where a GPU is full.
#[derive(Default)]
pub(crate) struct ExpertUsage {
    record: Option<Record>,
    matters: AtomicBool,
    /// What the coordinator has seen since it last saved, and since its experts were last judged.
    unsaved: Mutex<ExpertStatistics>,
    unjudged: Mutex<ExpertStatistics>,
}

impl ExpertUsage {
    pub(crate) fn new(record: Option<Record>) -> Arc<Self> {
        Arc::new(Self {
            record,
            ..Self::default()
        })
    }

    fn read(&self) -> ExpertStatistics {
        self.record
            .as_ref()
            .and_then(Record::read)
            .unwrap_or_default()
    }

    /// Whether some GPU is full.
    pub(super) fn matters(&self) -> bool {
        self.matters.load(Relaxed)
    }

    fn collect(&self, home: &Home) {
        let seen = home.rank().placer.take_statistics();
        lock(&self.unsaved).merge(&seen);
        lock(&self.unjudged).merge(&seen);
    }

    /// The routes since the last call that gave any, once there are those of `rows` rows.
    pub(super) fn take_recent(&self, home: &Home, rows: u64) -> Option<ExpertStatistics> {
        self.collect(home);
        let mut unjudged = lock(&self.unjudged);
        (unjudged.rows() >= rows).then(|| std::mem::take(&mut *unjudged))
    }

    /// Adds the routes that the coordinator has seen since the last call.
    pub(crate) async fn save(self: &Arc<Self>, home: &Home) {
        let Some(record) = self.record.clone().filter(|_| self.matters()) else {
            return;
        };
        self.collect(home);
        let (usage, seen) = (self.clone(), std::mem::take(&mut *lock(&self.unsaved)));
        let save = move || {
            let mut statistics = usage.read();
            statistics.merge(&seen);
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
