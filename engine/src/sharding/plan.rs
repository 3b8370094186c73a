//! Who computes what.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{ExpertCut, Part, Workload, divide::Dealer};
use crate::error::{Error, Result, ensure};

/// The few numbers from which a plan follows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Division {
    /// Each rank's part of the layers, in any unit. Zero gives a rank nothing.
    pub shares: Vec<f64>,
    /// How layers are cut.
    pub split: ExpertCut,
    /// The one rank that holds the output head, or `None` to divide it by the shares.
    pub head: Option<usize>,
}

/// A part of a unit and the rank that computes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Assignment {
    /// The rank's index.
    pub rank: usize,
    /// What it computes; never empty.
    pub part: Part,
}

/// Has each column of each layer, and each token of the head, computed by exactly one rank.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExpertPlan {
    units: Vec<Vec<Assignment>>,
}

impl ExpertPlan {
    /// Divides `workload`.
    pub fn new(workload: &Workload, division: &Division) -> Result<Self> {
        Self::over(workload, 0..workload.units(), division).map(Self::from_units)
    }

    /// The plan with these assignments for each unit, which are in rank order.
    pub fn from_units(units: Vec<Vec<Assignment>>) -> Self {
        Self { units }
    }

    /// Divides only some `units` of `workload`, and gives the assignments of each.
    pub fn over(
        workload: &Workload,
        units: Range<usize>,
        division: &Division,
    ) -> Result<Vec<Vec<Assignment>>> {
        ensure(
            units.end <= workload.units(),
            format_args!(
                "there are {} units to divide, not {units:?}",
                workload.units()
            ),
        )?;
        let mut dealer = dealer(&division.shares)?;
        let assign = |unit| match (workload.whole(unit), division.head) {
            (part @ Part::Tokens(_), Some(rank)) => Ok(vec![Assignment { rank, part }]),
            (part, _) => deal(workload, unit, &part, division, &mut dealer),
        };
        units.map(assign).collect()
    }

    /// This plan with the parts of the `lost` ranks divided by `heirs`, who keep what they have.
    pub fn without(&self, workload: &Workload, lost: &[usize], heirs: &Division) -> Result<Self> {
        let mut dealer = dealer(&heirs.shares)?;
        let mut units = self.units.clone();
        for (unit, assignments) in units.iter_mut().enumerate() {
            let orphans: Vec<_> = assignments
                .extract_if(.., |a| lost.contains(&a.rank))
                .collect();
            for orphan in orphans {
                assignments.extend(deal(workload, unit, &orphan.part, heirs, &mut dealer)?);
            }
            assignments.sort_by_key(|assignment| assignment.rank);
        }
        Ok(Self { units })
    }

    /// Each unit's assignments, in rank order.
    pub fn units(&self) -> &[Vec<Assignment>] {
        &self.units
    }

    /// The size of each of `ranks` ranks' shards.
    pub fn bytes(&self, workload: &Workload, ranks: usize) -> Vec<u64> {
        let mut bytes = vec![0; ranks];
        for (unit, assignments) in self.units.iter().enumerate() {
            for Assignment { rank, part } in assignments {
                bytes[*rank] += workload.bytes(unit, part);
            }
        }
        bytes
    }
}

fn dealer(shares: &[f64]) -> Result<Dealer> {
    let total: f64 = shares.iter().sum();
    if shares.iter().all(|&share| share >= 0.0) && total > 0.0 && total.is_finite() {
        return Ok(Dealer::new(shares));
    }
    Err(Error::Input(format!(
        "shares must be finite, not negative and not all zero: {shares:?}"
    )))
}

