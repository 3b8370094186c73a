//! From what is known of the ranks to the planner's problem, and on to a plan.

use std::path::PathBuf;

use super::{Described, Home, Survey, slot::Slots};
use crate::{
    Result, Split,
    planner::{Candidate, Plan, Preferences, Problem, Remembered},
    protocol::RankInfo,
};

/// How plans are made.
#[derive(Clone, Default)]
pub(crate) struct Planning {
    pub preferences: Preferences,
    /// Where plans are remembered between runs.
    pub folder: Option<PathBuf>,
    /// Whether to measure the ranks even where shares leave nothing to decide.
    pub always_measures: bool,
    /// Whether to measure them even so, but only for the status and for plans that change later.
    pub reports: bool,
    /// Where a job that `reports` keeps its [`Survey`].
    pub surveys: Option<PathBuf>,
    /// Whether machines may join, so that the ranks so far need not be enough for the stages.
    pub is_open: bool,
    /// Machines to plan with as if they were there.
    pub described: Vec<Described>,
}

impl Planning {
    /// The cluster as the planner sees it, with the ranks of `survey`.
    pub(crate) fn problem(&self, home: &Home, survey: Survey) -> Result<Problem> {
        let Survey {
            mut ranks,
            home: mut devices,
            links,
            ..
        } = survey;
        let imagine = |it: &Described| Candidate {
            name: it.name.clone(),
            share: it.share,
            info: RankInfo {
                device: format!("described: {}", it.name),
                memory: it.memory,
                memory_pool: None,
                gpu: None,
                ..home.rank().info.clone()
            },
            speed: Some(it.speed),
            ..Default::default()
        };
        if devices.address == ranks.len() {
            devices.address += self.described.len();
        }
        ranks.extend(self.described.iter().map(imagine));
        let mut preferences = self.preferences;
        if self.is_open {
            let most = ranks.iter().filter(|rank| !rank.is_vacant).count();
            preferences.stages = preferences.stages.map(|stages| stages.min(most));
        }
        let mut problem = Problem::new((*home.workload).clone(), preferences, ranks, devices)?;
        problem.links = links.into_iter().collect();
        Ok(problem.without_noise())
    }

    /// A fresh plan, unless the remembered one will do.
    pub(crate) async fn solve(&self, home: &Home, problem: Problem) -> Result<(Problem, Plan)> {
        let folder = self.folder.clone().filter(|_| self.described.is_empty());
        let solve = move || {
            let plan = match folder {
                Some(folder) => Remembered::new(&folder, &problem).solve(&problem),
                None => problem.solve(),
            };
            Ok((problem, plan?))
        };
        home.executor().aside(solve).await
    }

    /// Whether a plan for these slots depends on their speeds.
    pub(super) fn needs_speeds(&self, home: &Home, slots: &Slots) -> bool {
        let chooses_split =
            slots.preferences.split == Split::Auto && home.workload.model().is_some();
        let mut all = slots.lasting().map(|state| &state.slot);
        let has_no_rank = all.clone().all(|slot| slot.connector.is_some());
        let has_choice =
            all.clone().count() > 1 && (chooses_split || all.any(|slot| slot.share.is_none()));
        has_choice || self.always_measures || (chooses_split && has_no_rank)
    }
}
