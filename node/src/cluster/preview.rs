//! Who would hold what, found out without loading any weights.

use std::sync::Arc;

use partita_engine::ExpertCut;
use serde::Serialize;
use tokio::sync::oneshot;

use crate::{
    Builder, Error, Result,
    coordinator::{Roster, Running, Setup},
    planner::Forecaster,
    runtime::on_own_thread,
};

/// The plan that a coordinator would start with. Times are predicted from measured speeds.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PlanPreview {
    /// Every rank, present or not.
    pub ranks: Vec<RankPreview>,
    /// Whether ranks hold whole experts, rather than a slice of each.
    pub whole_experts: bool,
    /// The size of the weights that the ranks divide.
    pub sharded_bytes: u64,
    /// The size of the weights that stay with the decoder.
    pub decoder_bytes: u64,
    /// What the KV cache may grow to.
    pub kv_bytes: u64,
    /// The longest sequence, in tokens.
    pub context: usize,
    /// The time to decode one token.
    pub decode_seconds: f64,
    /// The time to prefill 512 tokens.
    pub prefill_seconds: f64,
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
    /// The time that it and its link are busy with one decoded token.
    pub decode_seconds: f64,
    /// The same for 512 tokens of prefill.
    pub prefill_seconds: f64,
}

impl Builder {
    /// Starts and measures the ranks, plans, and stops them again. It reads no weights, though it
    /// downloads a model that is not yet on this machine.
    pub async fn plan(self) -> Result<PlanPreview> {
        briefly(async move {
            let (setup, _) = self.prepare().await?;
            preview(Arc::new(Setup {
                always_measure: true,
                ..setup
            }))
            .await
        })
        .await
    }
}

async fn preview(setup: Arc<Setup>) -> Result<PlanPreview> {
    let roster = Roster::gather(setup.clone()).await?;
    let (workload, candidates) = (&setup.workload, roster.candidates());
    let (division, plan) = roster.choose(candidates.clone(), true).await?;
    let forecast = Forecaster::new(workload, &candidates).forecast(&plan);
    let (held, sharded_bytes) = (
        plan.bytes(workload, candidates.len()),
        workload.total_bytes(),
    );
    let decoder_bytes = workload
        .model()
        .map_or(0, |model| model.backbone_bytes() as u64);
    let kv_bytes = setup.capacity().map_or(0, |capacity| capacity.bytes);
    let rank = |(seat, candidate): (usize, &crate::planner::Candidate)| {
        // The own rank's memory is what the decoder has left.
        let decoder = setup.seats[seat]
            .connector
            .as_ref()
            .map_or(0, |_| decoder_bytes + kv_bytes);
        RankPreview {
            name: candidate.name.clone(),
            device: roster.member(seat).map(|member| member.info.device.clone()),
            problem: candidate.absence.clone(),
            share: held[seat] as f64 / sharded_bytes.max(1) as f64,
            shard_bytes: held[seat],
            memory_bytes: candidate.memory,
            fits_whole_model: candidate.memory >= sharded_bytes + decoder,
            decode_seconds: forecast.ranks[seat].decode,
            prefill_seconds: forecast.ranks[seat].prefill,
        }
    };
    Ok(PlanPreview {
        ranks: candidates.iter().enumerate().map(rank).collect(),
        whole_experts: division.split == ExpertCut::WholeExperts,
        sharded_bytes,
        decoder_bytes,
        kv_bytes,
        context: setup.capacity().map_or(0, |capacity| capacity.context),
        decode_seconds: forecast.whole.decode,
        prefill_seconds: forecast.whole.prefill,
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
