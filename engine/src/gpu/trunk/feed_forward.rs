//! The part of a feed-forward block that stays with the decoder: its norm, its router and its
//! post-reduce term.

use crate::{
    error::Result,
    gpu::{
        context::Gpu,
        kernels::{Kernel, THREADS},
        memory::Buffer,
        products::{Experts, Gain, GpuRouter, Output, Routed},
        work::{Scratch, View, Work, padded},
    },
    grouped::Routes,
    limits::MAX_STEP_ROWS,
    model::FeedForward,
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
    Scored(Box<GpuRouter>),
}

impl GpuFeedForward {
    pub(super) fn load(gpu: &Gpu, block: &FeedForward) -> Result<Self> {
        let (experts, stride) = (block.experts.experts(), padded(block.experts.hidden()));
        let down_biases = block.experts.biased.then(|| {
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
            routing: match &block.router {
                Some(router) => Routing::Scored(GpuRouter::load(gpu, router)?.into()),
                None => {
                    Routing::Dense(gpu.constant(Routes::dense(MAX_STEP_ROWS).all(), "weights")?)
                }
            },
            down_biases: down_biases.transpose()?,
        })
    }

    /// The routes of `residual`, which may be still to be chosen.
    pub(super) fn route(&self, work: &mut Work, residual: &View) -> Result<Routed<'_>> {
        match &self.routing {
            Routing::Dense(routes) => Ok(Routed::given(routes.clone(), 1)),
            Routing::Scored(router) => router.score(work, residual.normed(&self.norm)),
        }
    }

    /// Runs the whole block on one slab of the residual.
    pub(super) fn apply(&self, work: &mut Work, experts: &Experts, residual: Output) -> Result<()> {
        let mut routed = self.route(work, residual.view)?;
        experts.apply(
            work,
            residual.view.normed(&self.norm),
            &mut routed,
            residual,
        )?;
        let Some(biases) = &self.down_biases else {
            return Ok(());
        };
        routed.choose(work, residual.view.count())?;
        add(work, biases, Some(&routed), residual)
    }

    /// Adds the post-reduce term of routes that the host has.
    pub(super) fn add_post_reduce(
        &self,
        work: &mut Work,
        routes: &Routes,
        residual: Output,
    ) -> Result<()> {
        let Some(biases) = &self.down_biases else {
            return Ok(());
        };
        let buffer = work.scratch(Scratch::Routes, size_of_val(routes.all()))?;
        work.write(&buffer, routes.all())?;
        add(
            work,
            biases,
            Some(&Routed::given(buffer, self.per_row)),
            residual,
        )
    }
}

/// Adds to each row of `residual` its own of `rows` or, if `routed`, those of its experts.
pub(in crate::gpu) fn add(
    work: &mut Work,
    rows: &Buffer,
    routed: Option<&Routed>,
    residual: Output,
) -> Result<()> {
    let variant = Kernel::Add.of(THREADS).flag("ROUTED", routed.is_some());
    let (routes, per_row) = routed.map_or((rows, 0), |routed| (&routed.routes, routed.per_row));
    let view = residual.view;
    let values = [
        view.start(),
        view.stride(),
        per_row as u32,
        residual.scale.to_bits(),
    ];
    let grid = [view.width.div_ceil(4 * THREADS), view.count(), 1];
    work.dispatch(variant, &[rows, routes, &view.buffer], &values, grid)
}
