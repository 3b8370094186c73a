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
    /// The norm of its input, if that is not the experts' own.
    pub norm: Option<Norm>,
    /// One logit per routed expert, and then per shared one if those are gated.
    #[serde(with = "shape_only")]
    pub scores: Linear,
    pub scoring: Scoring,
    pub groups: Option<ExpertGroups>,
    pub top_k: usize,
    /// If given, `top_k` experts for each token id. The scores then only weigh them.
    pub by_token: Option<Vec<u16>>,
    /// Whether the chosen scores are divided by their sum.
    pub normalize: bool,
    /// Multiplies the chosen scores last.
    pub scale: f32,
    /// The same, with a factor for each routed expert.
    pub expert_scales: Option<Vec<f32>>,
    /// How many experts follow the routed ones in the layer. Every row takes them.
    pub shared: usize,
    /// Whether a shared expert's weight is the sigmoid of its logit. Otherwise it is 1.
    pub gates_shared: bool,
}

/// The routed experts in equal runs, of which a row can reach only the best. A group is as good as
/// the sum of its two best experts.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct ExpertGroups {
    pub count: usize,
    pub used: usize,
}

impl ExpertGroups {
    /// Kernels keep the chosen groups in the bits of a word. Published models have 8.
    pub(crate) const MAX_COUNT: usize = 32;

    /// Whether `top_k` of `experts` experts can be chosen through them.
    pub(super) fn suit(self, experts: usize, top_k: usize) -> bool {
        let Self { count, used } = self;
        (1..=Self::MAX_COUNT.min(experts / 2)).contains(&count)
            && experts.is_multiple_of(count)
            && used <= count
            && top_k <= used * (experts / count)
    }
}

impl Router {
    /// One that takes the `top_k` best of a softmax, and has nothing else.
    pub(crate) fn new(scores: Linear, top_k: usize) -> Self {
        Self {
            norm: None,
            scores,
            scoring: Scoring::Softmax,
            groups: None,
            top_k,
            by_token: None,
            normalize: true,
            scale: 1.0,
            expert_scales: None,
            shared: 0,
            gates_shared: false,
        }
    }

    /// How many experts it chooses from.
    pub(crate) fn routed(&self) -> usize {
        self.scores.weight.rows() - if self.gates_shared { self.shared } else { 0 }
    }

    pub(crate) fn routes_per_row(&self) -> usize {
        self.top_k + self.shared
    }

    /// The experts of `token`, if they depend on it alone. Panics unless [`Router::knows`] it.
    pub(crate) fn experts_of(&self, token: u32) -> Option<&[u16]> {
        Some(&self.by_token.as_ref()?[token as usize * self.top_k..][..self.top_k])
    }

    pub(crate) fn knows(&self, token: u32) -> bool {
        (self.by_token.as_ref()).is_none_or(|table| (token as usize) < table.len() / self.top_k)
    }

    fn check(&self, hidden: usize, experts: usize) -> Result<()> {
        let routed = experts.saturating_sub(self.shared);
        let logits = if self.gates_shared { experts } else { routed };
        self.scores.check("a router's matrix", logits, hidden)?;
        self.norm.iter().try_for_each(|norm| norm.check(hidden))?;
        let scales = self.expert_scales.as_ref().map_or(routed, Vec::len);
        expect_size("the number of the experts' scales", scales, routed)?;
        let is_sigmoid = matches!(self.scoring, Scoring::Sigmoid { .. });
        ensure(
            self.groups
                .is_none_or(|groups| is_sigmoid && groups.suit(routed, self.top_k)),
            format_args!("a router cannot have the groups {:?}", self.groups),
        )?;
        ensure(
            (1..=routed).contains(&self.top_k),
            format_args!("a router cannot pick {} of {routed} experts", self.top_k),
        )?;
        if let Some(table) = &self.by_token {
            ensure(
                self.scoring.selection_bias().is_some()
                    && table.len().is_multiple_of(self.top_k)
                    && table.iter().all(|&expert| usize::from(expert) < routed),
                format_args!("each token must have {} of {routed} experts", self.top_k),
            )?;
        }
        if let Some(selection_bias) = self.scoring.selection_bias() {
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
    /// The same with `sqrt(softplus(logit))` as the score.
    RootSoftplus { selection_bias: Vec<f32> },
}

impl Scoring {
    pub(crate) fn selection_bias(&self) -> Option<&[f32]> {
        match self {
            Self::Softmax => None,
            Self::Sigmoid { selection_bias } | Self::RootSoftplus { selection_bias } => {
                Some(selection_bias)
            }
        }
    }
}
