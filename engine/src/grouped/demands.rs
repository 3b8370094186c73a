//! What routes ask of a shard.

use super::{layer::LayerShard, rows::Routes};
use crate::cost::Demand;

/// For each expert of a layer, what one row asks of its weights in one shard.
pub(crate) struct ExpertDemands(Vec<Demand>);

/// What some routes ask of a shard.
#[derive(Default)]
pub(crate) struct Load {
    pub demand: Demand,
    /// How many of the routes lead to it.
    pub visits: usize,
    /// To how many different experts.
    pub experts: usize,
}

impl LayerShard {
    pub(crate) fn demands(&self) -> ExpertDemands {
        let mut demands = vec![Demand::default(); self.layer_experts()];
        for (expert, slice) in self.pieces() {
            demands[*expert] = slice.demand();
        }
        ExpertDemands(demands)
    }
}

impl ExpertDemands {
    /// Whether the shard has some of `expert`.
    pub(crate) fn has(&self, expert: usize) -> bool {
        self.0[expert].bytes > 0.0
    }

    /// Each expert's weights are read once, however many rows meet them.
    pub(crate) fn load(&self, routes: &Routes) -> Load {
        let mut visits = vec![0; self.0.len()];
        for route in routes.all() {
            visits[route.expert as usize] += 1;
        }
        let mut load = Load::default();
        for (&visits, one_row) in visits.iter().zip(&self.0) {
            if visits > 0 && one_row.bytes > 0.0 {
                load.demand.bytes += one_row.bytes;
                load.demand.operations += visits as f64 * one_row.operations;
                load.visits += visits;
                load.experts += 1;
            }
        }
        load
    }

    /// What `rows` rows are likely to ask, while their routes are not known.
    pub(crate) fn expected(&self, routes_per_row: usize, rows: usize) -> Demand {
        let one_row: Demand = self.0.iter().copied().sum();
        one_row.evenly_routed(self.0.len(), routes_per_row, rows)
    }
}
