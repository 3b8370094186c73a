//! Reusing the memory of large rows. An allocator hands such blocks back to the system, and
//! touching fresh pages for many sequences' logits takes longer than a GPU's whole step.
#![cfg_attr(
    not(feature = "gpu"),
    allow(dead_code, reason = "only a GPU is so fast")
)]

use std::sync::{Arc, Mutex};

use super::Rows;
use crate::{error::Result, sync::lock};

/// Keeps the largest memory that its rows have left.
#[derive(Clone, Default)]
pub(crate) struct Recycler(Arc<Mutex<Vec<f32>>>);

impl Recycler {
    /// Up to `most` values, of no particular contents.
    pub(crate) fn take(&self, most: usize) -> Vec<f32> {
        let mut values = std::mem::take(&mut *lock(&self.0));
        values.truncate(most);
        values.reserve_exact(most - values.len());
        values
    }

    /// Rows whose memory comes back here.
    pub(crate) fn rows(&self, width: usize, values: Vec<f32>) -> Result<Rows> {
        let mut rows = Rows::new(width, values)?;
        rows.recycler = Some(self.clone());
        Ok(rows)
    }

    pub(super) fn keep(&self, values: Vec<f32>) {
        let mut kept = lock(&self.0);
        if values.capacity() > kept.capacity() {
            *kept = values;
        }
    }
}

#[test]
fn dropped_rows_leave_their_memory_to_the_next() {
    let recycler = Recycler::default();
    let rows = recycler.rows(4, vec![1.0; 12]).unwrap();
    let place = rows.values().as_ptr();
    assert!(recycler.take(8).is_empty());
    drop(rows);
    let values = recycler.take(8);
    assert_eq!((values.as_ptr(), values.len()), (place, 8));
}
