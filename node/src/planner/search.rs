//! Proposing layouts, and taking the fastest that fits.

use partita_engine::{Division, ExpertCut, Model};

use super::{
    Layout, Plan, Problem,
    forecast::{ANSWER_TOKENS, Forecaster},
    groups::fewer_and_fewer,
    memory::Room,
    shares::{Balance, Group, Sharer},
};
use crate::{Error, Result, Split, protocol::Address};

/// Ranks with heads hold state, which a loss costs. So they must gain at least this factor.
const WORTH_STAGES: f64 = 1.03;

/// Ranks that share a layer's heads wait for the slowest of them at every reduce, and spend processor
/// time on the rows that they exchange. Forecasts leave that out, so they must gain this factor too.
const WORTH_ALL_REDUCES: f64 = 1.08;

/// A user who gives shares expects ranks to divide the experts. Another split must gain this factor,
/// and so many seconds a token.
const WORTH_SURPRISING: (f64, f64) = (1.1, 10e-3);

/// A layout, with the time by which it is ranked.
pub(super) struct Proposal {
    pub layout: Layout,
    pub seconds: f64,
}

impl Problem {
    /// The fastest plan that fits.
    pub(crate) fn solve(&self) -> Result<Plan> {
        self.search().map_err(|refusal| self.with_rooms(refusal))
    }

    fn search(&self) -> Result<Plan> {
        self.check_stages()?;
        let mut refusal = None;
        for Proposal { layout, .. } in self.proposals()? {
            match self.work_out(layout) {
                Ok(plan) => return Ok(plan),
                Err(cause) => refusal = refusal.or(Some(cause)),
            }
        }
        let shortfall = self.shortfall()?;
        let is_short =
            matches!(shortfall, Error::DoesNotFit { needed, available, .. } if needed > available);
        Err(refusal.filter(|_| !is_short).unwrap_or(shortfall))
    }

    /// A layout for each rank that has the room to do everything, the fastest first.
    pub(crate) fn solve_alone(&self) -> Result<Vec<Layout>> {
        let Some(model) = self.workload.model() else {
            return Ok(Vec::new());
        };
        let rooms = self.staged_rooms(model)?;
        let sharer = Sharer::new(self, &rooms);
        let mut ranks: Vec<_> = self
            .present()
            .filter(|&rank| {
                self.check_heads(rank)
                    .and(self.check_experts([rank], false))
                    .is_ok()
            })
            .collect();
        ranks.sort_by(|&a, &b| sharer.seconds_alone(a).total_cmp(&sharer.seconds_alone(b)));
        let alone = |rank| {
            sharer.layout(
                model,
                &[Group {
                    ranks: vec![rank],
                    members: 1,
                }],
                Balance::Even,
                ExpertCut::Slices,
                None,
            )
        };
        Ok(ranks.into_iter().filter_map(alone).collect())
    }

    fn check_stages(&self) -> Result<()> {
        let (ranks, split) = (self.ranks.len(), self.preferences.split);
        match self.preferences.stages {
            Some(stages) if !(1..=ranks).contains(&stages) => Err(Error::Settings(format!(
                "each stage needs a rank, so there can be 1 to {ranks} stages, not {stages}"
            ))),
            stages
                if self.workload.model().is_none()
                    && (stages > Some(1) || !matches!(split, Split::Auto | Split::Experts)) =>
            {
                Err(Error::Settings(
                    "layers without a model can only be split by experts, in one stage".into(),
                ))
            }
            _ => Ok(()),
        }
    }

    /// Whether attention may stay with the coordinator.
    fn allows_central(&self) -> bool {
        let one_stage = self.preferences.stages.is_none_or(|stages| stages == 1);
        let only_home = self.present().eq([self.home.address]);
        only_home || one_stage && matches!(self.preferences.split, Split::Auto | Split::Experts)
    }

    fn allows_staged(&self) -> bool {
        let one_stage = self.preferences.stages.is_none_or(|stages| stages == 1);
        !(one_stage && self.preferences.split == Split::Experts)
    }

    /// The layouts worth trying, the fastest first.
    fn proposals(&self) -> Result<Vec<Proposal>> {
        let mut layouts = Vec::new();
        if self.allows_central() {
            layouts.extend(self.central_layouts()?);
        }
        if let Some(model) = self.workload.model().filter(|_| self.allows_staged()) {
            layouts.extend(self.staged_layouts(model)?);
        }
        layouts.dedup();
        self.ranked(layouts)
    }

