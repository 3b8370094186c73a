//! Dealing out columns so that each rank's total follows its share.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::grouped::{ExpertLayer, Piece};

/// How a layer is cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ExpertCut {
    /// Every rank gets some columns of every expert: always balanced, but every row goes to all.
    Slices,
    /// Every expert goes to one rank: a row visits few ranks, but their loads vary with its routes.
    WholeExperts,
}

/// Kernels are fastest on multiples of this many columns or tokens.
const GRANULE: usize = 32;

/// Remembers what each rank has had, so that what one cut rounds away a later one makes up.
pub(super) struct Dealer {
    shares: Vec<f64>,
    /// Bytes that each rank has had too few.
    owed: Vec<f64>,
}

impl Dealer {
    /// `shares` are not negative, and one is positive.
    pub(super) fn new(shares: &[f64]) -> Self {
        let total: f64 = shares.iter().sum();
        Self {
            shares: shares.iter().map(|s| s / total).collect(),
            owed: vec![0.0; shares.len()],
        }
    }

    /// Each rank's part of `pieces`.
    pub(super) fn pieces(
        &mut self,
        layer: &ExpertLayer,
        pieces: &[Piece],
        split: ExpertCut,
    ) -> Vec<Vec<Piece>> {
        let granule = self.granule(pieces.iter().map(|piece| piece.columns.len()).sum());
        let mut dealt = vec![Vec::new(); self.shares.len()];
        for piece in pieces {
            let block = layer.experts()[piece.expert]
                .down
                .weight
                .format()
                .block_values();
            let unit = match split {
                ExpertCut::Slices => granule.next_multiple_of(block),
                ExpertCut::WholeExperts => piece.columns.len(),
            };
            for (rank, columns) in self.deal(piece.columns.clone(), unit, layer.bytes(piece)) {
                dealt[rank].push(Piece::new(piece.expert, columns));
            }
        }
        dealt
    }

    /// The ranks that get some of `tokens`, with their ranges.
    pub(super) fn tokens(&mut self, tokens: Range<usize>) -> Vec<(usize, Range<usize>)> {
        self.deal(tokens.clone(), self.granule(tokens.len()), tokens.len())
    }

    /// Finer than [`GRANULE`] only where that would leave ranks idle or far from their share.
    fn granule(&self, length: usize) -> usize {
        let ranks = self.shares.iter().filter(|&&share| share > 0.0).count();
        1 << (length / (4 * ranks)).clamp(1, GRANULE).ilog2()
    }

    /// Cuts `range`, which weighs `bytes`, at multiples of `unit` into at most one run per rank.
    fn deal(
        &mut self,
        range: Range<usize>,
        unit: usize,
        bytes: usize,
    ) -> Vec<(usize, Range<usize>)> {
        let units = range.len().div_ceil(unit.max(1));
        let unit_bytes = bytes as f64 / units as f64;
        let mut counts = vec![0; self.shares.len()];
        for (owed, share) in self.owed.iter_mut().zip(&self.shares) {
            *owed += share * bytes as f64;
        }
        for _ in 0..units {
            let takers = (0..counts.len())
                .rev()
                .filter(|&rank| self.shares[rank] > 0.0);
            let neediest = takers.max_by(|&a, &b| self.owed[a].total_cmp(&self.owed[b]));
            let rank = neediest.expect("one share is positive");
            counts[rank] += 1;
            self.owed[rank] -= unit_bytes;
        }
        let mut end = range.start;
        let run = |(rank, count): (usize, usize)| {
            let start = end;
            end = range.end.min(start + count * unit);
            (count > 0).then_some((rank, start..end))
        };
        counts.into_iter().enumerate().filter_map(run).collect()
    }
}
