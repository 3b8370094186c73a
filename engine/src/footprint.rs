//! The sizes by which a GPU divides its memory. They are apart from the GPU's code because a
//! coordinator that was built without that code must still plan for ranks that have a GPU.

use std::collections::BTreeSet;

use crate::weights::{Format, Shape};

/// Rows and columns are padded to multiples of this.
const PADDING: usize = 32;

/// The most bytes of logits that are held at once.
pub(crate) const LOGIT_BYTES: usize = 64 << 20;

/// The most bytes of an indexer's scores that are held at once.
pub(crate) const INDEX_SCORE_BYTES: usize = 64 << 20;

/// One is filled while another is emptied, and the third evens out their paces.
pub(crate) const STAGING_BUFFERS: usize = 3;

/// Set aside for wgpu's own staging buffers and half-empty blocks.
pub(crate) fn overhead_bytes(budget: u64) -> u64 {
    (budget / 16).min(256 << 20)
}

/// The most that one temporary of a slab of rows takes.
pub(crate) fn temporary_bytes(budget: u64) -> u64 {
    (budget / 32).min(256 << 20)
}

/// What a temporary of `bytes` may take beyond them, so that it need not grow often.
pub(crate) fn spare_bytes(bytes: u64, budget: u64) -> u64 {
    (bytes / 4).max(4096).min(budget / 256)
}

pub(crate) fn row_bytes(width: usize) -> u64 {
    (width.next_multiple_of(PADDING) * size_of::<f32>()) as u64
}

/// The most that a matrix takes, with its rows' terms and its entry in a table.
pub(crate) fn matrix_bytes(shape: Shape) -> u64 {
    let row = shape.format.bytes(shape.columns.next_multiple_of(PADDING)) + 2;
    (shape.rows.next_multiple_of(PADDING) * row) as u64 + Streaming::term_bytes(shape) + 16
}

/// The table of a bank of experts.
pub(crate) fn table_bytes(experts: usize) -> u64 {
    48 * experts as u64 + 128
}

/// The buffers through which experts stream.
#[derive(Clone, Copy)]
pub(crate) struct Streaming {
    /// Holds whole experts while the rows meet them.
    pub bank: u64,
    pub terms: u64,
    /// Holds whole strips of 32 rows.
    pub staging: u64,
    /// The tables that rearrange each format.
    moves: u64,
}

impl Streaming {
    /// For the matrices of each expert of a layer. `None` if that would crowd out too much else.
    pub(crate) fn new(
        budget: u64,
        experts: impl ExactSizeIterator<Item = impl Iterator<Item = Shape>>,
    ) -> Option<Self> {
        let (table, portion) = (table_bytes(experts.len()), (budget / 64).min(120 << 20));
        let (mut bank, mut terms, mut staging) = (portion, portion / 32, portion / 4);
        let mut formats = BTreeSet::new();
        for shapes in experts.map(Vec::from_iter) {
            bank = bank.max(shapes.iter().copied().map(matrix_bytes).sum());
            terms = terms.max(shapes.iter().copied().map(Self::term_bytes).sum());
            let strips = shapes
                .iter()
                .map(|&shape| matrix_bytes(Shape { rows: 1, ..shape }));
            staging = strips.fold(staging, u64::max);
            formats.extend(shapes.iter().map(|shape| shape.format));
        }
        // A word takes two entries for each place that its bits come from.
        let tiles = formats.into_iter().map(|format| {
            let tile = format.bytes(format.block_values().max(PADDING) * PADDING);
            match format {
                Format::IQ2_XS
                | Format::IQ2_XXS
                | Format::IQ2_S
                | Format::IQ3_S
                | Format::IQ3_XXS
                | Format::IQ1_M
                | Format::Q2_0 => 32 * tile,
                _ if format.block_values() == 256 => 12 * tile,
                _ => 6 * tile,
            }
        });
        let moves = tiles.sum::<usize>() as u64;
        let sizes = Self {
            bank: bank + table,
            terms,
            staging: staging.next_multiple_of(16),
            moves,
        };
        (sizes.bytes() <= Self::most_bytes(budget)).then_some(sizes)
    }

    pub(crate) fn most_bytes(budget: u64) -> u64 {
        budget / 4
    }

    /// Each row's bias and scale.
    pub(crate) fn term_bytes(shape: Shape) -> u64 {
        8 * shape.rows.next_multiple_of(PADDING) as u64
    }

    pub(crate) fn bytes(&self) -> u64 {
        let staging = (STAGING_BUFFERS as u64 + 1) * (self.staging + 2048);
        self.bank + self.terms + staging + self.moves
    }
}
