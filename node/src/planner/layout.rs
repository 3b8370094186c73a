//! The few numbers from which a plan follows.

use std::ops::Range;

use partita_engine::Division;
use serde::{Deserialize, Serialize};

use crate::protocol::Address;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Layout {
    pub stages: Vec<StageLayout>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct StageLayout {
    pub layers: Range<usize>,
    /// The ranks that hold heads. The first leads, and asks the other holders of experts for their
    /// partials.
    pub members: Vec<Member>,
    /// Has a share for every rank of the cluster. The last stage's also divides the output head.
    pub experts: Division,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Member {
    pub rank: Address,
    /// Its part of the heads, in any unit.
    pub heads: f64,
}

impl Member {
    /// A stage's only member.
    pub(crate) fn alone(rank: Address) -> Vec<Self> {
        vec![Self { rank, heads: 1.0 }]
    }
}

impl Layout {
    /// One stage, whose attention stays with the coordinator at `home`.
    pub(super) fn central(home: Address, layers: usize, experts: Division) -> Self {
        Self {
            stages: vec![StageLayout {
                layers: 0..layers,
                members: Member::alone(home),
                experts,
            }],
        }
    }

    pub(crate) fn leaders(&self) -> impl Iterator<Item = Address> {
        self.stages.iter().map(StageLayout::leader)
    }

    pub(crate) fn is_central(&self, home: Address) -> bool {
        matches!(&self.stages[..], [only] if only.members.iter().all(|member| member.rank == home))
    }
}

impl StageLayout {
    pub(super) fn leader(&self) -> Address {
        self.members[0].rank
    }

    /// The ranks that hold experts, each with its part of them from 0 to 1.
    pub(super) fn holders(&self) -> impl Iterator<Item = (Address, f64)> + Clone {
        let total: f64 = self.experts.shares.iter().sum();
        let shares = self.experts.shares.iter().map(move |share| share / total);
        shares.enumerate().filter(|(_, share)| *share > 0.0)
    }

    /// A rank's part of the heads, from 0 to 1.
    pub(super) fn heads_of(&self, rank: Address) -> f64 {
        let total: f64 = self.members.iter().map(|member| member.heads).sum();
        self.members
            .iter()
            .find(|member| member.rank == rank)
            .map_or(0.0, |it| it.heads / total)
    }
}
