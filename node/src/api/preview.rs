//! Who would hold what, found out without loading any weights.

use partita_engine::ExpertCut;
use serde::Serialize;
use tokio::sync::oneshot;

use super::launch::{Aim, Prepared};
use crate::{
    Builder, Error, Result, StageInfo,
    coordinator::Running,
    group::{Planning, Survey},
    planner::{Layout, Plan, Problem, QUOTED_PROMPT},
    runtime::on_own_thread,
};

/// A cluster counts as faster than one machine from this factor on, since predictions are rough.
const NOTABLE_GAIN: f64 = 1.05;

/// The prompt for which the gain is told, which is long enough to fill a pipeline.
const LONG_PROMPT: usize = 8192;

/// The plan that a coordinator would start with. Times are predicted from measured speeds.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PlanPreview {
    /// Every rank, present or not.
    pub ranks: Vec<RankPreview>,
    /// The pipeline, in order.
    pub stages: Vec<StageInfo>,
    /// Whether ranks hold whole experts, rather than a slice of each.
    pub whole_experts: bool,
    /// The size of the weights that the ranks divide.
    pub sharded_bytes: u64,
    /// The size of the weights that go with attention, wherever that runs.
    pub decoder_bytes: u64,
    /// What the KV cache may grow to.
    pub kv_bytes: u64,
    /// The longest sequence, in tokens.
    pub context: usize,
    /// The time to decode one token.
    pub decode_seconds: f64,
    /// The time to prefill 512 tokens.
    pub prefill_seconds: f64,
    /// The time to decode one token on the best single machine, if the model fits on any.
    pub alone_decode_seconds: Option<f64>,
    /// The same for 512 tokens of prefill.
    pub alone_prefill_seconds: Option<f64>,
    /// What the cluster gains over that machine, in a sentence.
    pub gain: String,
    /// The job that is running on these ranks, if one is. Their memory counts as it was before that.
    pub running_job: Option<String>,
}

/// One rank's part in a [`PlanPreview`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RankPreview {
    /// Its name.
    pub name: String,
    /// What it computes on, if it is present.
    pub device: Option<String>,
    /// Why it is absent, if it is.
    pub problem: Option<String>,
    /// Its part of the sharded weights, from 0 to 1.
    pub share: f64,
    /// The size of that part.
    pub shard_bytes: u64,
    /// The most that it could hold.
    pub memory_bytes: u64,
    /// Whether it has room for the whole model and its KV cache.
    pub fits_whole_model: bool,
    /// The time that it is busy with one decoded token.
    pub decode_seconds: f64,
    /// The same for 512 tokens of prefill.
    pub prefill_seconds: f64,
}

impl Builder {
    /// Starts and measures the ranks, plans, and stops them again. It reads no weights, and of a
    /// model on the hub it fetches only config.json or the GGUF headers. Beside a
    /// [long-running](Builder::long_running) job on the same ranks, it takes that job's measurements.
    pub async fn plan(self) -> Result<PlanPreview> {
        briefly(async move {
            let builder = self.outlined().await?.unwrap_or(self);
            let Prepared {
                launch,
                options,
                survey,
                reloader: _reception,
                ..
            } = builder.prepare(Aim::Measure).await?;
            let planning = Planning {
                always_measures: true,
                ..options.planning
            };
            let job = survey.as_ref().map(Survey::job);
            let (problem, plan) = match survey {
                Some(survey) => {
                    let problem = planning.problem(&launch.home, survey)?;
                    planning.solve(&launch.home, problem).await?
                }
                None => launch.gather(planning).await?.plan().await?,
            };
            launch
                .home
                .executor()
                .aside(move || preview(&problem, &plan, job))
                .await
        })
        .await
    }
}

fn preview(problem: &Problem, plan: &Plan, job: Option<String>) -> Result<PlanPreview> {
    let (workload, layout) = (&problem.workload, &plan.layout);
    let decode = problem.forecast_decode(layout, 0)?;
    let prefill = problem.forecast_prefill(layout, QUOTED_PROMPT)?;
    let held = plan.experts.bytes(workload, plan.rooms.len());
    let sharded_bytes = workload.total_bytes();
    let alone = problem.solve_alone()?;
    let rank = |address: usize| {
        let candidate = &problem.ranks[address];
        RankPreview {
            name: candidate.name.clone(),
            device: candidate
                .absence
                .is_none()
                .then(|| candidate.info.device.clone()),
            problem: candidate.absence.clone(),
            share: held[address] as f64 / sharded_bytes.max(1) as f64,
            shard_bytes: held[address],
            memory_bytes: plan.rooms[address].total,
            fits_whole_model: alone.iter().any(|layout| layout.leaders().eq([address])),
            decode_seconds: decode.busy[address],
            prefill_seconds: prefill.busy[address],
        }
    };
    let best = alone.first();
    Ok(PlanPreview {
        ranks: (0..problem.ranks.len())
            .filter(|&address| !problem.ranks[address].is_vacant)
            .map(rank)
            .collect(),
        stages: problem.describe(plan),
        whole_experts: plan
            .layout
            .stages
            .iter()
            .any(|stage| stage.experts.split == ExpertCut::WholeExperts),
        sharded_bytes,
        decoder_bytes: workload
            .model()
            .map_or(0, |model| model.backbone_bytes() as u64),
        kv_bytes: plan.capacity.map_or(0, |capacity| capacity.bytes),
        context: plan.capacity.map_or(0, |capacity| capacity.context),
        decode_seconds: decode.seconds,
        prefill_seconds: prefill.seconds,
        alone_decode_seconds: best
            .map(|it| problem.forecast_decode(it, 0))
            .transpose()?
            .map(|it| it.seconds),
        alone_prefill_seconds: best
            .map(|it| problem.forecast_prefill(it, QUOTED_PROMPT))
            .transpose()?
            .map(|it| it.seconds),
        gain: gain(problem, plan, best)?,
        running_job: job.or_else(|| problem.ranks.iter().find_map(|rank| rank.info.job())),
    })
}

fn gain(problem: &Problem, plan: &Plan, alone: Option<&Layout>) -> Result<String> {
    let Some(alone) = alone else {
        return Ok("No single machine has room for this model, so the cluster adds the memory that it needs.".into());
    };
    let name = problem.name(alone.leaders().next().unwrap_or_default());
    let decode = problem.forecast_decode(alone, 0)?.seconds
        / problem.forecast_decode(&plan.layout, 0)?.seconds;
    let prefill = problem.forecast_prefill(alone, LONG_PROMPT)?.seconds
        / problem.forecast_prefill(&plan.layout, LONG_PROMPT)?.seconds;
    let speeds = format!(
        "decodes {decode:.2} times and reads a long prompt {prefill:.2} times as fast as rank {name} alone"
    );
    Ok(if problem.ranks.len() == 1 {
        format!("Rank {name} runs the model alone.")
    } else if decode.max(prefill) < NOTABLE_GAIN {
        format!("The cluster only adds memory: it {speeds}.")
    } else {
        format!("The cluster {speeds}.")
    })
}

/// Runs `visit` on a thread of Partita's own, and lets the ranks know when it is over.
pub(super) async fn briefly<T: Send + 'static>(
    visit: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    let (mut done, outcome) = oneshot::channel();
    on_own_thread("partita", async move {
        let outcome = tokio::select! {
            outcome = visit => outcome,
            () = done.closed() => Err(Error::Stopped),
        };
        Running::farewell().await;
        drop(done.send(outcome));
    })?;
    outcome.await.map_err(|_| Error::Stopped)?
}