    pub(super) fn ranked(&self, layouts: Vec<Layout>) -> Result<Vec<Proposal>> {
        let central = self.central_memory()?;
        let staged = self
            .workload
            .model()
            .map(|model| Ok::<_, Error>((self.wanted_capacity(model)?, self.staged_rooms(model)?)));
        let staged = staged.transpose()?;
        let has_shares = self.ranks.iter().any(|rank| rank.share.is_some());
        let (factor, per_token) = if has_shares {
            WORTH_SURPRISING
        } else {
            (WORTH_STAGES, 0.0)
        };
        let propose = |layout: Layout| {
            let seconds = match &staged {
                Some((capacity, rooms)) if !layout.is_central(self.home.address) => {
                    let all_reduces = layout.stages.iter().any(|stage| stage.members.len() > 1);
                    Forecaster::new(self, &layout, Some(*capacity), rooms).request_seconds()
                        * if all_reduces { WORTH_ALL_REDUCES } else { 1.0 }
                        * factor
                        + ANSWER_TOKENS * per_token
                }
                _ => Forecaster::new(self, &layout, central.capacity, &central.rooms)
                    .request_seconds(),
            };
            Proposal { layout, seconds }
        };
        let mut proposals: Vec<_> = layouts.into_iter().map(propose).collect();
        proposals.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        Ok(proposals)
    }

    /// Whole experts pay only where links are slow, which takes a measurement to know.
    fn cuts(&self) -> &'static [ExpertCut] {
        let measured = self.present().all(|rank| self.ranks[rank].speed.is_some());
        &[ExpertCut::Slices, ExpertCut::WholeExperts][..1 + usize::from(measured)]
    }

    /// Logits are wide, so on a slow link the head is best left with the coordinator.
    fn heads(&self) -> Vec<Option<Address>> {
        let own = self
            .ranks
            .get(self.home.address)
            .filter(|it| it.absence.is_none() && it.share.is_none());
        [None]
            .into_iter()
            .chain(own.map(|_| Some(self.home.address)))
            .collect()
    }

    /// Attention on the coordinator, and experts on the best one, two, three... ranks.
    fn central_layouts(&self) -> Result<Vec<Layout>> {
        let rooms = self.central_memory()?.rooms;
        let home = self.home.address;
        let bytes = self.workload.total_bytes();
        let (sharer, ranks) = (Sharer::new(self, &rooms), Vec::from_iter(self.present()));
        let can_help =
            |&rank: &Address| self.check_experts([rank], true).is_ok() || ranks.len() == 1;
        let is_open = |&rank: &Address| self.ranks[rank].share.is_none();
        let mut open: Vec<_> = self.present().filter(is_open).filter(can_help).collect();
        let alone = |rank: Address| {
            sharer.vessels(home, rank, bytes, rooms[rank])[usize::from(rooms[rank].gpu == 0)]
                .level(1.0)
        };
        open.sort_by(|&a, &b| alone(a).total_cmp(&alone(b)));

        let mut layouts = Vec::new();
        for count in fewer_and_fewer(open.len()) {
            let Some(shares) = sharer.experts(home, &ranks, &open[..count], bytes, &rooms) else {
                continue;
            };
            for head in self.heads() {
                for &split in self.cuts() {
                    let experts = Division {
                        shares: shares.clone(),
                        split,
                        head,
                    };
                    layouts.push(Layout::central(home, self.layer_count(), experts));
                }
            }
        }
        Ok(layouts)
    }

    fn staged_layouts(&self, model: &Model) -> Result<Vec<Layout>> {
        let rooms = self.staged_rooms(model)?;
        let (sharer, mut layouts) = (Sharer::new(self, &rooms), Vec::new());
        for groups in self.arrangements(model, &sharer) {
            let has_helpers = groups.iter().any(|group| group.ranks.len() > group.members);
            let balances = &[Balance::Even, Balance::FastestFirst][..groups.len().min(2)];
            for &balance in balances {
                for &cut in &self.cuts()[..if has_helpers { self.cuts().len() } else { 1 }] {
                    layouts.extend(
                        self.heads()
                            .into_iter()
                            .filter_map(|head| sharer.layout(model, &groups, balance, cut, head)),
                    );
                }
            }
        }
        Ok(layouts)
    }

    /// What each address has for the weights that it could be given.
    pub(super) fn rooms_for_weights(&self) -> Result<Vec<Room>> {
        match self.workload.model().filter(|_| !self.allows_central()) {
            Some(model) => self.staged_rooms(model),
            None => Ok(self.central_memory()?.rooms),
        }
    }

    /// Why nothing fits, when no one rank is to blame.
    pub(super) fn shortfall(&self) -> Result<Error> {
        let (mut needed, rooms) = (self.workload.total_bytes(), self.rooms_for_weights()?);
        if let Some(model) = self.workload.model().filter(|_| !self.allows_central()) {
            needed += model.backbone_bytes() as u64 + self.least_cache(model);
        }
        let available = rooms
            .iter()
            .fold(0u64, |total, room| total.saturating_add(room.total));
        if available >= needed {
            self.check_experts(self.present(), self.present().count() > 1)?;
            self.present().try_for_each(|rank| self.check_heads(rank))?;
            let what = "as nearly as this split can cut it, the ranks must hold more than".into();
            return Ok(self.refusal(what, available, available));
        }
        Ok(self.refusal("the ranks must hold".into(), needed, available))
    }
}
