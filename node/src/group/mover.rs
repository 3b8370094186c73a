//! Loading what a plan wants on the ranks that lack it. Loads in flight are never abandoned, so a
//! rank is never left with half of a shard.

use std::{ops::Range, sync::Arc};

use futures::{FutureExt, StreamExt, future::join_all, stream::FuturesOrdered};
use partita_engine::{Assignment, Backbone, DecoderSite, Offload};

use super::{
    Membership, Table,
    table::{Holding, LoadedStage},
};
use crate::{
    Error, Result,
    planner::{Member, Plan, StagePlan},
    protocol::Origin,
};

/// One unit is sent while the one before is packed; more would only take memory.
const UNITS_IN_FLIGHT: usize = 2;

/// Each method gives `None` if one of its ranks is lost on the way.
#[derive(Clone, Copy)]
pub(super) struct Mover<'a>(pub &'a Membership);

impl Mover<'_> {
    /// Gives `table` the experts of `plan`, and calls `changed` for each unit that is not as it was.
    /// If that `frees` the old holdings, it keeps pace with their release. Says `false` if the
    /// membership changes on the way.
    pub(super) async fn units(
        self,
        plan: &Plan,
        offloads: &[Vec<Offload>],
        table: &mut Table,
        frees: bool,
        mut changed: impl FnMut(&mut Table, usize),
    ) -> Result<bool> {
        let (units, mut moves) = (plan.experts.units(), FuturesOrdered::new());
        let (mut next, mut arrived) = (0, 0);
        loop {
            while moves.len() < UNITS_IN_FLIGHT && next < units.len() && !self.0.has_changed() {
                let unit = next;
                let held = table.units[unit].clone();
                let loading = self.unit(unit, &units[unit], &offloads[unit], held);
                moves.push_back(
                    loading
                        .map(move |loaded| Ok::<_, Error>(loaded?.map(|holdings| (unit, holdings))))
                        .boxed(),
                );
                next += 1;
            }
            let Some(moved) = moves.next().await else {
                return Ok(arrived == units.len());
            };
            if moved.is_err() {
                moves.by_ref().count().await;
            }
            let Some((unit, holdings)) = moved? else {
                continue;
            };
            arrived += 1;
            let mut displaced = std::mem::replace(&mut table.units[unit], holdings);
            let was_empty = displaced.is_empty();
            displaced.retain(|old| !table.units[unit].iter().any(|new| Arc::ptr_eq(new, old)));
            if was_empty || !displaced.is_empty() {
                changed(table, unit);
            }
            let released: Vec<_> = displaced
                .iter()
                .filter(|old| frees && !old.is_lost())
                .map(|old| old.shard.released())
                .collect();
            if !released.is_empty() {
                // They take memory until the batches in flight end, and so count as a unit in flight.
                let waiting =
                    futures::future::select(join_all(released).boxed(), self.0.changed().boxed());
                moves.push_back(waiting.map(|_| Ok(None)).boxed());
            }
        }
    }

    /// The holdings of a unit: those `held` already, and new ones, loaded on all ranks at once.
    async fn unit(
        self,
        unit: usize,
        wanted: &[Assignment],
        offloads: &[Offload],
        held: Vec<Arc<Holding>>,
    ) -> Result<Option<Vec<Arc<Holding>>>> {
        let loads = (0..wanted.len())
            .map(|index| self.holding(unit, &wanted[index], &offloads[index], &held));
        all_or_none(join_all(loads).await)
    }

    async fn holding(
        self,
        unit: usize,
        wanted: &Assignment,
        offload: &Offload,
        held: &[Arc<Holding>],
    ) -> Result<Option<Arc<Holding>>> {
        if let Some(holding) = held.iter().find(|holding| holding.serves(wanted)) {
            return Ok(Some(holding.clone()));
        }
        let (Some(rank), home) = (self.0.rank(wanted.rank), self.0.home()) else {
            return Ok(None);
        };
        let weights = home.workload.weights(unit, &wanted.part)?;
        let origin = Some(Origin::of(unit, &wanted.part));
        let shard = rank
            .load(weights, origin, offload.clone(), home.executor())
            .await?;
        Ok(shard.map(|shard| {
            Arc::new(Holding {
                part: wanted.part.clone(),
                offload: offload.clone(),
                shard,
            })
        }))
    }

    /// The `wanted` stages: those `held` already, and new ones.
    pub(super) async fn stages(
        self,
        wanted: &[StagePlan],
        held: Vec<Arc<LoadedStage>>,
    ) -> Result<Option<Vec<Arc<LoadedStage>>>> {
        let loads = (0..wanted.len()).map(|index| self.stage(&wanted[index], &held));
        all_or_none(join_all(loads).await)
    }

    async fn stage(
        self,
        plan: &StagePlan,
        held: &[Arc<LoadedStage>],
    ) -> Result<Option<Arc<LoadedStage>>> {
        if let Some(stage) = held
            .iter()
            .find(|stage| stage.plan == *plan && stage.is_intact())
        {
            return Ok(Some(stage.clone()));
        }
        let home = self.0.home();
        let model = home
            .workload
            .model()
            .ok_or_else(|| Error::Internal("a stage has no model".into()))?;
        let load = |member: usize| async move {
            let address = plan.members[member].rank;
            let rank = if address == home.address() {
                Some(home.handle.clone())
            } else {
                self.0.rank(address)
            };
            let Some(rank) = rank else { return Ok(None) };
            let layers = plan.backbone(model, member)?;
            let bytes: u64 = layers.iter().map(Backbone::weight_bytes).sum();
            let loaded = rank
                .load_backbone(
                    layers,
                    origins(plan, member),
                    plan.sites[member],
                    home.executor(),
                )
                .await?;
            Ok(loaded.map(|backbone| (backbone, bytes)))
        };
        let Some(loaded) = all_or_none(join_all((0..plan.members.len()).map(load)).await)? else {
            return Ok(None);
        };
        let (backbones, weight_bytes) = loaded.into_iter().unzip();
        Ok(Some(Arc::new(LoadedStage {
            plan: plan.clone(),
            backbones,
            weight_bytes,
        })))
    }

    /// The stages of `held` that are intact, with the coordinator's processor standing in for the
    /// layers between them.
    pub(super) async fn stand_in(
        self,
        held: &[Arc<LoadedStage>],
    ) -> Result<Option<Vec<Arc<LoadedStage>>>> {
        let home = self.0.home();
        let gap = |layers: Range<usize>| {
            let stage = StagePlan {
                layers,
                members: Member::alone(home.address()),
                sites: vec![DecoderSite::Cpu],
            };
            (!stage.layers.is_empty()).then_some(stage)
        };
        let (mut wanted, mut end) = (Vec::new(), 0);
        for stage in held.iter().filter(|stage| stage.is_intact()) {
            wanted.extend(gap(end..stage.plan.layers.start));
            wanted.push(stage.plan.clone());
            end = stage.plan.layers.end;
        }
        let layers = home.workload.model().map_or(0, |model| model.layer_count());
        wanted.extend(gap(end..layers));
        self.stages(&wanted, held.to_vec()).await
    }
}

/// Where the layers of a stage's `member` are in the model.
fn origins(stage: &StagePlan, member: usize) -> Vec<Origin> {
    let origin = |layer| Origin::Backbone {
        layer,
        head_shares: stage.members.iter().map(|member| member.heads).collect(),
        member,
    };
    stage.layers.clone().map(origin).collect()
}

fn all_or_none<T>(loads: Vec<Result<Option<T>>>) -> Result<Option<Vec<T>>> {
    Ok(loads
        .into_iter()
        .collect::<Result<Vec<_>>>()?
        .into_iter()
        .collect())
}
