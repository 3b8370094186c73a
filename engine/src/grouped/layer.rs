//! The weights of a layer of experts, and the shards that it is cut into.

use super::{Activation, DownBiases, Piece, PostReduce, Routes, Rows};
use crate::{
    cost::Demand,
    error::{Error, Result},
    limits::MAX_EXPERTS,
    weights::Linear,
};

/// One expert's weights. Its width, the length of the intermediate axis, is its own.
#[derive(Clone, Debug)]
pub struct Expert {
    /// `[width, hidden]`; present for a gated product and absent for ReLU squared.
    pub gate: Option<Linear>,
    /// `[width, hidden]`.
    pub up: Linear,
    /// `[hidden, width]`. Its bias is the post-reduce term.
    pub down: Linear,
}

impl Expert {
    /// The length of the intermediate axis.
    pub fn width(&self) -> usize {
        self.up.weight.rows()
    }

    /// The gate, if there is one, then up, then down.
    #[doc(hidden)]
    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        self.gate.iter().chain([&self.up, &self.down])
    }

    /// The size of the stored matrices.
    pub fn bytes(&self) -> usize {
        self.linears().map(|linear| linear.weight.bytes()).sum()
    }

    /// What one row asks of it.
    pub(crate) fn demand(&self) -> Demand {
        self.linears()
            .map(|it| Demand::product(it.weight.shape(), 1))
            .sum()
    }

    fn check(&self, index: usize, hidden: usize, activation: Activation) -> Result<()> {
        match (&self.gate, activation) {
            (Some(gate), Activation::GatedProduct(_)) => {
                gate.check(
                    &format!("expert {index}'s gate matrix"),
                    self.width(),
                    hidden,
                )?;
            }
            (None, Activation::Relu2) => {}
            _ => {
                return Err(Error::Input(format!(
                    "expert {index} must have a gate matrix for a gated product, \
                     and none for ReLU squared"
                )));
            }
        }
        self.up
            .check(&format!("expert {index}'s up matrix"), self.width(), hidden)?;
        self.down.check(
            &format!("expert {index}'s down matrix"),
            hidden,
            self.width(),
        )
    }
}

fn check_layer(activation: Activation, hidden: usize, experts: usize) -> Result<()> {
    let problem = if !(1..=MAX_EXPERTS).contains(&experts) {
        format!("a layer has 1 to {MAX_EXPERTS} experts, not {experts}")
    } else if hidden == 0 {
        "a layer's rows cannot be empty".into()
    } else if !activation.is_valid() {
        format!("{activation:?} has a negative limit or a value that is not finite")
    } else {
        return Ok(());
    };
    Err(Error::Input(problem))
}

/// Experts that share an activation and a hidden size. A dense layer is one expert.
#[derive(Clone, Debug)]
pub struct ExpertLayer {
    activation: Activation,
    hidden: usize,
    experts: Vec<Expert>,
    /// Each expert's [`Expert::bytes`], which a planner asks for millions of times.
    sizes: Vec<usize>,
    down_biases: DownBiases,
}

impl ExpertLayer {
    /// Checks that the experts' shapes fit each other and the activation.
    pub fn new(activation: Activation, experts: Vec<Expert>) -> Result<Self> {
        let hidden = experts
            .first()
            .map_or(0, |expert| expert.up.weight.columns());
        check_layer(activation, hidden, experts.len())?;
        for (index, expert) in experts.iter().enumerate() {
            expert.check(index, hidden, activation)?;
        }
        let biases: Vec<_> = experts.iter().map(|it| it.down.bias.as_deref()).collect();
        let down_biases = DownBiases::new(hidden, &biases);
        Ok(Self {
            activation,
            hidden,
            sizes: experts.iter().map(Expert::bytes).collect(),
            experts,
            down_biases,
        })
    }

    /// The experts' non-linearity.
    pub fn activation(&self) -> Activation {
        self.activation
    }

    /// The width of the rows that go in and come out.
    pub fn hidden(&self) -> usize {
        self.hidden
    }

    /// The experts, in the order that routes name them.
    pub fn experts(&self) -> &[Expert] {
        &self.experts
    }

    /// Every expert as one whole piece.
    pub fn pieces(&self) -> Vec<Piece> {
        let whole = |(expert, weights): (usize, &Expert)| Piece::new(expert, 0..weights.width());
        self.experts
            .iter()
            .enumerate()
            .map(whole)
            .filter(|p| !p.columns.is_empty())
            .collect()
    }

    /// Fails unless `rows` and `routes` suit the layer and each other.
    #[doc(hidden)]
    pub fn check(&self, rows: &Rows, routes: &Routes) -> Result<()> {
        routes.check_with(rows, self.hidden, self.experts.len())
    }

