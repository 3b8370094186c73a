//! A layout worked out in full, and checked against what the ranks can hold and compute.

use std::ops::Range;

use partita_engine::{Backbone, DecoderSite, ExpertPlan, Model};

use super::{Capacity, Layout, Member, Problem, layout::StageLayout, memory::Room};
use crate::{Result, Split, StageInfo, protocol::Address};

#[derive(Clone, Debug)]
pub(crate) struct Plan {
    pub layout: Layout,
    /// Empty without a model.
    pub stages: Vec<StagePlan>,
    /// Who holds each feed-forward block and the output head.
    pub experts: ExpertPlan,
    /// `None` without a model.
    pub capacity: Option<Capacity>,
    /// What each address has for experts and the output head.
    pub rooms: Vec<Room>,
}

/// Who holds the backbone of some layers, and where.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct StagePlan {
    pub layers: Range<usize>,
    pub members: Vec<Member>,
    /// For each member.
    pub sites: Vec<DecoderSite>,
}

impl StagePlan {
    /// The layers as the member with this index holds them.
    pub(crate) fn backbone(&self, model: &Model, member: usize) -> Result<Vec<Backbone>> {
        let shares: Vec<_> = self.members.iter().map(|member| member.heads).collect();
        self.layers
            .clone()
            .map(|layer| Ok(model.backbone(layer, &shares, member)?))
            .collect()
    }

    /// The stage as users see it, where `holders` have its experts.
    pub(crate) fn describe(
        &self,
        holders: impl Iterator<Item = Address>,
        name: impl Fn(Address) -> Option<String>,
    ) -> StageInfo {
        let mut ranks: Vec<_> = self
            .members
            .iter()
            .map(|member| member.rank)
            .chain(holders)
            .collect();
        ranks.sort_unstable();
        ranks.dedup();
        let split = match (self.members.len(), ranks.len()) {
            (1, 1) => Split::Layers,
            (1, _) => Split::Experts,
            _ => Split::Tensor,
        };
        StageInfo {
            first_layer: self.layers.start,
            layers: self.layers.len(),
            split,
            ranks: ranks.into_iter().filter_map(name).collect(),
        }
    }

    pub(crate) fn is_on_gpu_of(&self, rank: Address) -> bool {
        let mut sites = self.members.iter().zip(&self.sites);
        sites.any(|(member, site)| member.rank == rank && *site != DecoderSite::Cpu)
    }
}

impl Problem {
    /// A stage's feed-forward blocks and, if it is the last, the output head.
    pub(super) fn units(&self, stage: &StageLayout) -> Range<usize> {
        let blocks = self.feed_forwards(stage.layers.clone());
        let is_last = stage.layers.end == self.layer_count();
        blocks.start..if is_last {
            self.workload.units()
        } else {
            blocks.end
        }
    }

    /// The stages of `plan` as users see them.
    pub(crate) fn describe(&self, plan: &Plan) -> Vec<StageInfo> {
        let describe = |stage: &StagePlan| {
            let holders = plan.experts.units()[self.feed_forwards(stage.layers.clone())]
                .iter()
                .flatten();
            stage.describe(holders.map(|it| it.rank), |rank| {
                self.ranks.get(rank).map(|it| it.name.clone())
            })
        };
        plan.stages.iter().map(describe).collect()
    }

    pub(super) fn work_out(&self, layout: Layout) -> Result<Plan> {
        let mut units = Vec::new();
        for stage in &layout.stages {
            units.extend(ExpertPlan::over(
                &self.workload,
                self.units(stage),
                &stage.experts,
            )?);
        }
        self.fit(layout, ExpertPlan::from_units(units))
    }

    /// The plan with these experts, unless a rank lacks the memory or the kernels for its part.
    pub(super) fn fit(&self, layout: Layout, experts: ExpertPlan) -> Result<Plan> {
        self.check_kernels_of(&layout, &experts)?;
        let held = experts.bytes(&self.workload, self.addresses());
        let memory = match self.workload.model() {
            Some(model) if !layout.is_central(self.home.address) => {
                self.staged_memory(model, &layout, &held)?
            }
            _ => self.central_memory()?,
        };
        for (rank, (&held, room)) in held.iter().zip(&memory.rooms).enumerate() {
            if held > room.total {
                return Err(self.refusal(
                    format!("the share of rank {} takes", self.name(rank)),
                    held,
                    room.total,
                ));
            }
        }
        Ok(Plan {
            layout,
            stages: memory.stages,
            experts,
            capacity: memory.capacity,
            rooms: memory.rooms,
        })
    }

    fn check_kernels_of(&self, layout: &Layout, experts: &ExpertPlan) -> Result<()> {
        let blocks = &experts.units()[..self.workload.layers().len()];
        for partial in [true, false] {
            let blocks = blocks
                .iter()
                .filter(|holders| (holders.len() > 1) == partial);
            let ranks = std::collections::BTreeSet::from_iter(blocks.flatten().map(|it| it.rank));
            self.check_experts(ranks, partial)?;
        }
        let mut members = layout.stages.iter().flat_map(|stage| &stage.members);
        members.try_for_each(|member| self.check_heads(member.rank))
    }
}
