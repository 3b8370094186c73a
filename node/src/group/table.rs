//! Who holds what. Any stages that cover the model work with any holders of its experts, so the two
//! move independently.

use std::{collections::BTreeSet, ops::Range, sync::Arc};

use partita_engine::{Assignment, Offload, Part};

use super::{HeadPart, Home};
use crate::{
    Result, StageInfo,
    planner::{Capacity, Pair, StagePlan, pair},
    protocol::{Address, Holder, ShardId},
    rank::{Fallback, RankHandle, ShardHandle},
};

/// A part of a unit, loaded on a rank. The rank frees it when no table has it any more.
pub(crate) struct Holding {
    pub part: Part,
    pub offload: Offload,
    pub shard: ShardHandle,
}

impl Holding {
    pub(super) fn rank(&self) -> Address {
        self.shard.rank.address()
    }

    pub(super) fn is_lost(&self) -> bool {
        self.shard.rank.is_lost()
    }

    pub(super) fn serves(&self, assignment: &Assignment) -> bool {
        self.rank() == assignment.rank && !self.is_lost() && self.part == assignment.part
    }
}

/// A stage's backbone, loaded on its members.
pub(crate) struct LoadedStage {
    pub plan: StagePlan,
    /// For each member.
    pub backbones: Vec<ShardHandle>,
    /// The size of each member's backbone.
    pub weight_bytes: Vec<u64>,
}

impl LoadedStage {
    pub(super) fn is_intact(&self) -> bool {
        self.backbones
            .iter()
            .all(|backbone| !backbone.rank.is_lost())
    }

    pub(crate) fn leader(&self) -> Address {
        self.plan.members[0].rank
    }

    pub(crate) fn members(&self) -> Vec<Address> {
        self.plan.members.iter().map(|member| member.rank).collect()
    }
}

#[derive(Clone, Default)]
pub(crate) struct Table {
    /// Grows with every change.
    pub version: u64,
    /// Empty without a model, and while a GPU makes room for its next backbone.
    pub stages: Vec<Arc<LoadedStage>>,
    /// The holdings of each feed-forward block and of the output head, in rank order.
    pub units: Vec<Vec<Arc<Holding>>>,
    /// `None` without a model.
    pub capacity: Option<Capacity>,
}

/// Equal for tables that have the very same KV cache.
pub(crate) struct StateKey {
    backbones: Vec<ShardId>,
    capacity: Option<Capacity>,
}

impl Table {
    /// Whether steps can run under it. Lost experts are no obstacle, but lost heads are.
    pub(crate) fn is_usable(&self) -> bool {
        self.stages.is_empty() == self.capacity.is_none()
            && self.stages.iter().all(|it| it.is_intact())
    }

    fn backbones(&self) -> impl Iterator<Item = &ShardHandle> {
        self.stages.iter().flat_map(|stage| &stage.backbones)
    }

    pub(crate) fn state(&self) -> StateKey {
        StateKey {
            backbones: self.backbones().map(|it| it.id).collect(),
            capacity: self.capacity,
        }
    }

    pub(crate) fn has_state(&self, state: &StateKey) -> bool {
        self.capacity == state.capacity && self.backbones().map(|it| &it.id).eq(&state.backbones)
    }

    pub(crate) fn uses_gpu(&self) -> bool {
        self.ranks().iter().any(|rank| rank.info.gpu.is_some())
    }

    pub(crate) fn shares_backbone_with(&self, other: &Self) -> bool {
        (self.backbones()).any(|own| other.backbones().any(|it| it.id == own.id))
    }

    pub(super) fn has_lost_experts(&self) -> bool {
        self.units.iter().flatten().any(|holding| holding.is_lost())
    }

    /// Each handle that holds something and is not lost. The coordinator's address may have two.
    pub(crate) fn ranks(&self) -> Vec<Arc<RankHandle>> {
        let shards = self
            .units
            .iter()
            .flatten()
            .map(|holding| &holding.shard)
            .chain(self.backbones());
        let mut ranks: Vec<_> = shards
            .map(|shard| shard.rank.clone())
            .filter(|rank| !rank.is_lost())
            .collect();
        ranks.sort_by_key(|rank| (rank.address(), Arc::as_ptr(rank)));
        ranks.dedup_by_key(|rank| Arc::as_ptr(rank));
        ranks
    }

