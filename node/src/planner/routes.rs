//! The luck of routing: which ranks a batch's rows visit, and how unevenly.

use partita_engine::{ExpertCut, ExpertLayer};

/// How a batch's routes fall on the holders of a block, when each expert is cut into `slices`.
pub(super) struct Dealing {
    pub slices: f64,
    pub routes: usize,
    pub rows: usize,
    pub holders: usize,
}

impl Dealing {
    /// The part of the rows that have a route to a rank with this share.
    pub(super) fn visits(&self, share: f64) -> f64 {
        1.0 - (1.0 - (share * self.slices).min(1.0)).powi(self.routes as i32)
    }

    /// The work of the unluckiest rank, as a multiple of its share. A rank has one slice more of
    /// some experts than of others, and the routes choose among them at random.
    pub(super) fn imbalance(&self, share: f64) -> f64 {
        let (slices, routes) = (share * self.slices, (self.routes * self.rows) as f64);
        let deviation = (routes * slices.fract() * (1.0 - slices.fract())).sqrt();
        // The expected largest of so many normal deviates that add up to zero.
        let largest = ((2.0 * (self.holders as f64).ln()).sqrt() - 0.5).max(0.0);
        1.0 + largest * deviation / (routes * slices)
    }
}

pub(super) fn slices_per_expert(layer: &ExpertLayer, cut: ExpertCut) -> f64 {
    let expert = &layer.experts()[0];
    match cut {
        ExpertCut::Slices => expert
            .width()
            .div_ceil(expert.down.weight.format().block_values())
            .max(1) as f64,
        ExpertCut::WholeExperts => 1.0,
    }
}
