//! How often each expert is used.

use serde::{Deserialize, Serialize};

use crate::{grouped::Routes, model::FeedForward, sharding::Workload};

/// Until about this many rows are counted, all experts of a layer are taken to be nearly alike.
const DOUBT: f64 = 64.0;

/// Counts are halved past this many rows, so that they follow what a model is used for.
const MEMORY: u64 = 1 << 20;

/// The routes that were seen, for each layer.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExpertStatistics(Vec<Counts>);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Counts {
    rows: u64,
    /// For each expert, up to the last that was seen.
    routes: Vec<u64>,
}

/// The entry at `index`, after adding empty ones up to it.
fn entry<T: Default>(list: &mut Vec<T>, index: usize) -> &mut T {
    if list.len() <= index {
        list.resize_with(index + 1, T::default);
    }
    &mut list[index]
}

impl ExpertStatistics {
    pub(in crate::placement) fn count(&mut self, layer: usize, routes: &Routes) {
        let counts = entry(&mut self.0, layer);
        counts.rows += routes.count() as u64;
        routes
            .all()
            .iter()
            .for_each(|route| *entry(&mut counts.routes, route.expert as usize) += 1);
    }

    /// The most rows that any layer has counted.
    pub fn rows(&self) -> u64 {
        self.0.iter().map(|counts| counts.rows).max().unwrap_or(0)
    }

    /// Adds what was seen `later`.
    pub fn merge(&mut self, later: &Self) {
        self.merge_within(later, MEMORY);
    }

    /// The same, but what came before about the last `memory` rows fades.
    pub fn merge_within(&mut self, later: &Self, memory: u64) {
        for (layer, later) in later.0.iter().enumerate() {
            let counts = entry(&mut self.0, layer);
            let fading = u32::from(counts.rows > memory && later.rows > 0);
            counts.routes.iter_mut().for_each(|count| *count >>= fading);
            counts.rows = (counts.rows >> fading) + later.rows;
            for (expert, count) in later.routes.iter().enumerate() {
                *entry(&mut counts.routes, expert) += count;
            }
        }
    }

    /// For each expert of a layer, the part of all tokens that read it.
    pub(super) fn frequencies(&self, workload: &Workload, layer: usize) -> Vec<f64> {
        let (experts, per_row) = &workload.layers()[layer];
        let block = workload
            .model()
            .and_then(|it| it.feed_forward_blocks().nth(layer));
        // A dense block's one expert is read by every token, as shared experts are.
        let shared = |block: &FeedForward| block.router.as_ref().map_or(1, |it| it.shared);
        let (all, shared) = (experts.experts().len(), block.map_or(0, shared));
        let prior = (per_row - shared) as f64 / (all - shared).max(1) as f64;
        let Counts { rows, routes } = self.0.get(layer).cloned().unwrap_or_default();
        let seen = |expert: usize| routes.get(expert).copied().unwrap_or(0) as f64;
        let routed = (0..all - shared).map(|it| (seen(it) + prior * DOUBT) / (rows as f64 + DOUBT));
        routed.chain(std::iter::repeat_n(1.0, shared)).collect()
    }
}
