//! A demand, with the key under which a profile has its cost.

use crate::{
    cost::Demand,
    placement::ProviderOperationFamily,
    weights::{Format, Shape},
};

/// What a call asks of one family of operations.
#[derive(Clone, Copy, Debug)]
pub(in crate::placement) struct FamilyDemand {
    pub family: ProviderOperationFamily,
    /// The format of the weights, or `None` for work on rows alone.
    pub format: Option<Format>,
    pub demand: Demand,
}

impl FamilyDemand {
    /// Work that has no weights.
    pub(in crate::placement) fn new(family: ProviderOperationFamily, demand: Demand) -> Self {
        Self {
            family,
            format: None,
            demand,
        }
    }

    /// Work on `bytes` of rows.
    pub(in crate::placement) fn on_rows(family: ProviderOperationFamily, bytes: usize) -> Self {
        let demand = Demand {
            bytes: bytes as f64,
            operations: 0.0,
        };
        Self::new(family, demand)
    }

    /// Products with weights in `format`.
    pub(in crate::placement) fn products(format: Format, demand: Demand) -> Self {
        Self {
            family: ProviderOperationFamily::MatrixMultiply,
            format: Some(format),
            demand,
        }
    }

    /// A matrix times `rows` rows.
    pub(in crate::placement) fn product(shape: Shape, rows: usize) -> Self {
        Self::products(shape.format, Demand::product(shape, rows))
    }
}
