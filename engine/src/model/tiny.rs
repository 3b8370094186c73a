//! A model that needs no file, for tests of all that lies around the arithmetic.

use super::{Attention, Block, FeedForward, Mixer, Model, Norm, Rope, Router};
use crate::{
    error::Result,
    grouped::{Activation, Expert, ExpertLayer},
    weights::{Format, Linear, Matrix},
};

const LAYERS: usize = 4;
const HIDDEN: usize = 32;
const HEADS: usize = 4;
const KV_HEADS: usize = 2;
const HEAD_SIZE: usize = 8;
const EXPERTS: usize = 4;
const WIDTH: usize = 64;
const CONTEXT: usize = 4096;

impl Model {
    /// A mixture of experts with made-up weights, the same every time, and no stop token but
    /// `stop_token`. Its experts and its attention have output biases, so a wrong post-reduce
    /// term shows.
    pub fn tiny(vocabulary: usize, stop_token: u32) -> Result<Self> {
        let mut weights = Weights { seed: 0 };
        let mut blocks = Vec::new();
        for _ in 0..LAYERS {
            blocks.push(vec![
                Block::Mixer(Mixer::Attention(weights.attention()?)),
                Block::FeedForward(weights.feed_forward()?),
            ]);
        }
        Ok(Self {
            family: "tiny",
            context: CONTEXT,
            stop_tokens: vec![stop_token],
            sampling: Default::default(),
            embedding: weights.matrix(vocabulary, HIDDEN)?,
            embedding_scale: (HIDDEN as f32).sqrt(),
            ngram_table: None,
            blocks,
            residual_scale: 1.0,
            final_norm: norm(),
            head: weights.matrix(vocabulary, HIDDEN)?,
            files: Default::default(),
            logit_cap: None,
            mtp: None,
        })
    }
}

fn norm() -> Norm {
    Norm {
        gain: vec![1.0; HIDDEN],
        epsilon: 1e-5,
    }
}

struct Weights {
    seed: u64,
}

impl Weights {
    /// Its outputs are about as large as its inputs.
    fn matrix(&mut self, rows: usize, columns: usize) -> Result<Matrix> {
        self.seed += 1;
        Matrix::random(
            Format::F32,
            rows,
            columns,
            self.seed,
            (columns as f32).sqrt().recip(),
        )
    }

    fn attention(&mut self) -> Result<Attention> {
        let frequency = |pair| 1e4_f32.powf(-2.0 * pair as f32 / HEAD_SIZE as f32);
        let linears = [
            self.matrix(HEADS * HEAD_SIZE, HIDDEN)?.into(),
            self.matrix(KV_HEADS * HEAD_SIZE, HIDDEN)?.into(),
            self.matrix(KV_HEADS * HEAD_SIZE, HIDDEN)?.into(),
            self.biased(HIDDEN, HEADS * HEAD_SIZE)?,
        ];
        Ok(Attention {
            rope: Some(Rope {
                frequencies: (0..HEAD_SIZE / 2).map(frequency).collect(),
                magnitude: 1.0,
            }),
            ..Attention::new(norm(), linears, HEAD_SIZE)
        })
    }

    fn biased(&mut self, rows: usize, columns: usize) -> Result<Linear> {
        Ok(Linear {
            bias: Some(self.matrix(1, rows)?.to_values()?),
            weight: self.matrix(rows, columns)?,
        })
    }

    fn expert(&mut self) -> Result<Expert> {
        Ok(Expert {
            gate: Some(self.matrix(WIDTH, HIDDEN)?.into()),
            up: self.matrix(WIDTH, HIDDEN)?.into(),
            down: self.biased(HIDDEN, WIDTH)?,
        })
    }

    fn feed_forward(&mut self) -> Result<FeedForward> {
        let router = Router::new(self.matrix(EXPERTS, HIDDEN)?.into(), 2);
        let experts = (0..EXPERTS).map(|_| self.expert()).collect::<Result<_>>()?;
        let experts = ExpertLayer::new(Activation::swiglu(), experts)?;
        Ok(FeedForward {
            norm: norm(),
            router: Some(router),
            experts,
        })
    }
}
