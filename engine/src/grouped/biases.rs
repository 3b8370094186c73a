//! The down biases of a layer's experts, which belong to no shard.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{
    reduce::PostReduce,
    rows::{Routes, Rows},
};
use crate::{
    error::{Result, ensure, expect_size},
    limits::MAX_EXPERTS,
};

/// All that is needed of a layer to make its post-reduce terms.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct DownBiases {
    experts: usize,
    hidden: usize,
    /// A row for each expert, or `None` if no expert has a bias.
    rows: Option<Arc<[f32]>>,
}

impl DownBiases {
    /// Each expert's bias, if it has one, is `hidden` long.
    pub(super) fn new(hidden: usize, biases: &[Option<&[f32]>]) -> Self {
        let rows = biases.iter().any(Option::is_some).then(|| {
            let zeros = vec![0.0; hidden];
            let rows = biases.iter().flat_map(|bias| bias.unwrap_or(&zeros));
            rows.copied().collect()
        });
        Self {
            experts: biases.len(),
            hidden,
            rows,
        }
    }

    pub(crate) fn experts(&self) -> usize {
        self.experts
    }

    /// A row for each expert, or `None` if no expert has a bias.
    pub(crate) fn rows(&self) -> Option<&[f32]> {
        self.rows.as_deref()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.rows().map_or(0, size_of_val)
    }

    /// Fails unless they suit rows of `hidden` values.
    pub(crate) fn check(&self, hidden: usize) -> Result<()> {
        let experts = self.experts;
        ensure(
            (1..=MAX_EXPERTS).contains(&experts),
            format_args!("a layer has 1 to {MAX_EXPERTS} experts, not {experts}"),
        )?;
        expect_size("the length of a down bias", self.hidden, hidden)?;
        let found = self.rows().map_or(experts * hidden, <[f32]>::len);
        expect_size("the length of all down biases", found, experts * hidden)
    }

    /// The term that [`reduce`](super::reduce) adds to the partials of these routes.
    pub(crate) fn post_reduce(&self, routes: &Routes) -> Result<PostReduce> {
        routes.check(self.experts)?;
        let (count, width) = (routes.count(), self.hidden);
        let term = self.rows().map(|biases| {
            let mut term = Rows::zeros(count, width);
            for (sums, routes) in term.values_mut().chunks_mut(width).zip(routes.iter()) {
                for route in routes {
                    let bias = &biases[route.expert as usize * width..];
                    for (sum, bias) in sums.iter_mut().zip(bias) {
                        *sum += route.weight * bias;
                    }
                }
            }
            term
        });
        Ok(PostReduce { count, width, term })
    }
}
