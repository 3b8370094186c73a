//! The unit of sharding.

use std::{collections::HashMap, ops::Range};

use serde::{Deserialize, Serialize};

/// A range of one expert's intermediate axis, cut between the down matrix's blocks.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Piece {
    /// The expert's index in its layer.
    pub expert: usize,
    /// Rows of the gate and up matrices, and columns of the down matrix.
    pub columns: Range<usize>,
}

impl Piece {
    /// The `columns` of `expert`.
    pub fn new(expert: usize, columns: Range<usize>) -> Self {
        Self { expert, columns }
    }
}

/// Sorts `pieces` into as few lists as possible in which no expert appears twice: one per shard.
pub(crate) fn bundle(pieces: &[Piece]) -> Vec<Vec<Piece>> {
    let mut bundles: Vec<Vec<Piece>> = Vec::new();
    let mut seen = HashMap::new();
    for piece in pieces {
        let earlier = seen.entry(piece.expert).or_insert(0);
        if *earlier == bundles.len() {
            bundles.push(Vec::new());
        }
        bundles[*earlier].push(piece.clone());
        *earlier += 1;
    }
    bundles
}
