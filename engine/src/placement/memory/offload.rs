//! Which of a rank's weights lie on its GPU: those that a token is likeliest to read.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::ExpertStatistics;
use crate::{
    error::Result,
    footprint::{matrix_bytes, table_bytes},
    sharding::{Part, ShardWeights, Workload},
};

/// A layer that is whole on the decoder's GPU spares each token a visit to the host, in which the
/// CPU would read about this many bytes.
const VISIT_BYTES: f64 = 8e6;

/// Weights move only if that spares at least this part of what a token reads from RAM.
const LEAST_GAIN: f64 = 0.05;

/// The experts of a part that stay in RAM. An output head counts as expert 0.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offload(BTreeSet<usize>);

/// One piece, or a head.
struct Claim {
    part: usize,
    expert: usize,
    bytes: u64,
    /// Reads of RAM that each of its bytes spares a token.
    worth: f64,
}

impl Offload {
    /// These experts.
    pub fn of(experts: impl IntoIterator<Item = usize>) -> Self {
        Self(BTreeSet::from_iter(experts))
    }

    pub(in crate::placement) fn has(&self, expert: usize) -> bool {
        self.0.contains(&expert)
    }

    /// What must be offloaded from each of a rank's `parts`, each with its unit, for the rest to fit in
    /// `room` bytes. `with_decoder` says that the decoder is on the same GPU.
    pub fn choose(
        workload: &Workload,
        parts: &[(usize, &Part)],
        usage: &ExpertStatistics,
        mut room: u64,
        with_decoder: bool,
    ) -> Result<Vec<Self>> {
        let mut claims = Vec::new();
        for (index, &(unit, part)) in parts.iter().enumerate() {
            let mut own = Claim::weighed(workload, index, unit, part, usage)?;
            if let Part::Pieces(_) = part {
                own.sort_by(|a, b| b.worth.total_cmp(&a.worth));
                if with_decoder && *part == workload.whole(unit) {
                    reward_completion(&mut own);
                }
            }
            claims.extend(own);
        }
        // Equals stay in order of unit, so that they fill whole layers.
        claims.sort_by(|a, b| b.worth.total_cmp(&a.worth));
        let mut offloads = vec![Self::default(); parts.len()];
        for Claim {
            part,
            expert,
            bytes,
            ..
        } in claims
        {
            match room.checked_sub(bytes) {
                Some(left) => room = left,
                None => _ = offloads[part].0.insert(expert),
            }
        }
        Ok(offloads)
    }

    /// A better choice than `held` within the same memory, if there is one. It is made from the
    /// `earlier` routes and judged by the `recent` ones, so that chance does not pass for a gain.
    pub fn revise(
        workload: &Workload,
        parts: &[(usize, &Part)],
        held: &[Self],
        [earlier, recent]: [&ExpertStatistics; 2],
        with_decoder: bool,
    ) -> Result<Option<Vec<Self>>> {
        let sizes = parts
            .iter()
            .zip(held)
            .map(|(&(unit, part), it)| it.gpu_bytes(workload, unit, part));
        let chosen = Self::choose(
            workload,
            parts,
            earlier,
            sizes.sum::<Result<_>>()?,
            with_decoder,
        )?;
        let (mut before, mut after) = (0.0, 0.0);
        for (index, &(unit, part)) in parts.iter().enumerate() {
            let claims = Claim::weighed(workload, index, unit, part, recent)?;
            let is_whole = with_decoder && *part == workload.whole(unit);
            before += held[index].ram_reads(&claims, is_whole);
            after += chosen[index].ram_reads(&claims, is_whole);
        }
        Ok((after < before * (1.0 - LEAST_GAIN)).then_some(chosen))
    }

    /// The bytes that a token reads from RAM, and its visit if the layer `is_whole` otherwise.
    fn ram_reads(&self, claims: &[Claim], is_whole: bool) -> f64 {
        let offloaded = claims.iter().filter(|claim| self.has(claim.expert));
        let visit = f64::from(is_whole && !self.0.is_empty()) * VISIT_BYTES;
        visit
            + offloaded
                .map(|claim| claim.worth * claim.bytes as f64)
                .sum::<f64>()
    }

    /// The most that the rest of `part` takes on a GPU.
    pub fn gpu_bytes(&self, workload: &Workload, unit: usize, part: &Part) -> Result<u64> {
        let claims = Claim::all(workload, 0, unit, part)?;
        Ok(claims
            .iter()
            .filter(|claim| !self.has(claim.expert))
            .map(|claim| claim.bytes)
            .sum())
    }
}

impl Claim {
    /// The claims of a part, each worth as much as it is used.
    fn weighed(
        workload: &Workload,
        index: usize,
        unit: usize,
        part: &Part,
        usage: &ExpertStatistics,
    ) -> Result<Vec<Self>> {
        let mut claims = Self::all(workload, index, unit, part)?;
        if let Part::Pieces(_) = part {
            let frequencies = usage.frequencies(workload, unit);
            (claims.iter_mut()).for_each(|claim| claim.worth = frequencies[claim.expert]);
        }
        Ok(claims)
    }

