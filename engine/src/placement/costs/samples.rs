//! Made-up weights and operands to time a device on.

use crate::{
    error::Result,
    grouped::{Activation, Expert, ExpertLayer, Route, Routes, Rows},
    limits::PAGE_TOKENS,
    model::{Attention, Backbone, Batch, Block, FeedForward, Mixer, Model, Norm, Router, Span},
    weights::{Format, Linear, Matrix},
};

pub(super) const HIDDEN: usize = 1024;
const WIDTH: usize = 512;

/// The layer's attention is wide beside its rows, so that its products take little of the time.
pub(super) const MODEL_HIDDEN: usize = 256;
pub(super) const HEADS: usize = 8;
pub(super) const HEAD_SIZE: usize = 64;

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
pub(super) fn layer() -> Result<Backbone> {
    let norm = || Norm {
        gain: vec![1.0; MODEL_HIDDEN],
        epsilon: 1e-5,
    };
    let (project, merge) = (
        linear(Format::BF16, HEADS * HEAD_SIZE, MODEL_HIDDEN)?,
        linear(Format::BF16, MODEL_HIDDEN, HEADS * HEAD_SIZE)?,
    );
    let linears = [
        project.clone(),
        project.clone(),
        project.clone(),
        merge.clone(),
    ];
    let attention = Attention::new(norm(), linears, HEAD_SIZE);
    let router = Router::new(linear(Format::BF16, 32, MODEL_HIDDEN)?, 4);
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
    let model = Model {
        files: Default::default(),
        logit_cap: None,
        mtp: None,
        family: "sample",
        context: usize::MAX,
        stop_tokens: Vec::new(),
        sampling: Default::default(),
        embedding: project.weight.clone(),
        embedding_scale: 1.0,
        ngram_table: None,
        blocks: vec![vec![
            Block::Mixer(Mixer::Attention(attention)),
            Block::FeedForward(feed_forward),
        ]],
        residual_scale: 0.01,
        final_norm: norm(),
        head: project.weight,
    };
    model.backbone(0, &[1.0], 0)
}

/// One sequence's `count` rows from `start` on, for the [`layer`].
pub(super) fn batch(start: usize, count: usize) -> Result<(Batch, Rows)> {
    let pages = (0..(start + count).div_ceil(PAGE_TOKENS) as u32).collect();
    let span = Span {
        tokens: vec![0; count],
        start,
        pages,
        state: 0,
        outputs: count,
        ..Span::default()
    };
    Ok((
        Batch { spans: vec![span] },
        Rows::new(MODEL_HIDDEN, vec![0.5; count * MODEL_HIDDEN])?,
    ))
}
