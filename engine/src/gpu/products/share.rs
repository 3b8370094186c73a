//! The GPU's share of a layer whose routes the host has: resident experts, streamed ones, or both.

use std::time::Duration;

use super::{Experts, Output, Routed, own, streaming::stream};
use crate::{
    device::Share,
    error::Result,
    gpu::runtime::{Gpu, Scratch, View, Work, slabs},
    grouped::Route,
};

impl Gpu {
    /// The reducible sum of `share`, for `per_row` of `routes` for each row of `input`. The rows
    /// stay while one bank after another meets them. Says how long weights took to send.
    pub(in crate::gpu) fn apply_share(
        &self,
        work: &mut Work,
        share: Share,
        input: &View,
        (routes, per_row): (&[Route], usize),
        mut output: Output,
    ) -> Result<Duration> {
        let all_routes = work.scratch(Scratch::AllRoutes, size_of_val(routes))?;
        work.write(&all_routes, routes)?;
        let mut apply = |work: &mut Work, experts: &Experts| {
            for rows in slabs(input.count(), experts.slab(per_row)?) {
                // Kernels look for a slab's routes at the start of a buffer.
                let mut routed = Routed::given(all_routes.clone(), per_row);
                if rows.start > 0 {
                    let span = [rows.start, rows.end].map(|row| row * per_row * size_of::<Route>());
                    routed.routes = work.scratch(Scratch::Routes, span[1] - span[0])?;
                    work.copy(&all_routes, span[0]..span[1], &routed.routes, 0);
                }
                let (input, view) = (input.slice(rows.clone()), &output.view.slice(rows));
                experts.apply(work, input.plain(), &mut routed, Output { view, ..output })?;
            }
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
