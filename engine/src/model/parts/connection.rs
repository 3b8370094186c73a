//! Hyper-connections.

use super::Parts;
use crate::{
    checkpoint::{Loader, Name},
    error::Result,
    model::{Block, Connection, LowRank, MAX_STREAMS, Sinkhorn, connection::MAX_SINKHORN_ROUNDS},
    weights::{Format, Linear, Matrix},
};

const ROUNDS: Name = ["hc_sinkhorn_iters", "hyper_connection.sinkhorn_iterations"];

/// What the Sinkhorn connections of a model share.
pub(crate) struct SinkhornParts<'a> {
    parts: &'a Parts<'a>,
    streams: usize,
    epsilon: f32,
    rounds: usize,
}

impl<'a> SinkhornParts<'a> {
    pub(crate) fn new(parts: &'a Parts) -> Result<Self> {
        let settings = parts.settings;
        settings.expect_neutral(["mhc", ""], true)?;
        Ok(Self {
            parts,
            streams: settings.within(["hc_mult", "hyper_connection.count"], 2..=MAX_STREAMS)?,
            epsilon: settings.positive(["hc_eps", "hyper_connection.epsilon"])? as f32,
            rounds: settings.within(ROUNDS, 1..=MAX_SINKHORN_ROUNDS)?,
        })
    }

    /// The blocks of `layer`: its `mixers` and its `feed_forward` block, each after a connection.
    pub(crate) fn around(
        &self,
        layer: &Loader,
        mixers: Vec<Block>,
        feed_forward: Block,
    ) -> Result<Vec<Block>> {
        let runs = [self.streams, self.streams, self.streams.pow(2)];
        let first = self.load(layer, ["hc_attn"; 2], &runs)?;
        let second = self.load(layer, ["hc_ffn"; 2], &runs)?;
        Ok([vec![first], mixers, vec![second, feed_forward]].concat())
    }

    /// The connection that ends a model. Its tensors' names start with `stem`.
    pub(crate) fn last(&self, body: &Loader, stem: Name) -> Result<Block> {
        self.load(body, stem, &[self.streams])
    }

    /// One that takes the mean of the streams, whatever they hold.
    pub(crate) fn mean(&self) -> Result<Block> {
        let (streams, width) = (self.streams, self.streams * self.parts.hidden);
        let zeros = Matrix::from_values(Format::F32, streams, width, &vec![0.0; streams * width])?;
        // The sigmoid of this is 1 / streams.
        let bias = -(streams as f32 - 1.0).ln();
        Ok(Block::Connection(Connection::Sinkhorn(Sinkhorn {
            epsilon: 0.0,
            ..self.sinkhorn(zeros, vec![0.0; streams], vec![bias; streams])
        })))
    }

    /// Each of the `runs` of logits has a scale.
    fn load(&self, place: &Loader, [stem, gguf_stem]: Name, runs: &[usize]) -> Result<Block> {
        let tensor = |name| {
            place.at([
                &format!("{stem}_{name}"),
                &format!("{gguf_stem}_{name}.weight"),
            ])
        };
        let (count, width) = (runs.iter().sum(), self.streams * self.parts.hidden);
        let scales = tensor("scale").values(&[runs.len()], 1.0)?;
        let scales = runs.iter().zip(scales).flat_map(|(&run, it)| vec![it; run]);
        Ok(Block::Connection(Connection::Sinkhorn(self.sinkhorn(
            tensor("fn").plain(&[count, width])?,
            scales.collect(),
            tensor("base").values(&[count], 0.0)?,
        ))))
    }

    fn sinkhorn(&self, logits: Matrix, scales: Vec<f32>, bias: Vec<f32>) -> Sinkhorn {
        Sinkhorn {
            logits: logits.into(),
            scales,
            bias,
            streams: self.streams,
            norm_epsilon: self.parts.epsilon,
            epsilon: self.epsilon,
            rounds: self.rounds,
        }
    }
}

/// What the low-rank connections of a model share.
pub(crate) struct LowRankParts<'a> {
    parts: &'a Parts<'a>,
    pub streams: usize,
    rank: usize,
}

impl<'a> LowRankParts<'a> {
    pub(crate) fn new(parts: &'a Parts) -> Result<Self> {
        let settings = parts.settings;
        Ok(Self {
            parts,
            streams: settings.within(["hc_count", "hyper_connection.count"], 2..=MAX_STREAMS)?,
            rank: settings.size(["hc_lowrank", "hyper_connection.low_rank"])?,
        })
    }

    /// The connection whose tensors' names start with `stem`. It `writes` unless it ends the model.
    pub(crate) fn load(&self, place: &Loader, stem: Name, writes: bool) -> Result<Block> {
        let Self { streams, rank, .. } = *self;
        let width = streams * self.parts.hidden;
        let tensor = |[name, gguf]: Name| {
            place.at([
                &format!("{}.{name}", stem[0]),
                &format!("{}_{gguf}", stem[1]),
            ])
        };
        let joined = tensor(["", "down_inject"]);
        let (down, spread) = if writes && joined.weight().exists() {
            let both = joined.linear(rank + streams, width, false)?;
            (
                both.slice_rows(0..rank),
                Some(both.slice_rows(rank..rank + streams)),
            )
        } else {
            let spread = tensor(["block_inject_weight", "inject"]).weight();
            let spread = writes
                .then(|| spread.plain(&[streams, width]))
                .transpose()?;
            let down = tensor(["input_mix_weight_down", "down"]);
            (down.linear(rank, width, false)?, spread.map(Linear::from))
        };
        Ok(Block::Connection(Connection::LowRank(LowRank {
            norm: self.parts.norm(tensor(["hc_norm", "norm"]), width)?,
            down,
            up: tensor(["input_mix_weight_up", "up"]).linear(width, rank, false)?,
            spread,
            streams,
        })))
    }
}
