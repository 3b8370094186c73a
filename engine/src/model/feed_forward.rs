//! Feed-forward blocks: experts, which are sharded, and the routing that stays with the decoder.

use serde::{Deserialize, Serialize};

use super::norm::Norm;
use crate::{
    error::{Result, ensure, expect_size},
    grouped::{DownBiases, ExpertLayer},
    weights::{Linear, shape_only},
};

/// A feed-forward block. A dense one has one expert and no router.
#[derive(Clone, Debug)]
pub(crate) struct FeedForward {
    pub norm: Norm,
    pub router: Option<Router>,
    pub experts: ExpertLayer,
}

impl FeedForward {
    pub(crate) fn routes_per_row(&self) -> usize {
        self.router.as_ref().map_or(1, Router::routes_per_row)
    }

    pub(super) fn routing(&self) -> Routing {
        Routing {
            norm: self.norm.clone(),
            router: self.router.clone(),
            down_biases: self.experts.down_biases().clone(),
        }
    }
}

/// A feed-forward block without its experts' matrices.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Routing {
    pub norm: Norm,
    pub router: Option<Router>,
    pub down_biases: DownBiases,
}

impl Routing {
    /// How many experts the block has.
    pub(crate) fn experts(&self) -> usize {
        self.down_biases.experts()
    }

    pub(crate) fn routes_per_row(&self) -> usize {
        self.router.as_ref().map_or(1, Router::routes_per_row)
    }

    /// The matrices that every row is multiplied by.
    pub(crate) fn products(&self) -> Vec<&Linear> {
        self.router.iter().map(|router| &router.scores).collect()
    }

    pub(super) fn linears_mut(&mut self) -> Vec<&mut Linear> {
        self.router.iter_mut().map(|it| &mut it.scores).collect()
    }

    /// The same description, with no hold on the bytes of its matrices.
    pub(crate) fn without_weights(&self) -> Self {
        let mut copy = self.clone();
        copy.linears_mut()
            .into_iter()
            .for_each(Linear::forget_weights);
        copy
    }

    pub(super) fn check(&self, hidden: usize) -> Result<()> {
        self.norm.check(hidden)?;
        self.down_biases.check(hidden)?;
        match &self.router {
            Some(router) => router.check(hidden, self.experts()),
            None => expect_size("the number of experts without a router", self.experts(), 1),
        }
    }
}

/// Picks each row's experts. Of equal scores, the lower index wins.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Router {
    /// One logit per routed expert.
    #[serde(with = "shape_only")]
    pub scores: Linear,
    pub scoring: Scoring,
    pub top_k: usize,
    /// Whether the chosen scores are divided by their sum.
    pub normalize: bool,
    /// Multiplies the chosen scores last.
    pub scale: f32,
    /// How many experts follow the routed ones in the layer. Every row takes them with weight 1.
    pub shared: usize,
}

impl Router {
    pub(crate) fn routes_per_row(&self) -> usize {
        self.top_k + self.shared
    }

    fn check(&self, hidden: usize, experts: usize) -> Result<()> {
        let routed = experts.saturating_sub(self.shared);
        self.scores.check("a router's matrix", routed, hidden)?;
        ensure(
            (1..=routed).contains(&self.top_k),
            format_args!("a router cannot pick {} of {routed} experts", self.top_k),
        )?;
        if let Scoring::Sigmoid { selection_bias } = &self.scoring {
            expect_size(
                "the length of a selection bias",
                selection_bias.len(),
                routed,
            )?;
        }
        ensure(self.scale.is_finite(), "a router's scale must be finite")
    }
}

/// How logits become scores.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Scoring {
    /// Over all routed experts.
    Softmax,
    /// Experts are chosen by `score + selection_bias`, and weighted by `score` alone.
    Sigmoid { selection_bias: Vec<f32> },
}
