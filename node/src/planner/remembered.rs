//! The last layout of a model on a cluster. A new one moves weights and misses the ranks' caches, so
//! it must be clearly better, and more than once: one measurement on a busy machine proves nothing.

use std::path::Path;

use partita_engine::Division;
use serde::{Deserialize, Serialize};

use super::{Layout, Plan, Problem};
use crate::{Result, Split, records::Record};

/// A new layout must be this much faster, in so many starts running.
const WORTH_CHANGING: f64 = 1.1;
const STARTS: u32 = 3;

/// No noise explains a gain of this factor, so such a layout is taken at once.
const BEYOND_DOUBT: f64 = 3.0;

/// The time to move the weights is spread over so many requests.
const REQUESTS_PER_MOVE: f64 = 100.0;

pub(crate) struct Remembered(Record);

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Entry {
    Layout {
        layout: Layout,
        /// The starts running that have found a better one.
        doubts: u32,
    },
    /// From release 0.1.0, which kept attention on the coordinator.
    Experts(Division),
}

impl Remembered {
    /// The file for this model's sizes, these wishes, and these ranks' names, shares and presence.
    pub(crate) fn new(folder: &Path, problem: &Problem) -> Self {
        let ranks: Vec<_> = problem
            .ranks
            .iter()
            .map(|it| (&it.name, it.share, it.absence.is_none()))
            .collect();
        let (workload, wishes) = (&problem.workload, problem.preferences);
        let mut identity = serde_json::json!([workload.units(), workload.total_bytes(), ranks]);
        if wishes.split != Split::Auto || wishes.stages.is_some() {
            identity = serde_json::json!([identity, wishes.split, wishes.stages]);
        }
        Self(Record::new(folder, &identity))
    }

    /// The remembered plan, or the best one if it is time for a change. It keeps the choice.
    pub(crate) fn solve(&self, problem: &Problem) -> Result<Plan> {
        let (mut plan, mut doubts) = (problem.solve()?, 0);
        if let Some((known, doubted)) = self
            .read(problem)
            .filter(|(known, _)| known.layout != plan.layout)
        {
            let seconds = |plan: &Plan| {
                Ok::<_, crate::Error>(problem.ranked(vec![plan.layout.clone()])?[0].seconds)
            };
            let gain = seconds(&known)?
                / (seconds(&plan)? + moving_seconds(problem, &known, &plan) / REQUESTS_PER_MOVE);
            if gain < WORTH_CHANGING {
                plan = known;
            } else if gain < BEYOND_DOUBT && doubted + 1 < STARTS {
                (plan, doubts) = (known, doubted + 1);
            }
        }
        self.0.write(&Entry::Layout {
            layout: plan.layout.clone(),
            doubts,
        });
        Ok(plan)
    }

    /// The remembered plan and its doubts, if it still fits.
    fn read(&self, problem: &Problem) -> Option<(Plan, u32)> {
        let (layout, doubts) = match self.0.read()? {
            Entry::Layout { layout, doubts } => (layout, doubts),
            Entry::Experts(experts) => (
                Layout::central(problem.home.address, problem.layer_count(), experts),
                0,
            ),
        };
        let (ranks, mut end) = (problem.ranks.len(), 0);
        let is_sound = layout.stages.iter().all(|stage| {
            std::mem::replace(&mut end, stage.layers.end) == stage.layers.start
                && stage.experts.shares.len() == ranks
                && stage.experts.head < Some(ranks)
                && !stage.members.is_empty()
                && stage
                    .members
                    .iter()
                    .all(|member| member.rank < problem.addresses())
        });
        let plan =
            (is_sound && end == problem.layer_count()).then(|| problem.work_out(layout).ok())??;
        Some((plan, doubts))
    }
}

/// The time to send the ranks those parts of `new` that they do not hold under `old`.
fn moving_seconds(problem: &Problem, old: &Plan, new: &Plan) -> f64 {
    let mut seconds = 0.0;
    for (unit, (old, new)) in old
        .experts
        .units()
        .iter()
        .zip(new.experts.units())
        .enumerate()
    {
        for moved in new.iter().filter(|assignment| !old.contains(assignment)) {
            seconds += problem.hop(
                problem.home.address,
                moved.rank,
                problem.workload.bytes(unit, &moved.part) as f64,
            );
        }
    }
    seconds
}
