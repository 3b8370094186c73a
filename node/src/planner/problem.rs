//! All that the planner knows: the model, the user's wishes, and the ranks and links as measured.

use std::{collections::BTreeMap, ops::Range};

use bytesize::ByteSize;
use partita_engine::{Backbone, Cost, GroupedOperationRequirement, Speeds, Workload};
use serde::{Deserialize, Serialize};

use super::Limits;
use crate::{
    Error, Result, Split,
    protocol::{Address, LinkSpeed, RankInfo},
};

/// Stands in where nothing was measured, and then only equals are compared.
const UNMEASURED: Cost = Cost {
    fixed: 0.0,
    per_byte: 1e-10,
    per_operation: 1e-11,
};

/// Ranks with the same device whose speeds differ by less than this factor are taken to be equal,
/// since a busy moment makes as much difference.
const NOISE: f64 = 1.3;

/// A message names the room of so many ranks.
const LISTED_RANKS: usize = 16;

#[derive(Clone)]
pub(crate) struct Problem {
    pub workload: Workload,
    pub preferences: Preferences,
    pub ranks: Vec<Candidate>,
    pub home: HomeDevices,
    /// The links between two remote ranks that were tried. `None` where there is no direct one.
    pub links: BTreeMap<Pair, Option<LinkSpeed>>,
    /// Each layer of the model without its experts.
    pub(super) backbones: Vec<Backbone>,
    needs: Needs,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Preferences {
    pub split: Split,
    pub stages: Option<usize>,
    pub limits: Limits,
}

/// The coordinator's devices. They can run attention even where they serve no rank.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct HomeDevices {
    pub address: Address,
    pub info: RankInfo,
    pub speeds: Option<Speeds>,
}

/// What the planner knows of one rank.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Candidate {
    pub name: String,
    /// The user's, where 1 is an average rank's.
    pub share: Option<f64>,
    /// The user's bound on its memory, beside what the rank itself reports.
    pub bound: Option<u64>,
    pub info: RankInfo,
    /// `None` where nothing was left to decide.
    pub speed: Option<Speed>,
    /// Why it is absent, if it is.
    pub absence: Option<String>,
    /// Whether its address belongs to no rank. It then counts as absent.
    pub is_vacant: bool,
}

