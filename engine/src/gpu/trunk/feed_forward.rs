//! The part of a feed-forward block that stays with the decoder: its norm, its router and its
//! post-reduce term.

use crate::{
    error::Result,
    gpu::{
        context::Gpu,
        kernels::{Kernel, THREADS},
        memory::Buffer,
        products::{Dense, Experts, Gain, Output, Routed},
        work::{Scratch, View, Work, padded},
    },
    grouped::{Route, Routes},
    limits::MAX_STEP_ROWS,
    model::{FeedForward, Router, Scoring},
};

pub(super) struct GpuFeedForward {
    pub norm: Gain,
    pub per_row: usize,
    /// How many the layer has.
    pub experts: usize,
    routing: Routing,
    /// A row for each expert.
    down_biases: Option<Buffer>,
}

enum Routing {
    /// The routes of the longest step.
    Dense(Buffer),
    Scored {
        scores: Dense,
        selection_bias: Buffer,
        sigmoid: bool,
        settings: [u32; 6],
    },
}

impl Routing {
    fn load(gpu: &Gpu, router: Option<&Router>) -> Result<Self> {
        let Some(router) = router else {
            return gpu.constant(Routes::dense(MAX_STEP_ROWS).all(), "weights").map(Self::Dense);
        };
        let scores = Dense::load(gpu, &[&router.scores])?;
        let bias = match &router.scoring {
            Scoring::Softmax => None,
            Scoring::Sigmoid { selection_bias } => Some(&**selection_bias),
        };
        Ok(Self::Scored {
            selection_bias: gpu.constant(bias.unwrap_or(&[0.0]), "weights")?,
            sigmoid: bias.is_some(),
            // `Router` in `route.wgsl`.
            settings: [
                scores.width as u32,
                padded(scores.width) as u32,
                router.top_k as u32,
                router.shared as u32,
                router.normalize.into(),
                router.scale.to_bits(),
            ],
            scores,
        })
    }
}

impl GpuFeedForward {
    pub(super) fn load(gpu: &Gpu, block: &FeedForward) -> Result<Self> {
        let (experts, stride) = (block.experts.experts(), padded(block.experts.hidden()));
        let down_biases = experts.iter().any(|expert| expert.down.bias.is_some()).then(|| {
            let mut rows = Vec::new();
            for (index, expert) in experts.iter().enumerate() {
                rows.extend(expert.down.bias.iter().flatten());
                rows.resize((index + 1) * stride, 0.0f32);
            }
            gpu.constant(&rows, "weights")
        });
        Ok(Self {
            norm: Gain::load(gpu, &block.norm)?,
            per_row: block.routes_per_row(),
            experts: experts.len(),
            routing: Routing::load(gpu, block.router.as_ref())?,
            down_biases: down_biases.transpose()?,
        })
    }

    /// The routes of `residual`.
    pub(super) fn route(&self, work: &mut Work, residual: &View) -> Result<Buffer> {
        match &self.routing {
            Routing::Dense(routes) => Ok(routes.clone()),
            Routing::Scored { scores, selection_bias, sigmoid, settings } => {
                let rows = residual.count();
                let logits = work.rows(Scratch::Projected, rows, scores.width)?;
                scores.apply(work, residual.normed(&self.norm), logits.overwritten())?;
                let routes =
                    work.scratch(Scratch::Routes, rows * self.per_row * size_of::<Route>())?;
                let variant = (Kernel::Route.of(THREADS).flag("SIGMOID", *sigmoid))
                    .with("OWN", scores.width.div_ceil(THREADS));
                let buffers = [&logits.buffer, selection_bias, &routes];
                work.dispatch(variant, &buffers, settings, [rows, 1, 1])?;
                Ok(routes)
            }
        }
    }

    /// Runs the whole block on one slab of the residual.
    pub(super) fn apply(&self, work: &mut Work, experts: &Experts, residual: Output) -> Result<()> {
        let routes = self.route(work, residual.view)?;
        let routed = Routed { routes: &routes, per_row: self.per_row };
        experts.apply(work, residual.view.normed(&self.norm), routed, residual)?;
        self.down_biases.iter().try_for_each(|biases| add(work, biases, Some(routed), residual))
    }
}

/// Adds to each row of `residual` its own of `rows` or, if `routed`, those of its experts.
pub(super) fn add(
    work: &mut Work,
    rows: &Buffer,
    routed: Option<Routed>,
    residual: Output,
) -> Result<()> {
    let variant = Kernel::Add.of(THREADS).flag("ROUTED", routed.is_some());
    let Routed { routes, per_row } = routed.unwrap_or(Routed { routes: rows, per_row: 0 });
    let view = residual.view;
    let values = [view.start(), view.stride(), per_row as u32, residual.scale.to_bits()];
    let grid = [view.width.div_ceil(4 * THREADS), view.count(), 1];
    work.dispatch(variant, &[rows, routes, &view.buffer], &values, grid)
}
