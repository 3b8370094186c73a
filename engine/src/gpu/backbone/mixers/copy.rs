//! Moving heads between temporaries.

use crate::{
    error::Result,
    gpu::{
        kernels::{Kernel, THREADS},
        runtime::{View, Work, padded},
    },
    weights::Linear,
};

/// Where the heads lie in each row of a view.
pub(super) struct Heads<'a> {
    pub view: &'a View,
    pub first: usize,
    /// From one head to the next.
    pub pitch: usize,
}

impl View {
    /// Heads from the start of each row on.
    pub(super) fn heads(&self, pitch: usize) -> Heads<'_> {
        self.heads_from(0, pitch)
    }

    pub(super) fn heads_from(&self, first: usize, pitch: usize) -> Heads<'_> {
        Heads {
            view: self,
            first,
            pitch,
        }
    }
}

/// Copies `heads` heads of `size` values in each row.
pub(super) fn copy_heads(
    work: &mut Work,
    heads: usize,
    size: usize,
    from: Heads,
    to: Heads,
) -> Result<()> {
    let place = |it: &Heads| [it.first as u32, it.view.stride(), it.pitch as u32];
    let ([a, b, c], [x, y, z]) = (place(&from), place(&to));
    work.dispatch(
        Kernel::CopyHeads.of(THREADS),
        &[&from.view.buffer, &to.view.buffer],
        &[size as u32, a, b, c, x, y, z],
        [heads, from.view.count(), 1],
    )
}

/// `linear` with each head's last row repeated up to a whole chunk.
pub(super) fn padded_heads(linear: &Linear, heads: usize) -> Linear {
    let size = linear.weight.rows() / heads;
    let pitch = padded(size);
    (linear.clone()).pick_rows(heads * pitch, move |row| {
        row / pitch * size + (row % pitch).min(size - 1)
    })
}
