//! Hyper-connections. The residual is several *streams*, each as wide as a block's input. A block
//! reads a mixture of them, and its output is spread over all.

use serde::{Deserialize, Serialize};

use super::norm::Norm;
use crate::{
    error::{Result, ensure, expect_size},
    weights::{Linear, shape_only},
};

/// Published models have 4.
pub(crate) const MAX_STREAMS: usize = 8;
/// Published models have 20.
pub(crate) const MAX_SINKHORN_ROUNDS: usize = 256;

/// Gives the input of the next block that has an output. It also finds, for each row, how that
/// output `y` changes the streams:
///
/// ```text
/// s[j] = spread[j] * y + sum over i of carry[i][j] * s[i]
/// ```
///
/// The one after a model's last block only reads, and gives the input of the final norm.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Connection {
    Sinkhorn(Sinkhorn),
    LowRank(LowRank),
}

/// ```text
/// [a, b, c] = scales * logits(s / rms(s)) + bias      over all streams together
/// input     = sum of (sigmoid(a[i]) + epsilon) * s[i]
/// spread    = 2 * sigmoid(b)
/// carry     = softmax of each row of c, whose columns and rows are then scaled to sums of 1 in turn
/// ```
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Sinkhorn {
    /// Only `a`, if it only reads.
    #[serde(with = "shape_only")]
    pub logits: Linear,
    /// One for each logit.
    pub scales: Vec<f32>,
    pub bias: Vec<f32>,
    pub streams: usize,
    pub norm_epsilon: f32,
    /// Is also added to the softmax and to each sum.
    pub epsilon: f32,
    /// How often the columns are scaled.
    pub rounds: usize,
}

/// With `n` the streams, each normalised apart:
///
/// ```text
/// input  = mean over the streams of sigmoid(up(silu(down(n) / streams))) * n
/// spread = 2 * sigmoid(spread(n) / streams)
/// carry  = the identity
/// ```
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct LowRank {
    /// With a gain for all streams.
    pub norm: Norm,
    #[serde(with = "shape_only")]
    pub down: Linear,
    #[serde(with = "shape_only")]
    pub up: Linear,
    /// `None` if it only reads.
    #[serde(with = "shape_only::optional")]
    pub spread: Option<Linear>,
    pub streams: usize,
}

impl Connection {
    /// What a rank calls them among its mixers when it reports what it can do.
    pub(crate) const NAME: &str = "hyper_connection";

    pub(crate) fn streams(&self) -> usize {
        match self {
            Self::Sinkhorn(it) => it.streams,
            Self::LowRank(it) => it.streams,
        }
    }

    /// Whether a block follows, whose output returns to the streams.
    pub(crate) fn writes(&self) -> bool {
        match self {
            Self::Sinkhorn(it) => it.bias.len() > it.streams,
            Self::LowRank(it) => it.spread.is_some(),
        }
    }

    /// The matrices that take the streams, then any that takes their result.
    pub(crate) fn products(&self) -> Vec<&Linear> {
        match self {
            Self::Sinkhorn(it) => vec![&it.logits],
            Self::LowRank(it) => {
                let first = [&it.down].into_iter().chain(&it.spread);
                first.chain([&it.up]).collect()
            }
        }
    }

    pub(crate) fn linears_mut(&mut self) -> Vec<&mut Linear> {
        match self {
            Self::Sinkhorn(it) => vec![&mut it.logits],
            Self::LowRank(it) => {
                let always = [&mut it.down, &mut it.up].into_iter();
                always.chain(&mut it.spread).collect()
            }
        }
    }

    /// The same description, with no hold on the bytes of its matrices.
    pub(crate) fn without_weights(&self) -> Self {
        let mut copy = self.clone();
        (copy.linears_mut().into_iter()).for_each(Linear::forget_weights);
        copy
    }

    pub(super) fn check(&self, hidden: usize) -> Result<()> {
        let streams = self.streams();
        ensure(
            (2..=MAX_STREAMS).contains(&streams),
            format_args!("a residual has 2 to {MAX_STREAMS} streams, not {streams}"),
        )?;
        let width = streams * hidden;
        match self {
            Self::Sinkhorn(it) => {
                let count = streams * if self.writes() { 2 + streams } else { 1 };
                it.logits.check("a connection's matrix", count, width)?;
                expect_size("a connection's scales", it.scales.len(), count)?;
                expect_size("a connection's bias", it.bias.len(), count)?;
                ensure(
                    it.logits.bias.is_none() && (1..=MAX_SINKHORN_ROUNDS).contains(&it.rounds),
                    format_args!("a connection has one bias and 1 to {MAX_SINKHORN_ROUNDS} rounds"),
                )
            }
            Self::LowRank(it) => {
                let rank = it.down.weight.rows();
                it.norm.check(width)?;
                it.down.check("a connection's down matrix", rank, width)?;
                it.up.check("a connection's up matrix", width, rank)?;
                (it.spread.iter())
                    .try_for_each(|it| it.check("a connection's spread", streams, width))
            }
        }
    }
}