    /// The term that [`reduce`](super::reduce) adds to the partials of these routes.
    pub fn post_reduce(&self, routes: &Routes) -> Result<PostReduce> {
        self.down_biases.post_reduce(routes)
    }

    pub(crate) fn down_biases(&self) -> &DownBiases {
        &self.down_biases
    }

    /// The size of a piece's weights.
    #[doc(hidden)]
    pub fn bytes(&self, piece: &Piece) -> usize {
        let width = self.experts[piece.expert].width();
        self.sizes[piece.expert] * piece.columns.len() / width.max(1)
    }

    /// What `rows` rows are expected to ask of `pieces`, if all experts are equally popular.
    #[doc(hidden)]
    pub fn expected_demand(&self, pieces: &[Piece], routes_per_row: usize, rows: usize) -> Demand {
        let one_row = pieces.iter().map(|piece| {
            let expert = &self.experts[piece.expert];
            expert.demand() * (piece.columns.len() as f64 / expert.width().max(1) as f64)
        });
        one_row
            .sum::<Demand>()
            .evenly_routed(self.experts.len(), routes_per_row, rows)
    }

    /// The weights of `pieces`, which must be of different experts. Nothing is read yet.
    #[doc(hidden)]
    pub fn shard(&self, pieces: &[Piece]) -> Result<LayerShard> {
        let cut = pieces
            .iter()
            .map(|piece| Ok((piece.expert, self.cut(piece)?)));
        LayerShard::new(
            self.activation,
            self.hidden,
            self.experts.len(),
            cut.collect::<Result<_>>()?,
        )
    }

    fn cut(&self, piece: &Piece) -> Result<Expert> {
        let Piece {
            expert: index,
            columns,
        } = piece;
        let fits = |expert: &&Expert| {
            let block = expert.down.weight.format().block_values();
            let aligned = columns.start.is_multiple_of(block) && columns.end.is_multiple_of(block);
            aligned && columns.start <= columns.end && columns.end <= expert.width()
        };
        let expert = self.experts.get(*index).filter(fits).ok_or_else(|| {
            Error::Input(format!(
                "the layer has no expert {index} whose down matrix can be cut at {columns:?}"
            ))
        })?;
        Ok(Expert {
            gate: expert
                .gate
                .as_ref()
                .map(|gate| gate.slice_rows(columns.clone())),
            up: expert.up.slice_rows(columns.clone()),
            down: expert.down.weight.slice_columns(columns.clone()).into(),
        })
    }
}

/// Pieces of one layer that travel, are cached and are computed together.
///
/// It has at most one piece of each expert, none of them empty, and no down bias.
#[derive(Clone, Debug)]
pub struct LayerShard {
    activation: Activation,
    hidden: usize,
    layer_experts: usize,
    pieces: Vec<(usize, Expert)>,
}

impl LayerShard {
    /// Checks `pieces`, each an expert's index among `layer_experts` and its cut weights.
    pub fn new(
        activation: Activation,
        hidden: usize,
        layer_experts: usize,
        mut pieces: Vec<(usize, Expert)>,
    ) -> Result<Self> {
        check_layer(activation, hidden, layer_experts)?;
        let mut free = vec![true; layer_experts];
        for (index, piece) in &pieces {
            piece.check(*index, hidden, activation)?;
            if !free.get_mut(*index).is_some_and(std::mem::take) || piece.down.bias.is_some() {
                return Err(Error::Input(format!(
                    "a shard's piece of expert {index} is out of range, repeated or has a down bias"
                )));
            }
        }
        pieces.retain(|(_, piece)| piece.width() > 0);
        pieces.sort_by_key(|(index, _)| *index);
        Ok(Self {
            activation,
            hidden,
            layer_experts,
            pieces,
        })
    }

    /// The experts' non-linearity.
    pub fn activation(&self) -> Activation {
        self.activation
    }

    /// The width of the rows that go in and come out.
    pub fn hidden(&self) -> usize {
        self.hidden
    }

    /// How many experts the whole layer has. Routes to those not in the shard add nothing.
    pub fn layer_experts(&self) -> usize {
        self.layer_experts
    }

    /// Each piece's expert and weights, in order of expert.
    pub fn pieces(&self) -> &[(usize, Expert)] {
        &self.pieces
    }

    /// The size of the stored matrices.
    pub fn bytes(&self) -> usize {
        self.pieces.iter().map(|(_, piece)| piece.bytes()).sum()
    }

    /// The pieces of the experts that are `kept`.
    pub(crate) fn only(&self, kept: impl Fn(usize) -> bool) -> Self {
        let pieces = self
            .pieces
            .iter()
            .filter(|(expert, _)| kept(*expert))
            .cloned()
            .collect();
        Self { pieces, ..*self }
    }
}
