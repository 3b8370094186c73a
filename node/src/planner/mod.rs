//! Choosing a plan: who gets how much, cut which way, by predicted time and within memory.

mod fill;
mod forecast;
mod remembered;

use fill::{Vessel, fill};
pub(crate) use forecast::{Forecaster, PROMPT_TOKENS};
use partita_engine::{Division, ExpertCut, ExpertPlan, Speeds, Workload};
pub(crate) use remembered::Remembered;

use crate::{Error, Result, member::LinkSpeed};

/// A new plan moves weights and misses the ranks' caches, so it must be this much faster.
const WORTH_CHANGING: f64 = 1.1;

/// A rank's measured speed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Speed {
    pub devices: Speeds,
    /// `None` inside the coordinator.
    pub link: Option<LinkSpeed>,
}

/// What the planner knows of one seat. An absent rank has no memory.
#[derive(Clone, Debug, Default)]
pub(crate) struct Candidate {
    pub name: String,
    /// The user's, where 1 is an average rank's.
    pub share: Option<f64>,
    pub memory: u64,
    /// How much of that is on its GPU.
    pub gpu_room: u64,
    /// `None` where nothing was left to decide.
    pub speed: Option<Speed>,
    /// Why it is absent, if it is.
    pub absence: Option<String>,
}

pub(crate) struct Planner<'a> {
    pub workload: &'a Workload,
    pub ranks: &'a [Candidate],
}

