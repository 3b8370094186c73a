//! Mending a plan that has lost ranks. The survivors keep what they have, so that little moves now,
//! and little again when the lost ones return.

use partita_engine::{Division, ExpertCut, ExpertPlan};

use super::{
    Plan, Problem,
    fill::{Vessel, fill},
    layout::StageLayout,
};
use crate::{Result, protocol::Address};

impl Problem {
    /// `plan` without its absent ranks: patched if every stage has a member left, or else afresh.
    pub(crate) fn mend(&self, plan: &Plan) -> Result<Plan> {
        let plan = &self.widened(plan);
        let held = plan.experts.bytes(&self.workload, self.addresses());
        let lost: Vec<_> = (0..self.ranks.len())
            .filter(|&rank| self.ranks[rank].absence.is_some())
            .collect();
        let has_heads = |&rank: &Address| {
            rank != self.home.address && plan.layout.stages.iter().any(|it| it.heads_of(rank) > 0.0)
        };
        if !lost.iter().any(|rank| held[*rank] > 0 || has_heads(rank)) {
            return Ok(plan.clone());
        }
        let cuts = [plan.layout.stages[0].experts.split, ExpertCut::Slices];
        let patched = cuts
            .into_iter()
            .find_map(|cut| self.patch(plan, &lost, cut));
        patched.map_or_else(|| self.solve(), Ok)
    }

    /// `plan` with nothing for the ranks that were added since it was made.
    fn widened(&self, plan: &Plan) -> Plan {
        let mut plan = plan.clone();
        plan.rooms.resize(self.addresses(), Default::default());
        for stage in &mut plan.layout.stages {
            stage.experts.shares.resize(self.ranks.len(), 0.0);
        }
        plan
    }

    fn patch(&self, plan: &Plan, lost: &[Address], cut: ExpertCut) -> Option<Plan> {
        let held = plan.experts.bytes(&self.workload, self.addresses());
        let (mut layout, mut units) = (plan.layout.clone(), Vec::new());
        let is_central = layout.is_central(self.home.address);
        let rooms = if is_central {
            self.central_memory().ok()?.rooms
        } else {
            plan.rooms.clone()
        };
        let left: Vec<_> = rooms
            .iter()
            .zip(&held)
            .map(|(room, held)| room.total.saturating_sub(*held))
            .collect();
        for stage in &mut layout.stages {
            stage
                .members
                .retain(|member| member.rank == self.home.address || !lost.contains(&member.rank));
            let range = self.units(stage);
            let orphans = range
                .clone()
                .flat_map(|unit| plan.experts.units()[unit].iter().map(move |it| (unit, it)));
            let orphans = orphans.filter(|(_, assignment)| lost.contains(&assignment.rank));
            let orphaned: u64 = orphans
                .map(|(unit, it)| self.workload.bytes(unit, &it.part))
                .sum();
            if stage.members.is_empty() {
                return None;
            } else if orphaned == 0 {
                units.extend_from_slice(&plan.experts.units()[range]);
                continue;
            }
            let heirs = Division {
                shares: self.heirs(stage, &left, orphaned)?,
                split: cut,
                head: None,
            };
            let patched = plan.experts.without(&self.workload, lost, &heirs).ok()?;
            units.extend_from_slice(&patched.units()[range]);
        }
        self.fit(layout, ExpertPlan::from_units(units)).ok()
    }

    /// Each rank's share of the `orphaned` bytes of a stage, within the room that it has `left`.
    fn heirs(&self, stage: &StageLayout, left: &[u64], orphaned: u64) -> Option<Vec<f64>> {
        let total: f64 = stage.experts.shares.iter().sum();
        let heir = |(rank, share): (Address, &f64)| {
            let is_able =
                self.ranks[rank].absence.is_none() && self.check_experts([rank], true).is_ok();
            let room = if is_able {
                left[rank] as f64 / orphaned as f64
            } else {
                0.0
            };
            // A rank that has no part in the stage takes only what the others cannot.
            if *share > 0.0 {
                Vessel {
                    base: 0.0,
                    slope: total / share,
                    room,
                }
            } else {
                Vessel {
                    base: 1e9,
                    slope: 1.0,
                    room,
                }
            }
        };
        fill(
            1.0,
            &Vec::from_iter(stage.experts.shares.iter().enumerate().map(heir)),
        )
    }
}
