//! The part of a feed-forward block that stays with the decoder: its norm, its router and its
//! post-reduce term.

use crate::{
    error::Result,
    gpu::{
        kernels::{Kernel, THREADS},
        products::{Experts, Gain, GpuRouter, Output, Routed},
        runtime::{Buffer, Gpu, View, Work, padded},
    },
    grouped::{Route, Routes},
    limits::MAX_STEP_ROWS,
    model::{Router, Routing},
};

pub(super) struct LoadedRouting {
    pub norm: Gain,
    pub per_row: usize,
    chooser: Chooser,
    /// The router, if it chooses by token id.
    by_token: Option<Router>,
    /// A row for each expert.
    down_biases: Option<Buffer>,
}

enum Chooser {
    /// The routes of the longest step.
    Dense(Buffer),
    Scored(Box<GpuRouter>),
}

impl LoadedRouting {
    pub(super) fn load(gpu: &Gpu, block: &Routing) -> Result<Self> {
        let hidden = block.norm.gain.len();
        let down_biases = block.down_biases.rows().map(|biases| {
            let mut rows = Vec::new();
            for bias in biases.chunks(hidden) {
                rows.extend(bias);
                rows.resize(rows.len().next_multiple_of(padded(hidden)), 0.0f32);
            }
            gpu.constant(&rows, "weights")
        });
        Ok(Self {
            norm: Gain::load(gpu, &block.norm)?,
            per_row: block.routes_per_row(),
            chooser: match &block.router {
                Some(router) => Chooser::Scored(GpuRouter::load(gpu, router)?.into()),
                None => {
                    Chooser::Dense(gpu.constant(Routes::dense(MAX_STEP_ROWS).all(), "weights")?)
                }
            },
            by_token: (block.without_weights().router).filter(|it| it.by_token.is_some()),
            down_biases: down_biases.transpose()?,
        })
    }

    /// The routes of `residual`, which may be still to be chosen.
    pub(super) fn route(
        &self,
        work: &mut Work,
        residual: &View,
        tokens: &[u32],
    ) -> Result<Routed<'_>> {
        let mut routed = match &self.chooser {
            Chooser::Dense(routes) => Routed::given(routes.clone(), 1),
            Chooser::Scored(router) => router.score(work, residual.normed(&self.norm))?,
        };
        if let Some(router) = &self.by_token {
            routed.weigh(work, &routes_of(router, tokens))?;
        }
        Ok(routed)
    }

    /// Runs the whole block on one slab of the residual.
    pub(super) fn apply(
        &self,
        work: &mut Work,
        experts: &Experts,
        residual: &View,
        tokens: &[u32],
        output: Output,
    ) -> Result<()> {
        let mut routed = self.route(work, residual, tokens)?;
        experts.apply(work, residual.normed(&self.norm), &mut routed, output)?;
        self.add_post_reduce(work, &mut routed, output)
    }

    pub(super) fn add_post_reduce(
        &self,
        work: &mut Work,
        routed: &mut Routed,
        output: Output,
    ) -> Result<()> {
        let Some(biases) = &self.down_biases else {
            return Ok(());
        };
        routed.choose(work, output.view.count())?;
        add(work, biases, Some(routed), output)
    }
}

/// The experts that `router` has for each of `tokens`, without their weights.
fn routes_of(router: &Router, tokens: &[u32]) -> Vec<Route> {
    let shared = router.routed() as u32..(router.routed() + router.shared) as u32;
    let experts = tokens.iter().flat_map(|&token| {
        let own = router.experts_of(token).unwrap_or_default();
        own.iter().map(|&it| it.into()).chain(shared.clone())
    });
    Vec::from_iter(experts.map(|expert| Route {
        expert,
        weight: 0.0,
    }))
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