impl Planner<'_> {
    /// The fastest division that fits, or `previous` if that fits and is nearly as fast.
    pub(crate) fn choose(&self, previous: Option<Division>) -> Result<(Division, ExpertPlan)> {
        self.check_total()?;
        let forecaster = Forecaster::new(self.workload, self.ranks);
        let mut refusal = None;
        let mut weigh = |division: Division, handicap: f64| {
            let plan = self.fitting(ExpertPlan::new(self.workload, &division).map_err(Error::from));
            let plan = plan
                .map_err(|cause| refusal = refusal.take().or(Some(cause)))
                .ok()?;
            Some((
                forecaster.forecast(&plan).request_seconds() * handicap,
                division,
                plan,
            ))
        };
        let fresh = self
            .divisions(&forecaster)
            .into_iter()
            .map(|division| (division, 1.0));
        let kept = previous.map(|division| (division, 1.0 / WORTH_CHANGING));
        let weighed = fresh
            .chain(kept)
            .filter_map(|(division, handicap)| weigh(division, handicap));
        let best = weighed.min_by(|a, b| a.0.total_cmp(&b.0));
        let (_, division, plan) =
            best.ok_or_else(|| refusal.unwrap_or_else(|| self.shortfall()))?;
        Ok((division, plan))
    }

    /// `plan` with the parts of absent ranks divided among the others, which keep what they have.
    pub(crate) fn cover(&self, division: &Division, plan: &ExpertPlan) -> Result<ExpertPlan> {
        let held = plan.bytes(self.workload, self.ranks.len());
        let absent = |&seat: &usize| self.ranks[seat].absence.is_some();
        let lost: Vec<_> = (0..self.ranks.len()).filter(absent).collect();
        let orphaned: u64 = lost.iter().map(|&seat| held[seat]).sum();
        if orphaned == 0 {
            return Ok(plan.clone());
        }
        self.check_total()?;
        let total: f64 = division.shares.iter().sum();
        let heir = |((rank, held), share): ((&Candidate, &u64), &f64)| {
            let room = rank.memory.saturating_sub(*held) as f64 / orphaned as f64;
            // A rank that was given nothing is a spare: it takes only what the others cannot.
            let (base, slope) = if *share > 0.0 {
                (0.0, total / share)
            } else {
                (1e9, 1.0)
            };
            Vessel { base, slope, room }
        };
        let heirs: Vec<_> = self
            .ranks
            .iter()
            .zip(&held)
            .zip(&division.shares)
            .map(heir)
            .collect();
        let shares = fill(1.0, &heirs).ok_or_else(|| self.shortfall())?;
        let attempt = |split| {
            let heirs = Division {
                shares: shares.clone(),
                split,
                head: None,
            };
            self.fitting(
                plan.without(self.workload, &lost, &heirs)
                    .map_err(Error::from),
            )
        };
        attempt(division.split).or_else(|_| attempt(ExpertCut::Slices))
    }

    /// The divisions worth weighing: over the best one, two, three... ranks, cut either way.
    fn divisions(&self, forecaster: &Forecaster) -> Vec<Division> {
        let present = || self.ranks.iter().filter(|rank| rank.absence.is_none());
        let average: f64 = present().map(|rank| rank.share.unwrap_or(1.0)).sum();
        let given = |rank: &Candidate| match rank.absence {
            Some(_) => Some(0.0),
            None if average == 0.0 => Some(1.0),
            None => rank.share.map(|share| share / average),
        };
        let given: Vec<_> = self.ranks.iter().map(given).collect();
        let mut open: Vec<_> = (0..given.len())
            .filter(|&seat| given[seat].is_none())
            .collect();
        let alone = |seat: usize| forecaster.vessels(seat)[0].level(1.0);
        open.sort_by(|&a, &b| alone(a).total_cmp(&alone(b)));

        let rest = 1.0 - given.iter().flatten().sum::<f64>();
        let shares_over = |count: usize| {
            let mut shares: Vec<_> = given.iter().map(|share| share.unwrap_or(0.0)).collect();
            if count > 0 {
                let vessels: Vec<_> = open[..count]
                    .iter()
                    .flat_map(|&seat| forecaster.vessels(seat))
                    .collect();
                for (&seat, amounts) in open.iter().zip(fill(rest, &vessels)?.chunks(2)) {
                    shares[seat] = amounts.iter().sum();
                }
            }
            Some(shares)
        };
        let fewer = |&count: &usize| (count > 1).then(|| count * 3 / 4);
        let counts = std::iter::successors(Some(open.len()), fewer);
        let mut all_shares: Vec<_> = counts.filter_map(shares_over).collect();
        all_shares.dedup();

        let measured = present().all(|rank| rank.speed.is_some());
        let splits = &[ExpertCut::Slices, ExpertCut::WholeExperts][..1 + usize::from(measured)];
        // Logits are wide, so on a slow link the head is best left beside the decoder.
        let own = self
            .ranks
            .iter()
            .position(|r| r.speed.is_some_and(|s| s.link.is_none()));
        let own = own.filter(|&seat| given[seat].is_none());
        let mut divisions = Vec::new();
        for shares in all_shares {
            for head in [None].into_iter().chain(own.map(Some)) {
                divisions.extend(splits.iter().map(|&split| Division {
                    shares: shares.clone(),
                    split,
                    head,
                }));
            }
        }
        divisions
    }

    fn fitting(&self, plan: Result<ExpertPlan>) -> Result<ExpertPlan> {
        let plan = plan?;
        let held = plan.bytes(self.workload, self.ranks.len());
        match self
            .ranks
            .iter()
            .zip(held)
            .find(|(rank, held)| *held > rank.memory)
        {
            None => Ok(plan),
            Some((rank, held)) => Err(self.refusal(
                format!("the share of rank {} takes", rank.name),
                held,
                rank.memory,
            )),
        }
    }

    fn memory(&self) -> u64 {
        self.ranks
            .iter()
            .fold(0, |total, rank| total.saturating_add(rank.memory))
    }

    fn check_total(&self) -> Result<()> {
        let nobody = self.ranks.iter().all(|rank| rank.absence.is_some());
        if nobody || self.memory() < self.workload.total_bytes() {
            return Err(self.shortfall());
        }
        Ok(())
    }

    fn shortfall(&self) -> Error {
        self.refusal(
            "the ranks must hold".into(),
            self.workload.total_bytes(),
            self.memory(),
        )
    }

    fn refusal(&self, what: String, needed: u64, available: u64) -> Error {
        let absent = |rank: &Candidate| Some((rank.name.clone(), rank.absence.clone()?));
        let absent = self.ranks.iter().filter_map(absent).collect();
        Error::DoesNotFit {
            what,
            needed,
            available,
            absent,
        }
    }
}

#[cfg(test)]
mod tests;
