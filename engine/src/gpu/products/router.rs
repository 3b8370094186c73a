//! Routes on the GPU: given by the host, or chosen there from a router's logits.

use super::{Dense, Gain, Halves, Input};
use crate::{
    error::Result,
    gpu::{
        kernels::{Kernel, Variant},
        runtime::{Buffer, Gpu, Scratch, Work},
    },
    grouped::Route,
    model::{Router, Scoring},
};

/// The smallest subgroup that chooses quickly enough for every workgroup to do it for itself.
const QUICK_TEAM: usize = 8;

pub(in crate::gpu) struct GpuRouter {
    norm: Option<Gain>,
    scores: Dense,
    /// Each expert's selection bias, then each one's scale.
    expert_terms: Buffer,
    per_row: usize,
    team: usize,
    /// The constants of `router.wgsl`.
    settings: [(&'static str, usize); 9],
    /// Whether it chooses quickly enough for every workgroup to do so for itself.
    is_quick: bool,
}

/// The routes of some rows.
pub(in crate::gpu) struct Routed<'a> {
    pub routes: Buffer,
    pub per_row: usize,
    /// The router and its logits, until a kernel has turned them into `routes`.
    pending: Option<(&'a GpuRouter, Buffer)>,
    /// The experts' input as f16, if the router has made that for itself.
    pub(super) halves: Option<Halves>,
}

impl GpuRouter {
    pub(in crate::gpu) fn load(gpu: &Gpu, router: &Router) -> Result<Self> {
        let bias = router.scoring.selection_bias();
        let squash = match router.scoring {
            Scoring::Softmax => 0,
            Scoring::Sigmoid { .. } => 1,
            Scoring::RootSoftplus { .. } => 2,
        };
        let experts = router.routed();
        let team = gpu.abilities.least_subgroup.unwrap_or(1) as usize;
        let mut terms = bias.map_or(vec![0.0; experts], Vec::from);
        terms.extend(router.expert_scales.as_ref().unwrap_or(&vec![1.0; experts]));
        let norm = router.norm.as_ref().map(|norm| Gain::load(gpu, norm));
        Ok(Self {
            norm: norm.transpose()?,
            scores: Dense::load(gpu, &[&router.scores])?,
            expert_terms: gpu.constant(&terms, "weights")?,
            per_row: router.top_k + router.shared,
            team,
            is_quick: team >= QUICK_TEAM && router.groups.is_none(),
            settings: [
                ("EXPERTS", experts),
                ("GROUPS", router.groups.map_or(1, |groups| groups.count)),
                ("USED_GROUPS", router.groups.map_or(1, |groups| groups.used)),
                ("GATES_SHARED", router.gates_shared.into()),
                ("TOP_K", router.top_k),
                ("SHARED", router.shared),
                ("SIGMOID", squash),
                ("NORMALIZE", router.normalize.into()),
                ("SCALE_BITS", router.scale.to_bits() as usize),
            ],
        })
    }

    /// Computes the logits of `input`, under the router's own norm if it has one.
    pub(in crate::gpu) fn score(&self, work: &mut Work, input: Input) -> Result<Routed<'_>> {
        let (rows, per_row) = (input.view.count(), self.per_row);
        let logits = work.rows(Scratch::Projected, rows, self.scores.width)?;
        let norm = self.norm.as_ref().or(input.norm);
        let halves =
            self.scores
                .apply_keeping(work, Input { norm, ..input }, logits.overwritten())?;
        let routes = work.scratch(Scratch::Routes, rows * per_row * size_of::<Route>())?;
        Ok(Routed {
            routes,
            per_row,
            pending: Some((self, logits.buffer)),
            halves: halves.filter(|_| self.norm.is_none()),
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
            halves: None,
        }
    }

    /// The host's `routes`, in a temporary.
    pub(in crate::gpu) fn written(
        work: &mut Work,
        routes: &[Route],
        per_row: usize,
    ) -> Result<Self> {
        let buffer = work.scratch(Scratch::Routes, size_of_val(routes))?;
        work.write(&buffer, routes)?;
        Ok(Self::given(buffer, per_row))
    }

    /// Takes `routes` in place of the router's choice, and lets the router weigh them.
    pub(in crate::gpu) fn weigh(&mut self, work: &mut Work, routes: &[Route]) -> Result<()> {
        let Some((router, logits)) = self.pending.take() else {
            return Ok(());
        };
        work.write(&self.routes, routes)?;
        let variant = router.configure(Kernel::RouteByToken.of(router.team));
        let buffers = [&self.routes, &logits, &router.expert_terms];
        work.dispatch(variant, &buffers, &(), [routes.len() / self.per_row, 1, 1])
    }

    /// Fills `routes`, for `rows` rows, unless that has been done.
    pub(in crate::gpu) fn choose(&mut self, work: &mut Work, rows: usize) -> Result<()> {
        let Some((router, logits)) = self.pending.take() else {
            return Ok(());
        };
        let variant = router.configure(Kernel::Route.of(router.team));
        work.dispatch(
            variant,
            &[&self.routes, &logits, &router.expert_terms],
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
        if let Some((router, logits)) = self.pending.take_if(|(router, _)| router.is_quick) {
            let buffers = vec![self.routes.clone(), logits, router.expert_terms.clone()];
            return Ok((router.configure(shape(Kernel::StreamUpRouting)), buffers));
        }
        self.choose(work, rows)?;
        Ok((shape(Kernel::StreamUp), vec![self.routes.clone()]))
    }
}
