//! What a long job says of itself whenever its weights have settled.

use std::{
    path::PathBuf,
    sync::{Arc, Mutex},
};

use super::{Membership, survey::SurveyFile};
use crate::{
    Prediction, Result,
    planner::{Layout, Problem},
    runtime::lock,
};

pub(super) struct Reporter(Option<Arc<Mutex<SurveyFile>>>);

impl Reporter {
    /// It keeps a survey in `folder`, if there is one.
    pub(super) fn new(folder: Option<PathBuf>) -> Self {
        Self(folder.map(|folder| Arc::new(SurveyFile::new(folder).into())))
    }

    /// Gives the monitor the predicted speed of `layout`, and writes the survey.
    pub(super) async fn report(&self, membership: &Membership, layout: Layout) {
        let (home, planning) = (membership.home(), membership.planning());
        if !planning.reports || membership.has_changed() {
            return;
        }
        let (survey, slots) = (membership.survey(), membership.lasting_slots());
        let (problem, file) = (planning.problem(home, survey.clone()), self.0.clone());
        let report = move || {
            if let Some(file) = file {
                lock(&file).write(&slots, &survey);
            }
            predict(&problem?, &layout)
        };
        let prediction = home.executor().aside(report).await;
        home.monitor.predicted(prediction.ok());
    }
}

fn predict(problem: &Problem, layout: &Layout) -> Result<Prediction> {
    let alone = problem.solve_alone()?.into_iter().next();
    let seconds = |layout: &Layout| problem.forecast_decode(layout, 0).map(|it| it.seconds);
    let leader = alone.as_ref().and_then(|layout| layout.leaders().next());
    Ok(Prediction {
        decode_seconds: seconds(layout)?,
        alone_rank: leader.map(|rank| problem.name(rank).into()),
        alone_decode_seconds: alone.as_ref().map(seconds).transpose()?,
    })
}