fn deal(
    workload: &Workload,
    unit: usize,
    part: &Part,
    division: &Division,
    dealer: &mut Dealer,
) -> Result<Vec<Assignment>> {
    let parts: Vec<_> = match part {
        Part::Pieces(pieces) => {
            let dealt = dealer.pieces(workload.layer(unit)?, pieces, division.split);
            let held = dealt
                .into_iter()
                .enumerate()
                .filter(|(_, pieces)| !pieces.is_empty());
            held.map(|(rank, pieces)| (rank, Part::Pieces(pieces)))
                .collect()
        }
        Part::Tokens(tokens) => {
            let dealt = Dealer::new(&division.shares).tokens(tokens.clone());
            dealt
                .into_iter()
                .map(|(rank, tokens)| (rank, Part::Tokens(tokens)))
                .collect()
        }
    };
    Ok(parts
        .into_iter()
        .map(|(rank, part)| Assignment { rank, part })
        .collect())
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};

    use super::*;
    use crate::{Activation, Expert, ExpertLayer, Format, Matrix};

    fn workload(format: Format, layers: usize, widths: &[usize]) -> Workload {
        let matrix = |rows, columns| {
            let bytes = vec![0; rows * format.bytes(columns)];
            Matrix::from_bytes(format, rows, columns, bytes)
                .unwrap()
                .into()
        };
        let hidden = format.block_values();
        let expert = |&width| Expert {
            gate: None,
            up: matrix(width, hidden),
            down: matrix(hidden, width),
        };
        let layer = ExpertLayer::new(Activation::Relu2, widths.iter().map(expert).collect());
        Workload::of_layers(vec![layer.unwrap(); layers])
    }

    fn assert_covers_once(plan: &ExpertPlan, workload: &Workload, seed: u64) {
        for (unit, assignments) in plan.units().iter().enumerate() {
            let experts = workload.layer(unit).unwrap().experts();
            let mut counts: Vec<_> = experts.iter().map(|e| vec![0; e.width()]).collect();
            for Assignment { part, .. } in assignments {
                workload
                    .weights(unit, part)
                    .expect("pieces are aligned and of different experts");
                let Part::Pieces(pieces) = part else {
                    panic!("a layer has no tokens")
                };
                for piece in pieces {
                    counts[piece.expert][piece.columns.clone()]
                        .iter_mut()
                        .for_each(|n| *n += 1);
                }
            }
            assert!(
                counts.iter().flatten().all(|&count| count == 1),
                "seed {seed}"
            );
            assert!(assignments.is_sorted_by_key(|assignment| assignment.rank));
        }
    }

    #[test]
    fn every_column_is_computed_once_before_and_after_a_loss() {
        for seed in 0..300 {
            let rng = &mut ChaCha8Rng::seed_from_u64(seed);
            let format = [Format::F32, Format::Q8_0, Format::Q4_K][seed as usize % 3];
            let most = if format == Format::F32 { 150 } else { 5 };
            let widths = (0..rng.random_range(1..7)).map(|_| rng.random_range(0..most));
            let widths: Vec<_> = widths
                .map(|blocks| blocks * format.block_values())
                .collect();
            let workload = workload(format, 3, &widths);
            let ranks = rng.random_range(2..70);
            let mut shares: Vec<f64> = (0..ranks).map(|_| rng.random_range(0..4).into()).collect();
            shares[1] = 1.0;
            let split = [ExpertCut::Slices, ExpertCut::WholeExperts][seed as usize % 2];
            let mut division = Division {
                shares,
                split,
                head: None,
            };
            let plan = ExpertPlan::new(&workload, &division).unwrap();
            assert_covers_once(&plan, &workload, seed);

            division.shares[0] = 0.0;
            let after = plan.without(&workload, &[0], &division).unwrap();
            assert_covers_once(&after, &workload, seed);
            let idle = division.shares.iter().map(|&share| share == 0.0);
            assert!(
                after
                    .bytes(&workload, ranks)
                    .iter()
                    .zip(idle)
                    .all(|(&b, idle)| !idle || b == 0)
            );
            for (before, after) in plan.units().iter().zip(after.units()) {
                assert!(
                    before
                        .iter()
                        .all(|kept| kept.rank == 0 || after.contains(kept))
                );
            }
        }
    }

    #[test]
    fn coarse_blocks_still_follow_the_shares() {
        let workload = workload(Format::Q4_K, 2, &[768; 32]);
        let shares = vec![1.0, 2.0, 0.5, 3.5, 3.0];
        let division = Division {
            shares: shares.clone(),
            split: ExpertCut::Slices,
            head: None,
        };
        let bytes = ExpertPlan::new(&workload, &division)
            .unwrap()
            .bytes(&workload, 5);
        for (bytes, share) in bytes.iter().zip(shares) {
            assert!((*bytes as f64 / workload.total_bytes() as f64 - share / 10.0).abs() < 0.006);
        }
    }

    #[test]
    fn impossible_shares_are_refused() {
        for shares in [
            vec![],
            vec![0.0],
            vec![1.0, -0.5],
            vec![f64::NAN],
            vec![f64::INFINITY],
        ] {
            let division = Division {
                shares,
                split: ExpertCut::Slices,
                head: None,
            };
            assert!(ExpertPlan::new(&workload(Format::F32, 1, &[4]), &division).is_err());
        }
    }
}