    fn holders_of(&self, home: &Home, layers: Range<usize>) -> impl Iterator<Item = Address> {
        let blocks = home
            .workload
            .model()
            .map_or(0..0, |model| model.feed_forwards(layers));
        self.units[blocks]
            .iter()
            .flatten()
            .filter(|it| !it.is_lost())
            .map(|it| it.rank())
    }

    pub(super) fn describe(&self, home: &Home) -> Vec<StageInfo> {
        let describe = |stage: &Arc<LoadedStage>| {
            stage
                .plan
                .describe(self.holders_of(home, stage.plan.layers.clone()), |rank| {
                    home.monitor.name(rank)
                })
        };
        self.stages.iter().map(describe).collect()
    }

    /// The pairs of ranks, the coordinator aside, between which rows pass.
    pub(crate) fn pairs(&self, home: &Home) -> BTreeSet<Pair> {
        let mut pairs = BTreeSet::new();
        for (index, stage) in self.stages.iter().enumerate() {
            let members = stage.members();
            let next = self.stages.get(index + 1).map(|it| it.members());
            let from_leader = self
                .holders_of(home, stage.plan.layers.clone())
                .chain(next.into_iter().flatten());
            pairs.extend(from_leader.map(|rank| pair(stage.leader(), rank)));
            pairs.extend(
                members
                    .iter()
                    .flat_map(|&one| members.iter().map(move |&other| pair(one, other))),
            );
        }
        pairs.retain(|&[one, other]| one != other && ![one, other].contains(&home.address()));
        pairs
    }
}

/// Where a table's experts and output head are computed, with the coordinator standing in for the
/// ranks that are lost by now.
pub(crate) struct Routing {
    /// For each feed-forward block.
    pub blocks: Vec<Vec<Holder>>,
    /// In the order of their tokens.
    pub head: Vec<HeadPart>,
    _fallbacks: Vec<ShardHandle>,
}

impl Routing {
    pub(crate) fn new(table: &Table, home: &Home) -> Result<Self> {
        let (mut blocks, mut head, mut fallbacks) = (Vec::new(), Vec::new(), Vec::new());
        for (unit, holdings) in table.units.iter().enumerate() {
            let mut holders = Vec::new();
            for of_rank in holdings.chunk_by(|a, b| Arc::ptr_eq(&a.shard.rank, &b.shard.rank)) {
                let is_lost = of_rank[0].is_lost();
                let rank = if is_lost {
                    home.address()
                } else {
                    of_rank[0].rank()
                };
                let experts = home
                    .workload
                    .layer(unit)
                    .map_or(0, |layer| layer.experts().len());
                let mut holder = Holder {
                    rank,
                    shards: Vec::new(),
                    experts: vec![false; experts],
                };
                for holding in of_rank {
                    let shard = if is_lost {
                        fallbacks.push_mut(stand_in(home, unit, holding)?).id
                    } else {
                        holding.shard.id
                    };
                    holder.shards.push(shard);
                    match &holding.part {
                        Part::Pieces(slices) => slices
                            .iter()
                            .for_each(|slice| holder.experts[slice.expert] = true),
                        Part::Tokens(tokens) => head.push(HeadPart {
                            rank,
                            shard,
                            tokens: tokens.clone(),
                        }),
                    }
                }
                holders.push(holder);
            }
            if unit < home.workload.layers().len() {
                blocks.push(holders);
            }
        }
        head.sort_by_key(|part| part.tokens.start);
        Ok(Self {
            blocks,
            head,
            _fallbacks: fallbacks,
        })
    }
}

fn stand_in(home: &Home, unit: usize, lost: &Holding) -> Result<ShardHandle> {
    home.handle.stand_in(Fallback {
        workload: home.workload.clone(),
        unit,
        part: lost.part.clone(),
        cpu: home.rank().placer.cpu().clone(),
        monitor: home.monitor.clone(),
    })
}
