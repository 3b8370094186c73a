//! Weights on the wire: an [`Offer`], then the bytes of each matrix that it lists.

use std::{ops::Range, path::PathBuf};

use partita_engine::{
    Activation, Backbone, Expert, Format, LayerShard, Linear, Matrix, Part, Piece, ShardWeights,
};
use serde::{Deserialize, Serialize};

use super::malformed;
use crate::Result;

/// The BLAKE3 hash of some weights' matrices, joined. Ranks name their cache entries by it.
pub(crate) type ShardKey = [u8; 32];

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Offer {
    pub description: Description,
    /// For a rank that may have the weights on its disk.
    pub key: Option<ShardKey>,
    pub origin: Option<Origin>,
}

/// Which of the model's weights they are.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Origin {
    Experts {
        unit: usize,
        slices: Vec<Piece>,
    },
    Head(Range<usize>),
    Backbone {
        layer: usize,
        head_shares: Vec<f64>,
        member: usize,
    },
}

impl Origin {
    pub(crate) fn of(unit: usize, part: &Part) -> Self {
        match part {
            Part::Pieces(slices) => Self::Experts {
                unit,
                slices: slices.clone(),
            },
            Part::Tokens(tokens) => Self::Head(tokens.clone()),
        }
    }
}

/// Where the coordinator has its model from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ModelSource {
    /// An absolute path, which may be on a shared disk.
    pub path: PathBuf,
    /// `None` unless it is from the hub.
    pub name: Option<String>,
    pub quantize: Option<Format>,
}

/// Weights that travel, and are cached, together.
#[derive(Clone, Debug)]
pub(crate) enum Weights {
    Shard(ShardWeights),
    /// One layer of a stage's backbone.
    Backbone(Backbone),
}

/// All about some [`Weights`] but their matrices' bytes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Description {
    Experts {
        activation: Activation,
        hidden: u32,
        layer_experts: u32,
        slices: Vec<SliceShapes>,
    },
    Head(Shape),
    Backbone(Backbone),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct SliceShapes {
    expert: u32,
    gate: Option<LinearShape>,
    up: LinearShape,
    down: LinearShape,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Shape {
    pub format: Format,
    pub rows: usize,
    pub columns: usize,
}

/// A bias follows its matrix as one more, of a single F32 row.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct LinearShape {
    weight: Shape,
    biased: bool,
}

impl Shape {
    fn of(matrix: &Matrix) -> Self {
        Self {
            format: matrix.format(),
            rows: matrix.rows(),
            columns: matrix.columns(),
        }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.rows
            .saturating_mul(self.format.bytes(self.columns.min(u32::MAX as usize)))
    }
}

impl LinearShape {
    fn of(linear: &Linear) -> Self {
        Self {
            weight: Shape::of(&linear.weight),
            biased: linear.bias.is_some(),
        }
    }

    fn shapes(self) -> impl Iterator<Item = Shape> {
        let bias = Shape {
            format: Format::F32,
            rows: 1,
            columns: self.weight.rows,
        };
        [self.weight].into_iter().chain(self.biased.then_some(bias))
    }

    fn assemble(self, matrices: &mut impl Iterator<Item = Matrix>) -> Result<Linear> {
        let weight = next(matrices)?;
        let bias = if self.biased {
            Some(next(matrices)?.to_values()?)
        } else {
            None
        };
        Ok(Linear { weight, bias })
    }
}

fn next(matrices: &mut impl Iterator<Item = Matrix>) -> Result<Matrix> {
    matrices
        .next()
        .ok_or_else(|| malformed("a matrix is missing"))
}

impl SliceShapes {
    fn of((expert, slice): &(usize, Expert)) -> Self {
        Self {
            expert: *expert as u32,
            gate: slice.gate.as_ref().map(LinearShape::of),
            up: LinearShape::of(&slice.up),
            down: LinearShape::of(&slice.down),
        }
    }

    fn shapes(&self) -> impl Iterator<Item = Shape> {
        self.gate
            .into_iter()
            .chain([self.up, self.down])
            .flat_map(LinearShape::shapes)
    }

    fn assemble(self, matrices: &mut impl Iterator<Item = Matrix>) -> Result<(usize, Expert)> {
        let gate = self.gate.map(|gate| gate.assemble(matrices)).transpose()?;
        let (up, down) = (self.up.assemble(matrices)?, self.down.assemble(matrices)?);
        Ok((self.expert as usize, Expert { gate, up, down }))
    }
}

impl Weights {
    pub(crate) fn describe(&self) -> Description {
        match self {
            Self::Backbone(layer) => Description::Backbone(layer.clone()),
            Self::Shard(ShardWeights::Head(head)) => Description::Head(Shape::of(head)),
            Self::Shard(ShardWeights::Experts(shard)) => Description::Experts {
                activation: shard.activation(),
                hidden: shard.hidden() as u32,
                layer_experts: shard.layer_experts() as u32,
                slices: shard.pieces().iter().map(SliceShapes::of).collect(),
            },
        }
    }

    /// Its matrices in the order in which they travel, not yet read.
    pub(crate) fn matrices(&self) -> Result<Vec<Matrix>> {
        let shard = match self {
            Self::Backbone(layer) => return Ok(layer.matrices()),
            Self::Shard(ShardWeights::Head(head)) => return Ok(vec![head.clone()]),
            Self::Shard(ShardWeights::Experts(shard)) => shard,
        };
        let mut matrices = Vec::new();
        for Linear { weight, bias } in shard.pieces().iter().flat_map(|(_, it)| it.linears()) {
            matrices.push(weight.clone());
            if let Some(bias) = bias {
                matrices.push(Matrix::from_values(Format::F32, 1, bias.len(), bias)?);
            }
        }
        Ok(matrices)
    }
}

impl Description {
    /// The shapes of [`Weights::matrices`].
    pub(crate) fn shapes(&self) -> Vec<Shape> {
        match self {
            Self::Backbone(layer) => layer.matrices().iter().map(Shape::of).collect(),
            Self::Head(shape) => vec![*shape],
            Self::Experts { slices, .. } => slices.iter().flat_map(SliceShapes::shapes).collect(),
        }
    }

    /// The weights that have these `matrices`, checked in full.
    pub(crate) fn assemble(self, matrices: Vec<Matrix>) -> Result<Weights> {
        let mut matrices = matrices.into_iter();
        Ok(match self {
            Self::Backbone(layer) => Weights::Backbone(layer.with_matrices(matrices.collect())?),
            Self::Head(_) => Weights::Shard(ShardWeights::Head(next(&mut matrices)?)),
            Self::Experts {
                activation,
                hidden,
                layer_experts,
                slices,
            } => {
                let slices = slices
                    .into_iter()
                    .map(|slice| slice.assemble(&mut matrices));
                let slices = slices.collect::<Result<_>>()?;
                let shard = LayerShard::new(activation, hidden as _, layer_experts as _, slices)?;
                Weights::Shard(ShardWeights::Experts(shard))
            }
        })
    }
}