impl Candidate {
    /// For the address of a rank that was removed, or of a coordinator that has no rank.
    pub(crate) fn vacant() -> Self {
        Self {
            name: "coordinator".into(),
            absence: Some("there is no such rank".into()),
            is_vacant: true,
            ..Self::default()
        }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Speed {
    pub devices: Speeds,
    /// Its link to the coordinator, unless it is in that process.
    pub link: Option<LinkSpeed>,
}

/// Two ranks, the lower address first.
pub(crate) type Pair = [Address; 2];

pub(crate) fn pair(one: Address, other: Address) -> Pair {
    [one.min(other), one.max(other)]
}

impl Problem {
    /// With no link between two remote ranks measured.
    pub(crate) fn new(
        workload: Workload,
        preferences: Preferences,
        ranks: Vec<Candidate>,
        home: HomeDevices,
    ) -> Result<Self> {
        let (mut backbones, mut needs) = (Vec::new(), Needs::default());
        if let Some(model) = workload.model() {
            let whole = |layer| model.backbone(layer, &[1.0], 0);
            backbones = (0..model.layer_count())
                .map(whole)
                .collect::<Result<_, _>>()?;
            needs.formats = model
                .formats()
                .iter()
                .map(|format| format!("{format:?}"))
                .collect();
            needs.mixers = model.mixers().into_iter().map(String::from).collect();
        }
        Ok(Self {
            workload,
            preferences,
            ranks,
            home,
            links: BTreeMap::new(),
            backbones,
            needs,
        })
    }

    pub(super) fn present(&self) -> impl Iterator<Item = Address> + Clone {
        (0..self.ranks.len()).filter(|&rank| self.ranks[rank].absence.is_none())
    }

    /// The number of addresses: the ranks', and the coordinator's if it has no rank.
    pub(super) fn addresses(&self) -> usize {
        self.ranks.len().max(self.home.address + 1)
    }

    pub(crate) fn name(&self, rank: Address) -> &str {
        self.ranks
            .get(rank)
            .map_or("coordinator", |rank| &rank.name)
    }

    pub(super) fn info(&self, rank: Address) -> &RankInfo {
        if rank == self.home.address {
            &self.home.info
        } else {
            &self.ranks[rank].info
        }
    }

    pub(super) fn layer_count(&self) -> usize {
        self.backbones.len()
    }

    /// The feed-forward blocks in these layers. Without a model, all belong to the only stage.
    pub(super) fn feed_forwards(&self, layers: Range<usize>) -> Range<usize> {
        let all = 0..self.workload.layers().len();
        self.workload
            .model()
            .map_or(all, |model| model.feed_forwards(layers))
    }

    pub(super) fn unit_bytes(&self, units: Range<usize>) -> u64 {
        units
            .map(|unit| self.workload.bytes(unit, &self.workload.whole(unit)))
            .sum()
    }

    pub(super) fn head_bytes(&self) -> u64 {
        self.unit_bytes(self.workload.layers().len()..self.workload.units())
    }

    pub(super) fn speeds(&self, rank: Address) -> Speeds {
        let own = self
            .ranks
            .get(rank)
            .and_then(|rank| rank.speed)
            .map(|speed| speed.devices);
        let home = self.home.speeds.filter(|_| rank == self.home.address);
        own.or(home).unwrap_or(Speeds {
            in_ram: UNMEASURED,
            on_gpu: None,
        })
    }

    /// The way between two ranks, or `None` if they are in one process.
    pub(super) fn link(&self, one: Address, other: Address) -> Option<LinkSpeed> {
        let to_home = |rank: Address| self.ranks.get(rank)?.speed?.link;
        let (a, b) = match (to_home(one), to_home(other)) {
            _ if one == other => return None,
            (Some(a), Some(b)) => (a, b),
            (a, b) => return a.or(b),
        };
        let bytes_per_second = a.bytes_per_second.min(b.bytes_per_second);
        Some(match self.links.get(&pair(one, other)) {
            Some(Some(direct)) => *direct,
            Some(None) => LinkSpeed {
                round_trip: a.round_trip + b.round_trip,
                bytes_per_second,
            },
            None => LinkSpeed {
                round_trip: a.round_trip.max(b.round_trip),
                bytes_per_second,
            },
        })
    }

    /// Gives ranks that differ only by noise the same speed, and so the same shares.
    pub(crate) fn without_noise(mut self) -> Self {
        let measured = self.ranks.clone();
        for rank in &mut self.ranks {
            let twins = measured
                .iter()
                .filter(|other| other.info.device == rank.info.device);
            let twins: Vec<_> = twins
                .filter_map(|other| Some(other.speed?.devices))
                .collect();
            if let Some(Speed { devices, .. }) = &mut rank.speed {
                devices.in_ram = best_alike(devices.in_ram, twins.iter().map(|it| it.in_ram));
                let on_gpu = twins.iter().filter_map(|it| it.on_gpu);
                devices.on_gpu = devices.on_gpu.map(|own| best_alike(own, on_gpu));
            }
        }
        self
    }

    /// The operations that a rank lacks for whole feed-forward blocks, or for `partial` ones.
    fn missing_operations(&self, rank: Address, partial: bool) -> Vec<GroupedOperationRequirement> {
        let mut needs = self.workload.requirements(partial);
        needs.retain(|need| !self.info(rank).operations.contains(need));
        needs
    }

    /// Fails unless all `ranks` can compute whole feed-forward blocks, or `partial` ones.
    pub(super) fn check_experts(
        &self,
        ranks: impl IntoIterator<Item = Address>,
        partial: bool,
    ) -> Result<()> {
        let mut lacking = Vec::new();
        for rank in ranks {
            self.check_kernels(rank, &self.needs.formats, &self.info(rank).formats)?;
            let missing = self.missing_operations(rank, partial);
            if !missing.is_empty() {
                lacking.push((self.name(rank).into(), missing));
            }
        }
        if lacking.is_empty() {
            Ok(())
        } else {
            Err(Error::MissingOperations(lacking))
        }
    }

    /// Fails unless a rank can hold heads.
    pub(super) fn check_heads(&self, rank: Address) -> Result<()> {
        self.check_kernels(rank, &self.needs.formats, &self.info(rank).formats)?;
        self.check_kernels(rank, &self.needs.mixers, &self.info(rank).mixers)
    }

    fn check_kernels(&self, rank: Address, needed: &[String], offered: &[String]) -> Result<()> {
        match needed.iter().find(|kind| !offered.contains(kind)) {
            None => Ok(()),
            Some(kind) => Err(Error::Rank(format!(
                "rank {} has no kernel for {kind}, which this model needs; upgrade it, or remove its `share`",
                self.name(rank)
            ))),
        }
    }

    pub(super) fn refusal(&self, what: String, needed: u64, available: u64) -> Error {
        let absent = |rank: &Candidate| Some((rank.name.clone(), rank.absence.clone()?));
        Error::DoesNotFit {
            what,
            needed,
            available,
            absent: (self.ranks.iter().filter(|rank| !rank.is_vacant))
                .filter_map(absent)
                .collect(),
        }
    }

    /// Has a refusal for lack of memory begin with the room that each rank has.
    pub(super) fn with_rooms(&self, mut refusal: Error) -> Error {
        if let Error::DoesNotFit { what, .. } = &mut refusal
            && let Ok(rooms) = self.rooms_for_weights()
        {
            let room = |rank| {
                format!(
                    "rank {} has {}",
                    self.name(rank),
                    ByteSize(rooms[rank].total)
                )
            };
            let mut listed: Vec<_> = self.present().take(LISTED_RANKS).map(room).collect();
            match self.present().count() {
                0 => return refusal,
                count if count > LISTED_RANKS => listed.push("and so on".into()),
                _ => {}
            }
            *what = format!("for its weights, {}; {what}", listed.join(", "));
        }
        refusal
    }
}

/// The kernels that a model needs, named as ranks name theirs.
#[derive(Clone, Default)]
struct Needs {
    formats: Vec<String>,
    mixers: Vec<String>,
}

/// The least of each part of the costs that are within [`NOISE`] of `own`. Noise only ever adds time.
fn best_alike(own: Cost, others: impl Iterator<Item = Cost>) -> Cost {
    let near = |a: f64, b: f64| a <= b * NOISE && b <= a * NOISE;
    let alike = others
        .filter(|it| near(it.per_byte, own.per_byte) && near(it.per_operation, own.per_operation));
    alike.fold(own, |best, other| Cost {
        fixed: best.fixed.min(other.fixed),
        per_byte: best.per_byte.min(other.per_byte),
        per_operation: best.per_operation.min(other.per_operation),
    })
}
