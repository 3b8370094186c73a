//! Weights on the wire: a [`Layout`], then the bytes of each matrix that it lists.

use bytes::Bytes;
use partita_engine::{Activation, Expert, Format, LayerShard, Linear, Matrix, ShardWeights};
use serde::{Deserialize, Serialize};

use super::malformed;
use crate::{Result, limits::BAND_BYTES};

/// The BLAKE3 hash of a cargo's matrices, joined.
pub(crate) type ShardKey = [u8; 32];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Layout {
    Experts {
        activation: Activation,
        hidden: u32,
        layer_experts: u32,
        pieces: Vec<PieceLayout>,
    },
    Head(Shape),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PieceLayout {
    expert: u32,
    gate: Option<Shape>,
    up: Shape,
    down: Shape,
}

/// A bias follows its matrix as one more, of a single F32 row.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Shape {
    format: Format,
    rows: u32,
    columns: u32,
    biased: bool,
}

impl Shape {
    fn of(Linear { weight, bias }: &Linear) -> Self {
        let (rows, columns) = (weight.rows() as u32, weight.columns() as u32);
        Self {
            format: weight.format(),
            rows,
            columns,
            biased: bias.is_some(),
        }
    }

    fn lengths(self) -> impl Iterator<Item = usize> {
        let (rows, row_bytes) = (self.rows as usize, self.format.bytes(self.columns as usize));
        let bias = self.biased.then(|| Format::F32.bytes(rows));
        [rows.saturating_mul(row_bytes)].into_iter().chain(bias)
    }

    fn assemble(self, matrices: &mut impl Iterator<Item = Bytes>) -> Result<Linear> {
        let mut next = || {
            matrices
                .next()
                .ok_or_else(|| malformed("a matrix is missing"))
        };
        let (rows, columns) = (self.rows as usize, self.columns as usize);
        let weight = Matrix::from_bytes(self.format, rows, columns, next()?)?;
        let bias = self.biased.then(next).transpose()?;
        Ok(Linear {
            weight,
            bias: bias.as_deref().map(bytemuck::pod_collect_to_vec),
        })
    }
}

impl Layout {
    pub(crate) fn of(cargo: &ShardWeights) -> Self {
        let piece = |(expert, weights): &(usize, Expert)| PieceLayout {
            expert: *expert as u32,
            gate: weights.gate.as_ref().map(Shape::of),
            up: Shape::of(&weights.up),
            down: Shape::of(&weights.down),
        };
        match cargo {
            ShardWeights::Head(head) => Self::Head(Shape::of(&head.clone().into())),
            ShardWeights::Experts(parcel) => Self::Experts {
                activation: parcel.activation(),
                hidden: parcel.hidden() as u32,
                layer_experts: parcel.layer_experts() as u32,
                pieces: parcel.pieces().iter().map(piece).collect(),
            },
        }
    }

    /// The size of each matrix, in the order of [`matrices`].
    pub(crate) fn lengths(&self) -> Vec<usize> {
        let shapes = |piece: &PieceLayout| piece.gate.into_iter().chain([piece.up, piece.down]);
        match self {
            Self::Head(shape) => shape.lengths().collect(),
            Self::Experts { pieces, .. } => pieces
                .iter()
                .flat_map(shapes)
                .flat_map(Shape::lengths)
                .collect(),
        }
    }

    /// The cargo whose [`matrices`] had these bytes.
    pub(crate) fn assemble(self, matrices: Vec<Bytes>) -> Result<ShardWeights> {
        let matrices = &mut matrices.into_iter();
        match self {
            Self::Head(shape) => Ok(ShardWeights::Head(shape.assemble(matrices)?.weight)),
            Self::Experts {
                activation,
                hidden,
                layer_experts,
                pieces,
            } => {
                let piece = |PieceLayout {
                                 expert,
                                 gate,
                                 up,
                                 down,
                             }| {
                    let gate = gate.map(|gate| gate.assemble(matrices)).transpose()?;
                    let (up, down) = (up.assemble(matrices)?, down.assemble(matrices)?);
                    Ok((expert as usize, Expert { gate, up, down }))
                };
                let pieces = pieces.into_iter().map(piece).collect::<Result<_>>()?;
                let parcel = LayerShard::new(activation, hidden as _, layer_experts as _, pieces)?;
                Ok(ShardWeights::Experts(parcel))
            }
        }
    }
}

/// A cargo's matrices in the order in which they travel, cut into bands and not yet read.
pub(crate) fn matrices(cargo: &ShardWeights) -> Result<Vec<Matrix>> {
    let parcel = match cargo {
        ShardWeights::Head(head) => return Ok(head.bands(BAND_BYTES).collect()),
        ShardWeights::Experts(parcel) => parcel,
    };
    let mut bands = Vec::new();
    for Linear { weight, bias } in parcel
        .pieces()
        .iter()
        .flat_map(|(_, piece)| piece.linears())
    {
        bands.extend(weight.bands(BAND_BYTES));
        if let Some(bias) = bias {
            bands.push(Matrix::from_values(Format::F32, 1, bias.len(), bias)?);
        }
    }
    Ok(bands)
}
