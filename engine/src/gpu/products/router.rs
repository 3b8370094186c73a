//! Routes on the GPU: given by the host, or chosen there from a router's logits.

use super::{Dense, Input};
use crate::{
    error::Result,
    gpu::{
        context::Gpu,
        kernels::{Kernel, Variant},
        memory::Buffer,
        work::{Scratch, Work},
    },
    grouped::Route,
    model::{Router, Scoring},
};

/// The smallest subgroup that chooses quickly enough for every workgroup to do it for itself.
const QUICK_TEAM: usize = 8;

pub(in crate::gpu) struct GpuRouter {
    scores: Dense,
    selection_bias: Buffer,
    per_row: usize,
    team: usize,
    /// The constants of `router.wgsl`.
    settings: [(&'static str, usize); 6],
}

/// The routes of some rows.
pub(in crate::gpu) struct Routed<'a> {
    pub routes: Buffer,
    pub per_row: usize,
    /// The router and its logits, until a kernel has turned them into `routes`.
    pending: Option<(&'a GpuRouter, Buffer)>,
}

impl GpuRouter {
    pub(in crate::gpu) fn load(gpu: &Gpu, router: &Router) -> Result<Self> {
        let bias = match &router.scoring {
            Scoring::Softmax => None,
            Scoring::Sigmoid { selection_bias } => Some(&**selection_bias),
        };
        Ok(Self {
            scores: Dense::load(gpu, &[&router.scores])?,
            selection_bias: gpu.constant(bias.unwrap_or(&[0.0]), "weights")?,
            per_row: router.top_k + router.shared,
            team: gpu.abilities.least_subgroup.unwrap_or(1) as usize,
            settings: [
                ("EXPERTS", router.scores.weight.rows()),
                ("TOP_K", router.top_k),
                ("SHARED", router.shared),
                ("SIGMOID", bias.is_some().into()),
                ("NORMALIZE", router.normalize.into()),
                ("SCALE_BITS", router.scale.to_bits() as usize),
            ],
        })
    }

    /// Computes the logits of `input`.
    pub(in crate::gpu) fn score(&self, work: &mut Work, input: Input) -> Result<Routed<'_>> {
        let (rows, per_row) = (input.view.count(), self.per_row);
        let logits = work.rows(Scratch::Projected, rows, self.scores.width)?;
        self.scores.apply(work, input, logits.overwritten())?;
        let routes = work.scratch(Scratch::Routes, rows * per_row * size_of::<Route>())?;
        Ok(Routed {
            routes,
            per_row,
            pending: Some((self, logits.buffer)),
        })
    }

    fn configure(&self, variant: Variant) -> Variant {
        let set = |variant: Variant, &(name, value)| variant.with(name, value);
        self.settings
            .iter()
            .fold(variant.with("TEAM", self.team), set)
    }
}

impl Routed<'_> {
    pub(in crate::gpu) fn given(routes: Buffer, per_row: usize) -> Self {
        Self {
            routes,
            per_row,
            pending: None,
        }
    }

    /// Fills `routes`, for `rows` rows, unless that has been done.
    pub(in crate::gpu) fn choose(&mut self, work: &mut Work, rows: usize) -> Result<()> {
        let Some((router, logits)) = self.pending.take() else {
            return Ok(());
        };
        let variant = router.configure(Kernel::Route.of(router.team));
        work.dispatch(
            variant,
            &[&self.routes, &logits, &router.selection_bias],
            &(),
            [rows, 1, 1],
        )
    }

    /// The kernel, made by `shape`, that streams the up product, and the buffers that it finds its
    /// routes in. `routes` is filled once it has run.
    pub(super) fn stream_up(
        &mut self,
        work: &mut Work,
        rows: usize,
        shape: impl Fn(Kernel) -> Variant,
    ) -> Result<(Variant, Vec<Buffer>)> {
        if let Some((router, logits)) = self
            .pending
            .take_if(|(router, _)| router.team >= QUICK_TEAM)
        {
            let buffers = vec![self.routes.clone(), logits, router.selection_bias.clone()];
            return Ok((router.configure(shape(Kernel::StreamUpRouting)), buffers));
        }
        self.choose(work, rows)?;
        Ok((shape(Kernel::StreamUp), vec![self.routes.clone()]))
    }
}
