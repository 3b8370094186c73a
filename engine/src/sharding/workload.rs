//! What there is to shard.

use std::{ops::Range, sync::Arc};

use crate::{
    error::{Error, Result},
    grouped::{ExpertLayer, GroupedOperationRequirement, LayerShard, Piece},
    model::Model,
    weights::{Format, Matrix},
};

/// Layers of experts, and perhaps the model that they belong to.
///
/// Each layer is a *unit*, and a model's output head is one more, the last.
#[derive(Clone, Debug)]
pub struct Workload {
    layers: Vec<(ExpertLayer, usize)>,
    model: Option<Arc<Model>>,
}

/// Some of one unit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part {
    /// Pieces of different experts of a layer.
    Pieces(Vec<Piece>),
    /// The output head's rows for these tokens.
    Tokens(Range<usize>),
}

/// The weights of a [`Part`].
#[derive(Clone, Debug)]
pub enum ShardWeights {
    /// Pieces of a layer.
    Experts(LayerShard),
    /// Rows of the output head.
    Head(Matrix),
}

impl Workload {
    /// A model's layers and head.
    pub fn of_model(model: Arc<Model>) -> Self {
        let layers = model
            .layers()
            .map(|(layer, routes)| (layer.clone(), routes))
            .collect();
        Self {
            layers,
            model: Some(model),
        }
    }

    /// Layers with no model around them. Plans assume that a row takes up to eight routes.
    pub fn of_layers(layers: Vec<ExpertLayer>) -> Self {
        let with_routes = |layer: ExpertLayer| {
            let routes = layer.experts().len().min(8);
            (layer, routes)
        };
        Self {
            layers: layers.into_iter().map(with_routes).collect(),
            model: None,
        }
    }

    /// The model, if there is one.
    pub fn model(&self) -> Option<&Arc<Model>> {
        self.model.as_ref()
    }

    /// Each layer, with the number of routes that a row takes in it.
    pub fn layers(&self) -> &[(ExpertLayer, usize)] {
        &self.layers
    }

    /// One layer.
    pub fn layer(&self, index: usize) -> Result<&ExpertLayer> {
        let layers = self.layers.len();
        let missing = || Error::Input(format!("there is no layer {index}: there are {layers}"));
        self.layers
            .get(index)
            .map(|(layer, _)| layer)
            .ok_or_else(missing)
    }

    /// The number of units.
    pub fn units(&self) -> usize {
        self.layers.len() + usize::from(self.model.is_some())
    }

    /// All of a unit.
    pub fn whole(&self, unit: usize) -> Part {
        match self.layers.get(unit) {
            Some((layer, _)) => Part::Pieces(layer.pieces()),
            None => Part::Tokens(0..self.model.as_ref().map_or(0, |model| model.vocabulary())),
        }
    }

    /// The weights of a part, not yet read.
    pub fn weights(&self, unit: usize, part: &Part) -> Result<ShardWeights> {
        match (part, &self.model) {
            (Part::Pieces(pieces), _) => self.layer(unit)?.shard(pieces).map(ShardWeights::Experts),
            (Part::Tokens(tokens), Some(model)) => {
                Ok(ShardWeights::Head(model.head(tokens.clone())))
            }
            (Part::Tokens(_), None) => Err(Error::Input("there is no output head".into())),
        }
    }

    /// The size of a part's weights.
    pub fn bytes(&self, unit: usize, part: &Part) -> u64 {
        let bytes = match part {
            Part::Pieces(pieces) => pieces.iter().map(|p| self.layers[unit].0.bytes(p)).sum(),
            Part::Tokens(tokens) => self
                .model
                .iter()
                .map(|m| m.head(tokens.clone()).bytes())
                .sum(),
        };
        usize::try_into(bytes).unwrap_or(u64::MAX)
    }

    /// The size of all units.
    pub fn total_bytes(&self) -> u64 {
        (0..self.units())
            .map(|unit| self.bytes(unit, &self.whole(unit)))
            .sum()
    }

    /// The format that speaks for the rest when a device's speed is measured.
    pub fn typical_format(&self) -> Format {
        let middle = self.layers.get(self.layers.len() / 2);
        middle.map_or(Format::BF16, |(layer, _)| {
            layer.experts()[0].up.weight.format()
        })
    }

    /// What each rank must support to compute whole layers, or `partial` ones.
    pub fn requirements(&self, partial: bool) -> Vec<GroupedOperationRequirement> {
        let needs = self
            .layers
            .iter()
            .map(|(layer, _)| layer.activation().requirement(partial));
        needs
            .collect::<std::collections::BTreeSet<_>>()
            .into_iter()
            .collect()
    }
}
