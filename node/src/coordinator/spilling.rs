//! Which weights each rank keeps in RAM because its GPU is full.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use partita_engine::{ExpertPlan, ExpertStatistics, GpuBudget, Offload};

use super::{Roster, Setup, table::Table};
use crate::{Result, records::Record};

/// How often a long job keeps what it has learnt, in case it is killed.
const KEEPING_INTERVAL: Duration = Duration::from_secs(300);

/// How often a model's experts were used in earlier runs. It is kept only where something spills.
#[derive(Default)]
pub(crate) struct Habits {
    record: Option<Record>,
    matter: AtomicBool,
}

impl Habits {
    pub(crate) fn new(record: Option<Record>) -> Self {
        Self {
            record,
            matter: false.into(),
        }
    }

    fn read(&self) -> ExpertStatistics {
        self.record
            .as_ref()
            .and_then(Record::read)
            .unwrap_or_default()
    }
}

/// Adds the routes that were seen since the last call to the model's habits.
pub(super) async fn keep_habits(setup: &Arc<Setup>) {
    let Some(record) = setup
        .habits
        .record
        .clone()
        .filter(|_| setup.habits.matter.load(Relaxed))
    else {
        return;
    };
    let shared = setup.clone();
    let keep = move || {
        let mut usage = shared.habits.read();
        usage.merge(&shared.home.placer.take_statistics());
        record.write(&usage);
    };
    setup.home.executor.run_aside(Box::new(keep)).await;
}

pub(super) async fn keep_habits_regularly(setup: Arc<Setup>) {
    loop {
        tokio::time::sleep(KEEPING_INTERVAL).await;
        keep_habits(&setup).await;
    }
}

/// The spill of each assignment of `plan`. Those that `table` serves already stay as they are, and
/// the others share what they leave of each GPU.
pub(super) fn spills(
    roster: &Roster,
    table: &Table,
    plan: &ExpertPlan,
) -> Result<Vec<Vec<Offload>>> {
    let Setup {
        workload,
        habits,
        seats,
        ..
    } = &*roster.setup;
    let mut spills: Vec<_> = plan
        .units()
        .iter()
        .map(|it| vec![Offload::default(); it.len()])
        .collect();
    for member in (0..seats.len()).filter_map(|seat| roster.member(seat)) {
        let Some(gpu) = &member.info.gpu else {
            continue;
        };
        let (mut room, mut places, mut parts) = (roster.gpu_room(member), Vec::new(), Vec::new());
        let mut spilt = false;
        for (stage, assignments) in plan.units().iter().enumerate() {
            for (index, wanted) in assignments
                .iter()
                .enumerate()
                .filter(|it| it.1.rank == member.seat)
            {
                if let Some(post) = table.stages[stage].iter().find(|post| post.serves(wanted)) {
                    room = room.saturating_sub(post.spill.gpu_bytes(workload, stage, &post.part)?);
                    spilt |= post.spill != Offload::default();
                } else {
                    places.push(index);
                    parts.push((stage, &wanted.part));
                }
            }
        }
        let whole = parts
            .iter()
            .map(|&(stage, part)| Offload::default().gpu_bytes(workload, stage, part));
        let streaming = GpuBudget(gpu.memory).streaming_bytes(workload);
        // What it inherits from a lost rank may have to stream later.
        let reserve = if seats.len() > 1 { streaming } else { 0 };
        if !spilt && whole.sum::<Result<u64, _>>()? + reserve <= room {
            continue;
        }
        tracing::info!(
            "the GPU of rank {} is full, so some weights stay in RAM",
            seats[member.seat].name
        );
        habits.matter.store(true, Relaxed);
        room = room.saturating_sub(streaming);
        let with_decoder = roster.setup.shares_decoders_gpu(member.seat);
        let chosen = Offload::choose(workload, &parts, &habits.read(), room, with_decoder)?;
        for (((stage, _), index), spill) in parts.into_iter().zip(places).zip(chosen) {
            spills[stage][index] = spill;
        }
    }
    Ok(spills)
}
