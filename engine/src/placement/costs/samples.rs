//! Made-up weights and operands to time a device on.

use std::sync::Arc;

use crate::{
    decoder::{Batch, Span},
    error::Result,
    grouped::{Activation, Expert, ExpertLayer, Route, Routes, Rows},
    limits::PAGE_TOKENS,
    model::{Attention, Block, FeedForward, Model, Norm, Router, Scoring},
    weights::{Format, Linear, Matrix},
};

pub(super) const HIDDEN: usize = 1024;
const WIDTH: usize = 512;

/// The model's attention is wide beside its rows, so that its products take little of the time.
pub(super) const MODEL_HIDDEN: usize = 256;
pub(super) const HEADS: usize = 8;
pub(super) const HEAD_SIZE: usize = 64;

/// The model's blocks.
pub(super) const ATTENTION: usize = 0;
pub(super) const FEED_FORWARD: usize = 1;

fn linear(format: Format, rows: usize, columns: usize) -> Result<Linear> {
    Matrix::random(format, rows, columns, 0, 0.02).map(Linear::from)
}

pub(super) fn expert(format: Format) -> Result<Expert> {
    let up = linear(format, WIDTH, HIDDEN)?;
    Ok(Expert {
        gate: Some(up.clone()),
        up,
        down: linear(format, HIDDEN, WIDTH)?,
    })
}

/// `count` rows, which each go to all of `experts`.
pub(super) fn operands(
    count: usize,
    experts: impl Iterator<Item = usize>,
) -> Result<(Rows, Routes)> {
    let row: Vec<_> = experts
        .map(|expert| Route {
            expert: expert as u32,
            weight: 0.1,
        })
        .collect();
    Ok((
        Rows::new(HIDDEN, vec![0.5; count * HIDDEN])?,
        Routes::new(row.len(), row.repeat(count))?,
    ))
}

/// One block of attention and one that routes.
pub(super) fn model() -> Result<Arc<Model>> {
    let norm = || Norm {
        gain: vec![1.0; MODEL_HIDDEN],
        epsilon: 1e-5,
    };
    let (project, merge) = (
        linear(Format::BF16, HEADS * HEAD_SIZE, MODEL_HIDDEN)?,
        linear(Format::BF16, MODEL_HIDDEN, HEADS * HEAD_SIZE)?,
    );
    let attention = Attention {
        norm: norm(),
        query: project.clone(),
        key: project.clone(),
        value: project.clone(),
        output: merge.clone(),
        heads: HEADS,
        kv_heads: HEADS,
        head_size: HEAD_SIZE,
        scale: 0.125,
        query_key_norms: None,
        rope: None,
        window: None,
        sinks: None,
    };
    let router = Router {
        scores: linear(Format::BF16, 32, MODEL_HIDDEN)?,
        scoring: Scoring::Softmax,
        top_k: 4,
        normalize: true,
        scale: 1.0,
        shared: 0,
    };
    let expert = Expert {
        gate: None,
        up: project.clone(),
        down: merge,
    };
    let experts = ExpertLayer::new(Activation::Relu2, vec![expert; 32])?;
    let feed_forward = FeedForward {
        norm: norm(),
        router: Some(router),
        experts,
    };
    Ok(Arc::new(Model {
        family: "sample",
        context: usize::MAX,
        stop_tokens: Vec::new(),
        sampling: Default::default(),
        embedding: project.weight.clone(),
        embedding_scale: 1.0,
        blocks: vec![
            Block::Attention(attention),
            Block::FeedForward(feed_forward),
        ],
        residual_scale: 0.01,
        final_norm: norm(),
        head: project.weight,
    }))
}

/// One sequence's `count` rows from `start` on, for the [`model`].
pub(super) fn batch(start: usize, count: usize) -> Result<(Batch, Rows)> {
    let pages = (0..(start + count).div_ceil(PAGE_TOKENS) as u32).collect();
    let span = Span {
        tokens: vec![0; count],
        start,
        pages,
        state: 0,
        outputs: count,
    };
    Ok((
        Batch { spans: vec![span] },
        Rows::new(MODEL_HIDDEN, vec![0.5; count * MODEL_HIDDEN])?,
    ))
}
