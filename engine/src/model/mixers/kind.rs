//! What the description of a kind of mixer says about itself.

use std::ops::Range;

use super::indexer::Selection;
use crate::{
    cost::{BatchShape, Demand},
    error::{Result, ensure},
    model::norm::Norm,
    weights::Linear,
};

/// Of a recurrent mixer's convolution, whose window a GPU's thread keeps in its registers.
pub(crate) const MAX_TAPS: usize = 64;

/// Every mixer computes `output(mix(projections(norm(x))))`. Devices share the norm and the
/// products among all kinds; only `mix` is a kind's own.
pub(crate) trait MixerKind {
    /// What a rank calls it when it reports what it can do.
    fn name(&self) -> &'static str;

    fn norm(&self) -> &Norm;

    /// The matrices that take the normalised row.
    fn projections(&self) -> Vec<&Linear>;

    /// The matrices that `mix` multiplies every row by. Its [`MixerKind::demand`] counts them.
    fn inner_products(&self) -> Vec<&Linear> {
        Vec::new()
    }

    /// `None` if it only prepares for later blocks. Such a mixer is never divided.
    fn output(&self) -> Option<&Linear>;

    /// What it needs an indexer to have selected, if it is sparse.
    fn selection(&self) -> Option<Selection> {
        None
    }

    /// Every matrix that it has, always in the same order.
    fn linears_mut(&mut self) -> Vec<&mut Linear>;

    /// Fails unless devices can run it on rows of `hidden` values. It may have come from a peer,
    /// so no size can be trusted, and no other method is called before this one has passed.
    fn check(&self, hidden: usize) -> Result<()>;

    /// What it keeps for each page of the KV cache.
    fn page_bytes(&self) -> usize {
        0
    }

    /// How many of the latest tokens a row reads, if not all. Its pages are then those of
    /// [`Span::window_pages`](crate::Span::window_pages).
    fn window(&self) -> Option<usize> {
        None
    }

    /// What it keeps for each sequence.
    fn state_bytes(&self) -> usize {
        0
    }

    /// What `mix` asks of a device, without the projections and the output matrix.
    fn demand(&self, shape: BatchShape) -> Demand;

    /// The part of that which its [`MixerKind::inner_products`] make up, for `rows` rows.
    fn inner_demand(&self, rows: usize) -> Demand {
        let product = |linear: &Linear| Demand::product(linear.weight.shape(), rows);
        self.inner_products().into_iter().map(product).sum()
    }

    /// A page as a GPU lays it out.
    fn gpu_page_bytes(&self) -> usize {
        self.page_bytes()
    }

    /// The most that it keeps on a GPU beside its norm, products, pages and states.
    fn gpu_constant_bytes(&self) -> usize;

    /// The most temporary memory that `mix` takes on a GPU, for `rows` rows of sequences of up to
    /// `context` tokens.
    fn gpu_scratch_bytes(&self, rows: u64, context: usize) -> u64;

    /// The matrices that every row is multiplied by: the projections, then the output matrix.
    fn products(&self) -> Vec<&Linear> {
        let mut all = self.projections();
        all.extend(self.output());
        all
    }

    /// Lets go of the bytes of all its matrices. A device does this to the copy that it keeps.
    fn forget_weights(&mut self) {
        self.linears_mut()
            .into_iter()
            .for_each(Linear::forget_weights);
    }
}

/// How a kind of mixer divides by heads.
pub(super) trait Divisible {
    /// The number of equal runs of heads that can be computed apart. It is 1 if there are none.
    fn units(&self) -> usize;

    /// The mixer of only some of those runs. The outputs of all such cuts add up to the whole
    /// mixer's, but for the output bias, which no cut has.
    fn cut(&self, units: Range<usize>) -> Self;
}

/// Fails unless each of a `mixer`'s named sizes is from 1 to its limit.
pub(super) fn check_sizes(mixer: &str, sizes: &[(&str, usize, usize)]) -> Result<()> {
    sizes.iter().try_for_each(|&(name, size, most)| {
        ensure(
            (1..=most).contains(&size),
            format_args!("{mixer} has 1 to {most} {name}, not {size}"),
        )
    })
}

/// The fewest runs of `width` columns that make whole blocks of `output`, whose rows can only be
/// cut between blocks.
pub(super) fn runs_per_block(output: &Linear, width: usize) -> usize {
    let block = output.weight.format().block_values();
    let whole = |runs: &usize| (runs * width).is_multiple_of(block);
    (1..block).find(whole).unwrap_or(block)
}

/// `range` in a unit that is `size` times smaller.
pub(super) fn scaled(range: &Range<usize>, size: usize) -> Range<usize> {
    range.start * size..range.end * size
}

/// `range`, moved up by `offset`.
pub(super) fn shifted(range: &Range<usize>, offset: usize) -> Range<usize> {
    range.start + offset..range.end + offset
}
