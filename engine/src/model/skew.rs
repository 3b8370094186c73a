//! Uneven routing for random weights.

use super::{Block, Model};
use crate::{
    checkpoint::RANDOM_GAIN,
    error::Result,
    weights::{Format, Matrix},
};

/// The deviation of the experts' biases, over that of a token's logits. With it the most used
/// eighth, quarter and half of 32 experts get 32, 54 and 82% of the routes, as published Granite's
/// get 33, 54 and 82% on the texts of `tests/fixtures/`.
const SKEW: f32 = 0.8;

impl Model {
    /// Gives each router of a model with random weights its favourite experts.
    pub fn with_skewed_routing(mut self) -> Result<Self> {
        for (seed, block) in (0..).zip(self.blocks.iter_mut().flatten()) {
            let Block::FeedForward(block) = block else {
                continue;
            };
            let Some(router) = &mut block.router else {
                continue;
            };
            let biases = Matrix::random(Format::F32, 1, router.routed(), seed, SKEW * RANDOM_GAIN)?;
            let mut biases = biases.to_values()?;
            biases.resize(router.scores.weight.rows(), 0.0);
            router.scores.bias = Some(biases);
        }
        Ok(self)
    }
}