    fn all(workload: &Workload, index: usize, unit: usize, part: &Part) -> Result<Vec<Self>> {
        let claim = |expert, bytes| Self {
            part: index,
            expert,
            bytes,
            worth: 1.0,
        };
        Ok(match workload.weights(unit, part)? {
            ShardWeights::Head(head) => vec![claim(0, matrix_bytes(head.shape()) + table_bytes(0))],
            ShardWeights::Experts(shard) => {
                // Any piece may turn out to be alone in its bank.
                let table = table_bytes(shard.layer_experts());
                let pieces = shard.pieces().iter().map(|(expert, piece)| {
                    let matrices = piece.linears().map(|it| matrix_bytes(it.weight.shape()));
                    claim(*expert, matrices.sum::<u64>() + table)
                });
                pieces.collect()
            }
        })
    }
}

/// Shares the worth of completing a layer among its least used experts, which then go together.
/// They never overtake what every token reads.
fn reward_completion(claims: &mut [Claim]) {
    let (mut spared, mut bytes, mut first) = (VISIT_BYTES, 0.0, claims.len());
    while first > 0 && claims[first - 1].worth < f64::min(spared / bytes, 1.0) {
        first -= 1;
        spared += claims[first].worth * claims[first].bytes as f64;
        bytes += claims[first].bytes as f64;
    }
    let worth = f64::min(spared / bytes, 1.0f64.next_down());
    claims[first..]
        .iter_mut()
        .for_each(|claim| claim.worth = worth);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Activation, Expert, ExpertLayer, Format, Matrix, Route, Routes};

    const EXPERT: u64 = 65 << 20;

    /// Two layers of 16 experts of 64 MiB and, last, a dense one.
    fn workload() -> Workload {
        let matrix = || {
            Matrix::random(Format::BF16, 4096, 4096, 0, 1.0)
                .unwrap()
                .into()
        };
        let expert = Expert {
            gate: None,
            up: matrix(),
            down: matrix(),
        };
        let layer =
            |count| ExpertLayer::new(Activation::Relu2, vec![expert.clone(); count]).unwrap();
        Workload::of_layers(vec![layer(16), layer(16), layer(1)])
    }

    fn offloads(
        usage: &ExpertStatistics,
        experts_that_fit: u64,
        with_decoder: bool,
    ) -> Vec<Vec<usize>> {
        let workload = &workload();
        let wholes = [0, 1, 2].map(|unit| workload.whole(unit));
        let parts: Vec<_> = wholes.iter().enumerate().collect();
        let room = experts_that_fit * EXPERT;
        let offloads = Offload::choose(workload, &parts, usage, room, with_decoder).unwrap();
        let held = parts
            .iter()
            .zip(&offloads)
            .map(|(&(unit, part), it)| it.gpu_bytes(workload, unit, part));
        assert!(held.sum::<Result<u64>>().unwrap() <= room);
        offloads
            .into_iter()
            .map(|offload| Vec::from_iter(offload.0))
            .collect()
    }

    #[test]
    fn what_every_token_reads_goes_first_and_equals_fill_whole_layers() {
        let all = Vec::from_iter(0..16);
        assert_eq!(
            offloads(&ExpertStatistics::default(), 1, true),
            [all.clone(), all, vec![]]
        );
        assert_eq!(
            offloads(&ExpertStatistics::default(), 31, true),
            [vec![], vec![14, 15], vec![]]
        );
    }

    #[test]
    fn the_most_used_experts_come_next() {
        let mut usage = ExpertStatistics::default();
        for (layer, favourite) in [(0, 11), (1, 5)] {
            let routes = vec![
                Route {
                    expert: favourite,
                    weight: 1.0
                };
                1000
            ];
            usage.count(layer, &Routes::new(1, routes).unwrap());
        }
        let but = |favourite| {
            (0..16)
                .filter(|&expert| expert != favourite)
                .collect::<Vec<_>>()
        };
        for with_decoder in [true, false] {
            assert_eq!(offloads(&usage, 3, with_decoder), [but(11), but(5), vec![]]);
        }
    }

    #[test]
    fn a_choice_is_revised_only_for_favourites_that_last() {
        let favouring = |expert: u32| {
            let mut usage = ExpertStatistics::default();
            let routes = Routes::new(
                1,
                vec![
                    Route {
                        expert,
                        weight: 1.0
                    };
                    1000
                ],
            )
            .unwrap();
            (0..2).for_each(|layer| usage.count(layer, &routes));
            usage
        };
        let workload = &workload();
        let wholes = [0, 1, 2].map(|unit| workload.whole(unit));
        let parts: Vec<_> = wholes.iter().enumerate().collect();
        let held = Offload::choose(workload, &parts, &favouring(3), 3 * EXPERT, true).unwrap();
        let revise = |earlier, recent| {
            Offload::revise(
                workload,
                &parts,
                &held,
                [&favouring(earlier), &favouring(recent)],
                true,
            )
            .unwrap()
        };
        let without_nine = Offload::of((0..16).filter(|&expert| expert != 9));
        assert_eq!(
            revise(9, 9),
            Some(vec![without_nine.clone(), without_nine, Offload::default()])
        );
        assert_eq!(revise(3, 3), None);
        assert_eq!(revise(9, 5), None);
    }
}
