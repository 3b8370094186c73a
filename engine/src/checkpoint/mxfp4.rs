//! MXFP4 as transformers stores it: nibbles in one tensor and exponents in another.

use std::ops::Range;

use bytes::Bytes;

use super::file::StoredRows;
use crate::{error::Result, weights::Source};

/// Reads both as GGUF's blocks.
pub(super) struct SplitMxfp4 {
    pub nibbles: StoredRows,
    pub exponents: StoredRows,
}

impl Source for SplitMxfp4 {
    fn read(&self, rows: Range<usize>, columns: Range<usize>) -> Result<Bytes> {
        let nibbles = self.nibbles.read(rows.clone(), columns.clone())?;
        let exponents = self.exponents.read(rows, columns)?;
        let blocks = nibbles.as_chunks::<16>().0.iter().zip(exponents.iter());
        let blocks = blocks.map(|(pairs, exponent)| {
            // Neighbours share a byte here; in GGUF, value i shares one with value i + 16.
            let mut block = [*exponent; 17];
            for i in 0..8 {
                block[1 + 2 * i] = pairs[i] & 15 | pairs[i + 8] << 4;
                block[2 + 2 * i] = pairs[i] >> 4 | pairs[i + 8] & 0xf0;
            }
            block
        });
        Ok(blocks.collect::<Vec<_>>().into_flattened().into())
    }
}
