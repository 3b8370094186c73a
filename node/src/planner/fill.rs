//! Dividing work so that all who get some finish together: water filling.

/// A rank that takes `base + slope * amount` seconds and has `room` for so much.
#[derive(Clone, Copy, Debug)]
pub(super) struct Vessel {
    pub base: f64,
    pub slope: f64,
    pub room: f64,
}

/// Pieces come in steps, so a rank is filled to the brim only if the model fits no other way.
const FILL_LIMITS: [f64; 2] = [0.98, 1.0];

impl Vessel {
    pub(super) fn level(&self, amount: f64) -> f64 {
        self.base + self.slope * amount
    }
}

/// How much of `total` each vessel takes, or `None` if they have too little room.
pub(super) fn fill(total: f64, vessels: &[Vessel]) -> Option<Vec<f64>> {
    let room: f64 = vessels.iter().map(|vessel| vessel.room).sum();
    let limit = FILL_LIMITS
        .into_iter()
        .find(|limit| room * limit >= total)?;
    let amounts = |level: f64| {
        vessels
            .iter()
            .map(move |v| ((level - v.base) / v.slope).clamp(0.0, v.room * limit))
    };
    let brim = vessels
        .iter()
        .map(|vessel| vessel.level(total))
        .fold(0.0, f64::max);
    let (mut low, mut high) = (0.0, brim);
    for _ in 0..100 {
        let middle = (low + high) / 2.0;
        *if amounts(middle).sum::<f64>() < total {
            &mut low
        } else {
            &mut high
        } = middle;
    }
    Some(amounts(high).collect())
}
