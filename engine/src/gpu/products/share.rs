//! The GPU's share of a layer that it does not hold whole: resident experts, streamed ones, or both.

use std::time::Duration;

use super::{Experts, Output, Routed, own, streaming::stream};
use crate::{
    device::Share,
    error::Result,
    gpu::runtime::{Gpu, Scratch, View, Work, slabs},
    grouped::Route,
};

impl Gpu {
    /// The reducible sum of `share`, for `routes` as the host and the GPU have them. The rows stay
    /// while one bank after another meets them. Says how long weights took to send.
    pub(in crate::gpu) fn apply_share(
        &self,
        work: &mut Work,
        share: Share,
        input: &View,
        (routes, routed): (&[Route], &Routed),
        mut output: Output,
    ) -> Result<Duration> {
        let mut apply = |work: &mut Work, experts: &Experts| {
            experts.apply_in_slabs(work, input, routed, output)?;
            output.accumulate = true;
            Ok(())
        };
        let resident = share.resident.map(|shard| own::<Experts>(shard));
        if let Some(experts) = resident.filter(|experts| !experts.is_empty()) {
            apply(work, experts)?;
        }
        let sending = share
            .streamed
            .map(|weights| stream(self, work, weights, routes, &mut apply));
        if !output.accumulate {
            work.clear(&output.view.buffer, output.view.span());
        }
        sending.unwrap_or(Ok(Duration::ZERO))
    }
}

impl Experts {
    /// The reducible sum of any number of rows, whose routes are already chosen.
    pub(in crate::gpu) fn apply_in_slabs(
        &self,
        work: &mut Work,
        input: &View,
        all: &Routed,
        output: Output,
    ) -> Result<()> {
        for rows in slabs(input.count(), self.slab(all.per_row)?) {
            // Kernels look for a slab's routes at the start of a buffer.
            let mut routed = Routed::given(all.routes.clone(), all.per_row);
            if rows.start > 0 {
                let row_bytes = all.per_row * size_of::<Route>();
                let span = rows.start * row_bytes..rows.end * row_bytes;
                routed.routes = work.scratch(Scratch::SlabRoutes, span.len())?;
                work.copy(&all.routes, span, &routed.routes, 0);
            }
            let (input, view) = (input.slice(rows.clone()), &output.view.slice(rows));
            self.apply(work, input.plain(), &mut routed, Output { view, ..output })?;
        }
        Ok(())
    }
}
